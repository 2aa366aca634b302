#include "logit_edits.h"

#include <algorithm>

#include "exact_math.h"
#include "require.h"

namespace seedspec {

void LogitEdits::validate(int vocab_size, int num_picks, int64_t last) const {
  const auto check = [&](int32_t token) {
    require(token >= 0 && token < vocab_size, "a token id is out of range");
  };
  for (const auto& entry : bias) check(entry.first);
  for (int32_t token : history) check(token);
  require(history.empty() || static_cast<int64_t>(history.size()) == last,
          "a segment's history does not end where it does");
  require(masks.empty() || masks.size() == static_cast<size_t>(num_picks) * mask_words(vocab_size),
          "a segment's masks do not match its picks");
}

void LogitEditor::apply(const LogitEdits& edits, int pick, uint32_t position, float* logits) {
  for (const auto& [token, amount] : edits.bias) logits[token] += amount;
  if (!edits.history.empty()) penalize(edits, position, logits);
  if (edits.masks.empty()) return;
  const int size = static_cast<int>(counts_.size());
  const uint32_t* mask = &edits.masks[static_cast<size_t>(pick) * mask_words(size)];
  for (int token = 0; token < size; ++token) {
    if (!(mask[token / 32] >> token % 32 & 1)) logits[token] = -kInfinity;
  }
}

void LogitEditor::penalize(const LogitEdits& edits, uint32_t position, float* logits) {
  const int64_t length = std::min<int64_t>(position, edits.history.size());
  // A token that has been seen holds one more than its count in the reply.
  for (int64_t i = 0; i < length; ++i) {
    int32_t& count = counts_[edits.history[i]];
    count += (count == 0) + (i >= edits.prompt_length);
  }
  for (int64_t i = 0; i < length; ++i) {
    const int32_t token = edits.history[i], count = std::exchange(counts_[token], 0) - 1;
    if (count < 0) continue;  // already done
    float& logit = logits[token];
    logit = logit > 0.0f ? logit / edits.repetition_penalty : logit * edits.repetition_penalty;
    if (count > 0) logit = logit - edits.frequency_penalty * count - edits.presence_penalty;
  }
}

}  // namespace seedspec
