// One whole step of a model: tokens in, sampled tokens out.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "kv_pool.h"
#include "model.h"
#include "sampler.h"

namespace seedspec {

// Tokens that extend one sequence from position `start`. Prefill, decoding and verification are
// all this. Each of the last `num_picks` rows picks the token that follows it. The rows just
// before those score `scored_tokens`, one each.
struct Segment {
  std::vector<int32_t> tokens;
  int start;
  std::vector<int32_t> block_table;
  int num_picks;
  Sampling sampling;
  LogitEdits edits;
  std::vector<Proposal> proposals;  // for the first picks
  std::vector<int32_t> scored_tokens;
  // The page that holds, by the end of this step, the tokens before `start` in its first page.
  std::optional<int32_t> forked_page;
};

struct StepOutput {
  std::vector<Pick> picks;           // by segment: its scores, then its picks
  std::vector<float> hidden_states;  // [picks, hidden_size], the head's input, if asked for
};

class Decoder {
 public:
  Decoder(Model model, const Kernels& kernels, int threads, int num_pages);

  const Shape& shape() const { return model_.shape; }

  // Throws std::invalid_argument, before it changes anything, if a segment is out of bounds.
  StepOutput step(const std::vector<Segment>& segments, bool with_hidden_states);

  void discard_pages(const std::vector<int32_t>& pages);

 private:
  struct Row {
    const Segment* segment;
    int32_t token;
    int position;
  };

  // Queries [first, first + count) of one KV head. A segment's queries are numbered by row, and
  // within a row by the heads of the group.
  struct QueryTile {
    int first_row;  // the segment's
    int kv_head;
    int first;
    int count;
  };

  void validate(const Segment& segment) const;
  void lay_out(const std::vector<Segment>& segments);
  void list_query_tiles();
  void keep_head_rows();
  void embed();
  void store_keys_and_values(const Layer& layer, int index);
  void run_attention(const Layer& layer, int index);
  void attend(const QueryTile& tile, int layer, int thread);
  void run_mlp(const Layer& layer);
  void run_head(StepOutput& output);
  void sample(const Row& row, const float* logits, Sampler& sampler, Pick& out) const;
  void normalize(const Norm& norm, int row, int operand_row);
  void project(const Matrix& matrix, const Rows& out);
  template <class Body>
  void for_each_row(const Body& body);

  const Model model_;
  const Kernels& kernels_;
  ThreadPool pool_;
  KvPool kv_;
  std::mutex mutex_;  // one call at a time

  // The current step.
  std::vector<Row> rows_;
  std::vector<const Segment*> forks_;
  std::vector<QueryTile> tiles_;
  Rows hidden_;   // the residual stream, in fp32
  Rows delta_;    // a block's output, until normalize() adds it to hidden_
  Rows operand_;  // the next matmul's input
  Rows wide_;     // queries, keys and values, or the MLP's inner activations
  Rows angles_;
  Rows logits_;

  // By thread.
  std::vector<Sampler> samplers_;
  std::vector<std::vector<float>> attention_scratch_;
};

}  // namespace seedspec
