// The rows of a step.
#pragma once

#include <vector>

#include "segment.h"

namespace seedspec {

// Adjacent rows of one sequence: a segment's own, one of its leaves, or a rollout's next.
struct Run {
  const Segment* segment;
  std::vector<int32_t> tokens;  // from the segment's start through the last row
  int first;                    // the first row's position
  int num_picks;
  bool is_own;  // only these rows have the segment's masks, proposals and scored tokens
  std::vector<int32_t> leaf_table;  // a leaf's block table, which ends in its own pages

  int end() const { return segment->start + static_cast<int>(tokens.size()); }
  int num_head_rows() const {
    return num_picks + (is_own ? static_cast<int>(segment->scored_tokens.size()) : 0);
  }
  const int32_t* block_table() const {
    return (leaf_table.empty() ? segment->slot->block_table() : leaf_table).data();
  }
};

struct Row {
  const Run* run;  // null where the program has no attention
  int32_t token;
  int position;
  const Terms* terms;  // its adapter's, for the program that runs it; or null

  bool picks() const { return position >= run->end() - run->num_picks; }
  bool reaches_head() const { return position >= run->end() - run->num_head_rows(); }
};

}  // namespace seedspec
