// The innermost steps of a tile, from a path's `Vec`, `broadcast` and `fma`.
#pragma once

namespace seedspec {
namespace {

// sums[r][v] += (row r of x) * vectors[v]
template <int Rows, int Width>
SEEDSPEC_INLINE void add_products(Vec (&sums)[Rows][Width], const float* x,
                                  const RowFinder<float>& rows, const Vec (&vectors)[Width]) {
  SEEDSPEC_UNROLL for (int r = 0; r < Rows; ++r) {
    const Vec factor = broadcast(*rows.next(x, r));
    SEEDSPEC_UNROLL for (int v = 0; v < Width; ++v) {
      sums[r][v] = fma(factor, vectors[v], sums[r][v]);
    }
  }
}

#ifndef SEEDSPEC_HAS_BF16_DOT

// Without a bf16 instruction, operands are rounded to bf16 but kept as floats.
using Bf16Operand = float;
SEEDSPEC_INLINE Bf16Operand bf16_operand(uint16_t bits) { return from_bf16(bits); }

// The two FMAs that make up one vdpbf16ps.
template <int Rows, int Panels>
SEEDSPEC_INLINE void add_bf16_line(Vec (&sums)[Rows][Panels], const Bf16Operand* x,
                                   const RowFinder<Bf16Operand>& rows,
                                   const std::byte* const (&line)[Panels]) {
  Vec weights[Panels];
  SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) weights[p] = load_odd_bf16(line[p]);
  add_products(sums, x + 1, rows, weights);
  SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) weights[p] = load_even_bf16(line[p]);
  add_products(sums, x, rows, weights);
}

#endif

}  // namespace
}  // namespace seedspec
