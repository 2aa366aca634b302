#include "slot.h"

#include "require.h"

namespace seedspec {

void Slot::set_sampling(const Sampling& sampling) {
  require(sampling.valid(), "a sampling parameter is out of range");
  sampling_ = sampling;
}

void Slot::set_edits(std::vector<std::pair<int32_t, float>> bias,
                     std::optional<Penalties> penalties, int prompt_length) {
  for (const auto& [token, amount] : bias) {
    require(token >= 0 && token < vocab_size_, "a token id is out of range");
  }
  edits_ = {std::move(bias), penalties, TokenCounts(prompt_length)};
}

void Slot::set_pages(int first, const std::vector<int32_t>& pages) {
  require(first >= 0 && first <= static_cast<int>(block_table_.size()), "a block table has a gap");
  for (int32_t page : pages) require(page >= 0 && page < num_pages_, "no such KV page");
  block_table_.resize(first);
  block_table_.insert(block_table_.end(), pages.begin(), pages.end());
}

void Slot::set_counted(int first, const std::vector<int32_t>& tokens) {
  TokenCounts& counts = edits_.counts;
  require(first >= 0 && first <= counts.length(), "a history has a gap");
  for (int32_t id : tokens) require(id >= 0 && id < vocab_size_, "a token id is out of range");
  while (counts.length() > first) counts.pop();
  for (int32_t token : tokens) counts.push(token);
}

}  // namespace seedspec
