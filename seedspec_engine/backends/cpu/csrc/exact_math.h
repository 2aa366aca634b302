// Conversions and elementary functions built from correctly rounded IEEE operations alone.
//
// libm's results differ between versions and between CPUs, so no output may pass through it.
// Everything is `static`, so that each CPU path gets its own copy.
#pragma once

#include <cstdint>

namespace seedspec {

constexpr double kPi = 3.14159265358979323846;
constexpr double kLn2 = 0.69314718055994530942;
constexpr float kInfinity = __builtin_inff();

template <class To, class From>
static inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

static inline float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
static inline uint16_t to_bf16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return static_cast<uint16_t>(((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : rounded) >> 16);
}

static inline float from_fp16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t rebias = magnitude >= 0x7C00 ? 0x70000000 : 0x38000000;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24f
                                        : bit_cast<float>((magnitude << 13) + rebias);
  return bits & 0x8000 ? -value : value;
}

// Within 2 ulp. Zero below -87 and for NaN; saturates above 88. Free of branches, so that loops
// over it vectorise.
static inline float exp_f32(float x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float clamped = x > 88.0f ? 88.0f : x;
  const float shifted = __builtin_fmaf(clamped, 1.44269504f, kRounder);
  const float n = shifted - kRounder;
  float r = __builtin_fmaf(n, -0x1.62e4p-1f, clamped);  // x - n ln 2, in two parts
  r = __builtin_fmaf(n, -0x1.7f7d1cp-20f, r);
  float series = 1.0f / 5040;
  series = __builtin_fmaf(series, r, 1.0f / 720);
  series = __builtin_fmaf(series, r, 1.0f / 120);
  series = __builtin_fmaf(series, r, 1.0f / 24);
  series = __builtin_fmaf(series, r, 1.0f / 6);
  series = __builtin_fmaf(series, r, 0.5f);
  series = __builtin_fmaf(series, r, 1.0f);
  series = __builtin_fmaf(series, r, 1.0f);
  const float two_to_n = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return x > -87.0f ? series * two_to_n : 0.0f;
}

// Within 3e-7, by Abramowitz and Stegun's formula 7.1.26 for erf.
static inline float normal_cdf(float x) {
  const float z = 0.707106781f * (x < 0.0f ? -x : x), t = 1.0f / (1.0f + 0.3275911f * z);
  float series = 1.061405429f;
  series = __builtin_fmaf(series, t, -1.453152027f);
  series = __builtin_fmaf(series, t, 1.421413741f);
  series = __builtin_fmaf(series, t, -0.284496736f);
  series = __builtin_fmaf(series, t, 0.254829592f);
  const float tail = 0.5f * series * t * exp_f32(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

static inline double nearest_integer(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

// For |x| < 700.
static inline double exp_f64(double x) {
  const double n = nearest_integer(x / kLn2);
  const double r = x - n * kLn2;
  double series = 1.0;
  for (int k = 14; k > 0; --k) series = 1.0 + series * r / k;
  return series * bit_cast<double>(static_cast<uint64_t>(static_cast<int64_t>(n) + 1023) << 52);
}

// For positive, normal x. With x = m 2^e and m near 1, ln m = 2 atanh((m - 1) / (m + 1)).
static inline double log_f64(double x) {
  const uint64_t bits = bit_cast<uint64_t>(x);
  int exponent = static_cast<int>(bits >> 52) - 1023;
  double mantissa = bit_cast<double>((bits & 0x000FFFFFFFFFFFFF) | 0x3FF0000000000000);
  if (mantissa > 1.4142135623730951) {
    mantissa *= 0.5;
    ++exponent;
  }
  const double s = (mantissa - 1.0) / (mantissa + 1.0);
  double series = 0.0;
  for (int k = 21; k > 0; k -= 2) series = series * (s * s) + 1.0 / k;
  return 2.0 * s * series + exponent * kLn2;
}

// The sine and cosine of 2 pi `turns`.
static inline void sincos_turns(double turns, double& sine, double& cosine) {
  const double quarters = nearest_integer(4.0 * turns);
  const double x = (turns - 0.25 * quarters) * (2.0 * kPi);  // within an eighth of a turn
  double s = 1.0, c = 1.0;
  for (int k = 14; k > 0; k -= 2) {
    s = 1.0 - s * (x * x) * (1.0 / (k * (k + 1)));
    c = 1.0 - c * (x * x) * (1.0 / (k * (k - 1)));
  }
  const double cycle[4] = {s * x, c, -s * x, -c};
  const int64_t quarter = static_cast<int64_t>(quarters);
  sine = cycle[quarter & 3];
  cosine = cycle[(quarter + 1) & 3];
}

}  // namespace seedspec
