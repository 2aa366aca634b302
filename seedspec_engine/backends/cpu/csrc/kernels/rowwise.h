// Norms, activations and softmax pieces: plain loops that the compiler vectorises.
//
// A reduction keeps kLanes partial results, element i going to lane i % kLanes, and then folds
// them in halves. The compiler may not reorder floating-point operations, so that order holds at
// every vector width.
#pragma once

namespace seedspec {
namespace {

template <class Value, class Term, class Combine>
inline Value reduce(int n, Value identity, Term term, Combine combine) {
  Value lanes[kLanes];
  for (Value& lane : lanes) lane = identity;
  ptrdiff_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    SEEDSPEC_KEEP_LOOP for (int j = 0; j < kLanes; ++j) lanes[j] = combine(lanes[j], term(i + j));
  }
  for (int j = 0; i + j < n; ++j) lanes[j] = combine(lanes[j], term(i + j));
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int j = 0; j < half; ++j) lanes[j] = combine(lanes[j], lanes[j + half]);
  }
  return lanes[0];
}

template <class Term>
inline double sum(int n, Term term) {
  return reduce(n, 0.0, term, [](double a, double b) { return a + b; });
}

inline void normalize(const float* __restrict x, int n, bool center, float eps,
                      const float* weight, const float* bias, float* __restrict out) {
  const float mean =
      center ? static_cast<float>(sum(n, [&](ptrdiff_t i) { return x[i]; }) / n) : 0.0f;
  const double squares = sum(n, [&](ptrdiff_t i) { return (x[i] - mean) * (x[i] - mean); });
  const float scale = static_cast<float>(1.0 / __builtin_sqrt(squares / n + eps));
  for (int i = 0; i < n; ++i) out[i] = (x[i] - mean) * scale * weight[i];
  if (bias) {
    for (int i = 0; i < n; ++i) out[i] += bias[i];
  }
}

inline void activate(Activation activation, float* x, int n) {
  switch (activation) {
    case Activation::kSiluGated:
      for (int i = 0; i < n; ++i) x[i] = x[i] / (1.0f + exp_f32(-x[i])) * x[n + i];
      return;
    case Activation::kGeluTanh:
      // (1 + tanh z) / 2 is sigmoid(2z), and 1.59576912 is 2 sqrt(2 / pi).
      for (int i = 0; i < n; ++i) {
        const float inner = 1.59576912f * (x[i] + 0.044715f * x[i] * x[i] * x[i]);
        x[i] = x[i] / (1.0f + exp_f32(-inner));
      }
      return;
    case Activation::kGelu:
      for (int i = 0; i < n; ++i) x[i] *= normal_cdf(x[i]);
      return;
  }
}

inline float peak(const float* x, int n) {
  return reduce(
      n, -kInfinity, [&](ptrdiff_t i) { return x[i] < kInfinity ? x[i] : kInfinity; },
      [](float a, float b) { return a > b ? a : b; });
}

inline double exp_sum(const float* x, int n, float shift, float scale, float* out) {
  for (int i = 0; i < n; ++i) out[i] = exp_f32((x[i] - shift) * scale);
  return sum(n, [&](ptrdiff_t i) { return out[i]; });
}

}  // namespace
}  // namespace seedspec
