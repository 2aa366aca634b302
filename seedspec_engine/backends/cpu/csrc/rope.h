// Rotary position embeddings.
#pragma once

#include <optional>
#include <vector>

namespace seedspec {

// Llama 3.1's scaling: slow frequencies are divided by `factor`, fast ones are kept, and those
// between are blended.
struct RopeScaling {
  double factor;
  double low_freq_factor;
  double high_freq_factor;
  int original_context_length;
};

class Rope {
 public:
  Rope(int head_dim, double theta, const std::optional<RopeScaling>& scaling);

  int head_dim() const { return 2 * static_cast<int>(turns_per_token_.size()); }

  // Writes head_dim / 2 cosines, then as many sines.
  void angles(int position, float* out) const;

  // Rotates each pair (i, i + head_dim / 2) of one head.
  void rotate(const float* angles, float* head) const;

 private:
  std::vector<double> turns_per_token_;
};

}  // namespace seedspec
