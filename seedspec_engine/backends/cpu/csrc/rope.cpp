#include "rope.h"

#include <algorithm>

#include "exact_math.h"
#include "float_mode.h"

namespace seedspec {

Rope::Rope(int head_dim, double theta, const std::optional<RopeScaling>& scaling) {
  const FloatMode mode;
  for (int i = 0; i < head_dim / 2; ++i) {
    double turns = exp_f64(-2.0 * i / head_dim * log_f64(theta)) / (2.0 * kPi);
    if (scaling) {
      const double ramp = (turns * scaling->original_context_length - scaling->low_freq_factor) /
                          (scaling->high_freq_factor - scaling->low_freq_factor);
      const double kept = std::clamp(ramp, 0.0, 1.0);
      turns *= kept + (1.0 - kept) / scaling->factor;
    }
    turns_per_token_.push_back(turns);
  }
}

void Rope::angles(int position, float* out) const {
  const size_t half = turns_per_token_.size();
  for (size_t i = 0; i < half; ++i) {
    double sine, cosine;
    sincos_turns(position * turns_per_token_[i], sine, cosine);
    out[i] = static_cast<float>(cosine);
    out[half + i] = static_cast<float>(sine);
  }
}

void Rope::rotate(const float* __restrict angles, float* __restrict head) const {
  const size_t half = turns_per_token_.size();
  for (size_t i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cosine = angles[i], sine = angles[half + i];
    head[i] = a * cosine - b * sine;
    head[half + i] = b * cosine + a * sine;
  }
}

}  // namespace seedspec
