// Rotary position embeddings.
#pragma once

#include <vector>

namespace seedspec {

// The frequencies of the pairs among `size` values, before any scaling.
std::vector<double> unscaled_turns(int size, double theta);

struct Rope {
  std::vector<double> turns_per_token;  // by pair
  double magnitude;

  int size() const { return 2 * static_cast<int>(turns_per_token.size()); }
  bool operator==(const Rope& other) const {
    return turns_per_token == other.turns_per_token && magnitude == other.magnitude;
  }

  // Writes size() / 2 cosines, then as many sines.
  void angles(int position, float* out) const;

  // Rotates each pair (i, i + size() / 2) of one head.
  void rotate(const float* angles, float* head) const;
};

}  // namespace seedspec
