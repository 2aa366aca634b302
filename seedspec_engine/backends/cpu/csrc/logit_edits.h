// Bias, penalties and masks: what is done to a row of logits before its temperature.
// docs/sampling.md specifies the arithmetic.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace seedspec {

// For all the picks of one segment. Penalties are counted afresh from `history` at each position,
// so a rejected draft can leave no trace.
struct LogitEdits {
  std::vector<std::pair<int32_t, float>> bias;
  float repetition_penalty = 1.0f;
  float frequency_penalty = 0.0f;
  float presence_penalty = 0.0f;
  int prompt_length = 0;
  std::vector<int32_t> history;  // the sequence through the segment's end, or empty if no penalty
  std::vector<uint32_t> masks;   // [picks, mask_words], or empty. A set bit allows its token.

  bool empty() const { return bias.empty() && history.empty() && masks.empty(); }

  // Throws std::invalid_argument unless they suit `num_picks` picks that end at position `last`.
  void validate(int vocab_size, int num_picks, int64_t last) const;
};

constexpr int mask_words(int vocab_size) { return (vocab_size + 31) / 32; }

// One thread's editor, with scratch space for a vocabulary.
class LogitEditor {
 public:
  explicit LogitEditor(int vocab_size) : counts_(vocab_size) {}

  // In place, for the segment's pick number `pick`, of the token at `position`.
  void apply(const LogitEdits& edits, int pick, uint32_t position, float* logits);

 private:
  void penalize(const LogitEdits& edits, uint32_t position, float* logits);

  std::vector<int32_t> counts_;  // by token; all 0 between calls
};

}  // namespace seedspec
