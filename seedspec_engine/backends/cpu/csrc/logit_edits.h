// Bias, penalties and masks: what is done to a row of logits before its temperature.
// docs/sampling.md specifies the arithmetic.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace seedspec {

// How often each token occurs in the start of a sequence. It grows and rolls back a token at a
// time, so no step counts the whole sequence.
class TokenCounts {
 public:
  struct Entry {
    int32_t token;
    int32_t in_prompt;
    int32_t in_reply;
  };

  explicit TokenCounts(int prompt_length = 0) : prompt_length_(prompt_length) {}

  int length() const { return static_cast<int>(places_.size()); }
  int prompt_length() const { return prompt_length_; }
  const std::vector<Entry>& entries() const { return entries_; }

  void push(int32_t token);
  void pop();

 private:
  int32_t& count_at(int position);

  int prompt_length_;
  std::vector<Entry> entries_;                     // in order of first occurrence
  std::vector<int32_t> places_;                    // by position: its token's entry
  std::unordered_map<int32_t, int32_t> place_of_;  // by token
};

struct Penalties {
  float repetition;
  float frequency;
  float presence;
};

// For all the picks of one sequence.
struct LogitEdits {
  std::vector<std::pair<int32_t, float>> bias;
  std::optional<Penalties> penalties;
  TokenCounts counts;  // empty without penalties
};

// For one pick. Drafted tokens are among the `recent` ones and never in the counts, so a rejected
// draft can leave no trace.
struct RowEdits {
  const LogitEdits& sequence;
  const int32_t* recent;  // the tokens between the counted ones and the pick
  int num_recent;
  const uint32_t* mask;  // or null. A set bit allows its token.

  bool empty() const { return sequence.bias.empty() && !sequence.penalties && !mask; }
};

constexpr int mask_words(int vocab_size) { return (vocab_size + 31) / 32; }

// One thread's editor, with scratch space for a vocabulary.
class LogitEditor {
 public:
  explicit LogitEditor(int vocab_size) : recent_(vocab_size) {}

  void apply(const RowEdits& edits, float* logits);

 private:
  void penalize(const RowEdits& edits, float* logits);

  // By token: 0 if it is not recent, or else one more than its recent count in the reply. All are
  // 0 between calls.
  std::vector<int32_t> recent_;
};

}  // namespace seedspec
