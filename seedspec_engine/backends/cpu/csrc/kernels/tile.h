// What the tiles of all types have in common.
#pragma once

namespace seedspec {
namespace {

constexpr int kTileRows = 6;
static_assert(kMaxQueries <= kTileRows);

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>) for a run-time n in [1, Max].
template <int Max, class Body>
inline void with_count(int n, Body body) {
  if constexpr (Max > 1) {
    if (n < Max) return with_count<Max - 1>(n, body);
  }
  body(Count<Max>{});
}

// Memory to fetch while a tile computes: `step` bytes further on for each line.
struct Lookahead {
  ptrdiff_t offset;  // from the start of each panel
  int step;
};

}  // namespace
}  // namespace seedspec
