// The MLP speculator's stages, as models/speculator.py defines them.
#pragma once

#include <mutex>
#include <vector>

#include "model.h"
#include "slot.h"

namespace seedspec {

struct Stage {
  Matrix embedding;   // [vocabulary, inner]
  Matrix projection;  // [inner, hidden] at the first stage, and then [inner, inner]
  Norm norm;
  Matrix head;  // [vocabulary, inner]
};

struct Mixing {
  float state_weight;
  float token_weight;
  float norm_eps;
  std::vector<float> input_norm;  // the weights of an RMS norm of the hidden state, if it has one
};

// The end of a sequence: its last token, and the target's hidden state that produced it.
struct Stem {
  std::vector<float> hidden_state;
  int32_t token;
  int position;  // of the token that follows
  std::shared_ptr<const Slot> slot;
};

class Speculator {
 public:
  Speculator(std::vector<Stage> stages, Mixing mixing, const Kernels& kernels, int threads);

  // By stem, then stage. Throws std::invalid_argument if a stem is out of bounds.
  std::vector<std::vector<Pick>> speculate(const std::vector<Stem>& stems, int num_stages);

 private:
  DType type() const { return stages_[0].head.type(); }
  int vocab_size() const { return stages_[0].head.outputs(); }
  int inner_size() const { return stages_[0].head.inputs(); }
  int hidden_size() const { return stages_[0].projection.inputs(); }

  void validate(const Stem& stem) const;
  void take_input(const Stem& stem, int row);
  void mix(const Stage& stage, int32_t token, int row);

  const std::vector<Stage> stages_;
  const Mixing mixing_;
  const Kernels& kernels_;
  ThreadPool pool_;
  std::mutex mutex_;  // one call at a time

  Rows operand_;    // the state, as the next matmul's input
  Rows projected_;
  Rows scratch_;
  Rows logits_;
  std::vector<Sampler> samplers_;  // by thread
};

}  // namespace seedspec
