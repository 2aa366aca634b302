// Rows times int8 panels.
//
// A row is rounded to int16, on a scale that depends on that row alone. The products of one group
// are summed as integers, which is exact in any order. An output is one chain of fp32 FMAs over
// its groups' sums and scales, times the row's scale.
#pragma once

namespace seedspec {
namespace {

typedef int16_t __attribute__((may_alias)) Int16Operand;
constexpr int kLargestOperand = 32767;
static_assert(int64_t{kGroup} * 128 * kLargestOperand <= INT32_MAX);

// An operand is the row's scale, and then its integers, padded with zeros to whole groups.
inline void to_int16_operand(const float* __restrict x, int n, float* __restrict out) {
  uint32_t largest = bit_cast<uint32_t>(0x1p-100f);  // magnitudes order as their bits do
  for (int i = 0; i < n; ++i) {
    const uint32_t magnitude = bit_cast<uint32_t>(x[i]) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  const float peak = bit_cast<float>(largest), steps = kLargestOperand / peak;
  out[0] = peak / kLargestOperand;

  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const int count = peak < kInfinity ? n : 0;  // zeros times such a scale make every output NaN
  auto* integers = reinterpret_cast<Int16Operand*>(out + 1);
  for (int i = 0; i < count; ++i) {
    integers[i] = static_cast<int16_t>(bit_cast<uint32_t>(__builtin_fmaf(x[i], steps, kRounder)));
  }
  for (int i = count; i < round_up(n, kGroup); ++i) integers[i] = 0;
}

// The integer sums take all the registers, so the fp32 sums are kept in `out`.
template <int Rows, int Panels>
SEEDSPEC_NO_INLINE void multiply_int8_tile(const Tile& tile) {
  constexpr int kPairs = kGroup / 2, kGroupBytes = line_bytes(DType::kInt8);
  const size_t x_stride = tile.x_stride, out_stride = tile.out_stride;
  const float* x = tile.x + 1 + tile.first_line * kPairs;
  const Lookahead ahead = tile.ahead;
  const RowFinder<float> rows(x_stride);
  float* out = tile.out;
  const std::byte* panels[Panels];
  for (int p = 0; p < Panels; ++p) panels[p] = tile.panels[p] + tile.first_line * kGroupBytes;
  for (int r = 0; r < Rows && tile.first_line == 0; ++r) {
    __builtin_memset(out + r * out_stride, 0, Panels * kLanes * sizeof(float));
  }
  for (ptrdiff_t group = 0, groups = tile.end_line - tile.first_line; group < groups; ++group) {
    Ints dots[Rows][Panels] = {};
    _Pragma("GCC unroll 2") for (ptrdiff_t pair = 0; pair < kPairs; ++pair) {
      Ints weights[Panels];
      SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
        const std::byte* pairs = panels[p] + group * kGroupBytes + pair * 2 * kLanes;
        weights[p] = load_int8_pairs(pairs);
        fetch_near(pairs);
        __builtin_prefetch(
            panels[p] + ahead.offset + group * ahead.step + pair * (ahead.step / kPairs), 0, 2);
      }
      const float* base = x + group * kPairs + pair;
      SEEDSPEC_UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints factors = broadcast_pair(rows.next(base, r));
        SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
          dots[r][p] = add_pair_products(factors, weights[p], dots[r][p]);
        }
      }
    }
    Vec scales[Panels];
    SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
      scales[p] = load<DType::kBFloat16>(panels[p] + scale_offset(0, group));
    }
    SEEDSPEC_UNROLL for (int r = 0; r < Rows; ++r) {
      SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
        float* sums = out + r * out_stride + p * kLanes;
        const Vec before = load<DType::kFloat32>(reinterpret_cast<const std::byte*>(sums));
        store(sums, fma(to_floats(dots[r][p]), scales[p], before));
      }
    }
  }
  for (int r = 0; r < Rows && tile.is_last; ++r) {
    const float scale = tile.x[r * x_stride];
    SEEDSPEC_KEEP_LOOP for (int i = 0; i < Panels * kLanes; ++i) out[r * out_stride + i] *= scale;
  }
}

}  // namespace
}  // namespace seedspec
