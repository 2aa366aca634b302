// One whole step of a model: tokens in, sampled tokens out.
#pragma once

#include <mutex>
#include <vector>

#include "kv_pool.h"
#include "model.h"
#include "segment.h"

namespace seedspec {

class Decoder {
 public:
  Decoder(Model model, const Kernels& kernels, int threads, int num_pages);

  const Shape& shape() const { return model_.shape; }

  // These two throw std::invalid_argument, before they change anything, for what is out of bounds.
  StepOutput step(const std::vector<Segment>& segments, bool with_hidden_states);
  std::vector<std::vector<Pick>> roll_out(const std::vector<Rollout>& rollouts);

  void discard_pages(const std::vector<int32_t>& pages);

 private:
  // Adjacent rows of one sequence: a segment's own, one of its branches, or a rollout's next.
  struct Run {
    const Segment* segment;
    std::vector<int32_t> tokens;  // from the segment's start through the last row
    int first;                    // the first row's position
    int num_picks;
    bool is_own;  // only these rows have the segment's masks, proposals and scored tokens
    std::vector<int32_t> forked_table;  // a branch's block table, which ends in its own page

    int end() const { return segment->start + static_cast<int>(tokens.size()); }
    int num_head_rows() const {
      return num_picks + (is_own ? static_cast<int>(segment->scored_tokens.size()) : 0);
    }
    const int32_t* block_table() const {
      return (forked_table.empty() ? segment->slot->block_table() : forked_table).data();
    }
  };

  struct Row {
    const Run* run;
    int32_t token;
    int position;
  };

  // Queries [first, first + count) of one KV head. A run's queries are numbered by row, and
  // within a row by the heads of the group.
  struct QueryTile {
    int first_row;  // the run's
    int kv_head;
    int first;
    int count;
  };

  void validate(const Segment& segment, int lookahead) const;
  void add_runs(const Segment& segment);
  StepOutput forward(bool with_hidden_states);
  void lay_out();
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
  std::vector<Run> runs_;
  std::vector<Row> rows_;
  std::vector<const Run*> forks_;
  std::vector<QueryTile> tiles_;
  std::vector<size_t> task_starts_;  // each task's first tile, and then the number of tiles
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
