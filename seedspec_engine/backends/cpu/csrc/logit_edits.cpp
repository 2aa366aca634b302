#include "logit_edits.h"

#include <algorithm>

#include "exact_math.h"

namespace seedspec {

void TokenCounts::push(int32_t token) {
  const auto [found, is_new] = place_of_.try_emplace(token, static_cast<int32_t>(entries_.size()));
  if (is_new) entries_.push_back({token, 0, 0});
  places_.push_back(found->second);
  ++count_at(length() - 1);
}

void TokenCounts::pop() {
  --count_at(length() - 1);
  places_.pop_back();
  // A token that no longer occurs was the last to occur for the first time.
  if (const Entry& last = entries_.back(); last.in_prompt + last.in_reply == 0) {
    place_of_.erase(last.token);
    entries_.pop_back();
  }
}

int32_t& TokenCounts::count_at(int position) {
  Entry& entry = entries_[places_[position]];
  return position < prompt_length_ ? entry.in_prompt : entry.in_reply;
}

void LogitEditor::apply(const RowEdits& edits, float* logits) {
  for (const auto& [token, amount] : edits.sequence.bias) logits[token] += amount;
  if (edits.sequence.penalties) penalize(edits, logits);
  if (!edits.mask) return;
  for (int token = 0; token < static_cast<int>(recent_.size()); ++token) {
    if (!(edits.mask[token / 32] >> token % 32 & 1)) logits[token] = -kInfinity;
  }
}

void LogitEditor::penalize(const RowEdits& edits, float* logits) {
  const TokenCounts& counts = edits.sequence.counts;
  const Penalties penalties = *edits.sequence.penalties;
  const auto penalize_once = [&](int32_t token, int32_t count) {
    count += std::max(std::exchange(recent_[token], 0) - 1, 0);
    float& logit = logits[token];
    logit = logit > 0.0f ? logit / penalties.repetition : logit * penalties.repetition;
    if (count > 0) logit = logit - penalties.frequency * count - penalties.presence;
  };
  for (int i = 0; i < edits.num_recent; ++i) {
    int32_t& count = recent_[edits.recent[i]];
    count += (count == 0) + (counts.length() + i >= counts.prompt_length());
  }
  for (const TokenCounts::Entry& entry : counts.entries()) penalize_once(entry.token, entry.in_reply);
  for (int i = 0; i < edits.num_recent; ++i) {
    if (recent_[edits.recent[i]]) penalize_once(edits.recent[i], 0);
  }
}

}  // namespace seedspec
