// The path for AVX-512 with BF16.
#include <immintrin.h>

#include "../kernels/prelude.h"

#define SEEDSPEC_HAS_BF16_DOT

namespace seedspec {
namespace {

using Vec = __m512;

// Up to 24 of the 32 registers hold sums.
constexpr int tile_width(int) { return 4; }

SEEDSPEC_INLINE Vec broadcast(float x) { return _mm512_set1_ps(x); }
SEEDSPEC_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SEEDSPEC_INLINE void store(float* to, Vec v) { _mm512_storeu_ps(to, v); }

template <DType Type>
SEEDSPEC_INLINE Vec load(const std::byte* from) {
  if constexpr (Type == DType::kFloat32) return _mm512_loadu_ps(from);
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return Type == DType::kFloat16
             ? _mm512_cvtph_ps(halves)
             : _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

SEEDSPEC_INLINE Vec load_int8(const std::byte* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

template <DType Type>
SEEDSPEC_INLINE __m512bh load_bf16_line(const std::byte* line) {
  if constexpr (Type == DType::kBFloat16) return (__m512bh)_mm512_loadu_si512(line);
  // A float that holds an int8 has a low half of zeros, and its high half is the bf16.
  const __m512i even = _mm512_srli_epi32(_mm512_castps_si512(load_int8(line)), 16);
  return (__m512bh)_mm512_or_si512(even, _mm512_castps_si512(load_int8(line + kLanes)));
}

// Operands are bf16, stored in buffers of floats.
typedef uint16_t __attribute__((may_alias)) Bf16Operand;
SEEDSPEC_INLINE Bf16Operand bf16_operand(uint16_t bits) { return bits; }

template <DType Type, int Rows, int Panels>
SEEDSPEC_INLINE void add_bf16_line(Vec (&sums)[Rows][Panels], const Bf16Operand* x, size_t stride,
                                   const std::byte* const (&line)[Panels]) {
  __m512bh weights[Panels];
  SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) weights[p] = load_bf16_line<Type>(line[p]);
  SEEDSPEC_UNROLL for (int r = 0; r < Rows; ++r) {
    int32_t pair;
    __builtin_memcpy(&pair, x + r * stride, sizeof pair);
    const __m512bh factors = (__m512bh)_mm512_set1_epi32(pair);
    SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
      sums[r][p] = _mm512_dpbf16_ps(sums[r][p], weights[p], factors);
    }
  }
}

}  // namespace
}  // namespace seedspec

#include "../kernels/table.h"

const seedspec::Kernels seedspec::kAvx512Kernels = kernel_table("avx512");
