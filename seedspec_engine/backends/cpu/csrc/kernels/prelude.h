// What a path includes first. It then defines, in an anonymous namespace:
//
//   Vec                              kLanes floats
//   broadcast, fma, store
//   load<DType>                      kLanes adjacent elements, widened to fp32
//   tile_width(rows)                 how many Vecs a tile of that many rows can keep in registers
//   fetch_distance(panels)           how many bytes ahead to fetch each of a tile's panels
//   load_odd_bf16, load_even_bf16    half of a bf16 line; or, with SEEDSPEC_HAS_BF16_DOT defined,
//                                    its own Bf16Operand, bf16_operand and add_bf16_line
//   Ints                             kLanes words, each an int32 or a pair of int16
//   load_int8_pairs, broadcast_pair, add_pair_products, to_floats
//
// and includes table.h. A path uses no template of the standard library: see kernels.h.
#pragma once

#include "../exact_math.h"
#include "../kernels.h"

#define SEEDSPEC_INLINE inline __attribute__((always_inline))
// Tiles live in registers only if the loops over them are unrolled.
#define SEEDSPEC_UNROLL _Pragma("GCC unroll 16")
// A loop over lanes becomes vector instructions only if it is not unrolled first.
#define SEEDSPEC_KEEP_LOOP _Pragma("GCC unroll 1")
