#include "rope.h"

#include "exact_math.h"
#include "float_mode.h"

namespace seedspec {

std::vector<double> unscaled_turns(int size, double theta) {
  const FloatMode mode;
  std::vector<double> turns;
  for (int i = 0; i < size / 2; ++i) {
    turns.push_back(exp_f64(-2.0 * i / size * log_f64(theta)) / (2.0 * kPi));
  }
  return turns;
}

void Rope::angles(int position, float* out) const {
  const size_t half = turns_per_token.size();
  for (size_t i = 0; i < half; ++i) {
    double sine, cosine;
    sincos_turns(position * turns_per_token[i], sine, cosine);
    out[i] = static_cast<float>(cosine * magnitude);
    out[half + i] = static_cast<float>(sine * magnitude);
  }
}

void Rope::rotate(const float* __restrict angles, float* __restrict head) const {
  const size_t half = turns_per_token.size();
  for (size_t i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cosine = angles[i], sine = angles[half + i];
    head[i] = a * cosine - b * sine;
    head[half + i] = b * cosine + a * sine;
  }
}

}  // namespace seedspec
