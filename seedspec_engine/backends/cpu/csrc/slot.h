// What is kept of one sequence between steps, so that a step is told only what has changed.
#pragma once

#include <vector>

#include "logit_edits.h"
#include "sampler.h"

namespace seedspec {

// Each setter throws std::invalid_argument, before it changes anything, for what is out of bounds.
// So a step need not check again what it finds here.
class Slot {
 public:
  Slot(int vocab_size, int num_pages) : vocab_size_(vocab_size), num_pages_(num_pages) {}

  int vocab_size() const { return vocab_size_; }
  int num_pages() const { return num_pages_; }
  const Sampling& sampling() const { return sampling_; }
  const LogitEdits& edits() const { return edits_; }
  const std::vector<int32_t>& block_table() const { return block_table_; }

  void set_sampling(const Sampling& sampling);
  // It empties the counts.
  void set_edits(std::vector<std::pair<int32_t, float>> bias, std::optional<Penalties> penalties,
                 int prompt_length);
  // These two keep the `first` entries that they have, and replace the rest.
  void set_pages(int first, const std::vector<int32_t>& pages);
  void set_counted(int first, const std::vector<int32_t>& tokens);

  // Whether its counts, if it needs any, are of just the tokens before `position`.
  bool is_counted_to(int position) const {
    return !edits_.penalties || edits_.counts.length() == position;
  }

 private:
  int vocab_size_, num_pages_;
  Sampling sampling_{};
  LogitEdits edits_;
  std::vector<int32_t> block_table_;
};

}  // namespace seedspec
