// A speculator's stages: each runs a program on the last state and token, and picks the next token.
#pragma once

#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "interpreter.h"
#include "slot.h"

namespace seedspec {

// The end of a sequence: its last token, and the target's hidden state that produced it.
struct Anchor {
  std::vector<float> hidden_state;
  int32_t token;
  int position;  // of the token that follows
  std::shared_ptr<const Slot> slot;
};

class Speculator {
 public:
  // Each stage is a body, which gives the next state, and a head, which gives that state's logits.
  Speculator(std::vector<std::pair<Program, Program>> stages, int vocab_size,
             const Kernels& kernels, int threads);

  // By anchor, then stage. Throws std::invalid_argument if an anchor is out of bounds.
  std::vector<std::vector<Pick>> speculate(const std::vector<Anchor>& anchors, int num_stages);

 private:
  void validate(const Anchor& anchor) const;

  const int vocab_size_;
  ThreadPool pool_;
  std::deque<Interpreter> bodies_, heads_;  // by stage
  std::vector<Sampler> samplers_;           // by thread
  std::mutex mutex_;                        // one call at a time
};

}  // namespace seedspec
