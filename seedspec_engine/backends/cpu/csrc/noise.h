// Sampling noise as a pure function of where it is used. docs/sampling.md specifies it.
#pragma once

#include <array>
#include <cstdint>

#include "exact_math.h"

namespace seedspec {

using PhiloxBlock = std::array<uint32_t, 4>;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
inline PhiloxBlock philox(PhiloxBlock counter, uint32_t key0, uint32_t key1) {
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * counter[0], b = uint64_t{0xCD9E8D57} * counter[2];
    counter = {static_cast<uint32_t>(b >> 32) ^ counter[1] ^ key0, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter[3] ^ key1, static_cast<uint32_t>(a)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return counter;
}

enum Stream : uint32_t { kPickStream, kDraftStream, kAcceptStream, kResampleStream };

// Names the noise of one sampled position.
struct NoiseKey {
  int64_t seed;
  uint32_t choice;
  uint32_t stream;
  uint32_t position;

  // The words of token ids 4 * group to 4 * group + 3.
  PhiloxBlock words(uint32_t group) const {
    const auto key = static_cast<uint64_t>(seed);
    return philox({group, position, choice, stream}, static_cast<uint32_t>(key),
                  static_cast<uint32_t>(key >> 32));
  }
};

// It is exact in a double, and strictly inside (0, 1).
inline double uniform(uint32_t word) { return (word + 0.5) * 0x1p-32; }

inline double gumbel(uint32_t word) { return -log_f64(-log_f64(uniform(word))); }

// An upper bound on gumbel(word) that takes no logarithm. With z leading ones in the word,
// -ln u >= 1 - u >= 2^-(z + 1), so the noise is at most (z + 1) ln 2.
inline double gumbel_bound(uint32_t word) {
  return 0.7 * (word == UINT32_MAX ? 33 : __builtin_clz(~word) + 1);
}

}  // namespace seedspec
