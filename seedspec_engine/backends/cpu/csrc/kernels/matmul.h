// Rows times packed panels.
//
// An output is one chain of fp32 FMAs down the depth. With bf16, each pair of depths is taken
// odd element first, which is what vdpbf16ps does. Tile shapes only decide which chains run side
// by side, so they are free to vary with the path and the row count.
#pragma once

namespace seedspec {
namespace {

inline void to_operand(DType type, const float* __restrict x, int n, float* __restrict out) {
  if (type == DType::kInt8) return to_int16_operand(x, n, out);
  if (type != DType::kBFloat16) {
    __builtin_memcpy(out, x, n * sizeof(float));
    return;
  }
  auto* operand = reinterpret_cast<Bf16Operand*>(out);
  for (int i = 0; i < n; ++i) operand[i] = bf16_operand(to_bf16(x[i]));
  if (n % 2) operand[n] = bf16_operand(0);
}

template <DType Type, int Rows, int Panels>
inline void multiply_tile(const float* x, size_t x_stride, const std::byte* const* panels,
                          int lines, Lookahead ahead, float* out, size_t out_stride) {
  Vec sums[Rows][Panels];
  SEEDSPEC_UNROLL for (int r = 0; r < Rows; ++r) {
    SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] = broadcast(0.0f);
  }
  for (ptrdiff_t k = 0; k < lines; ++k) {
    const std::byte* line[Panels];
    SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
      line[p] = panels[p] + k * line_bytes(Type);
      __builtin_prefetch(panels[p] + ahead.offset + k * ahead.step, 0, 2);
    }
    if constexpr (Type == DType::kBFloat16) {
      add_bf16_line(sums, reinterpret_cast<const Bf16Operand*>(x) + 2 * k,
                    x_stride * (sizeof(float) / sizeof(Bf16Operand)), line);
    } else {
      Vec weights[Panels];
      SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) weights[p] = load<Type>(line[p]);
      add_products(sums, x + k, x_stride, weights);
    }
  }
  SEEDSPEC_UNROLL for (int r = 0; r < Rows; ++r) {
    SEEDSPEC_UNROLL for (int p = 0; p < Panels; ++p) {
      store(out + r * out_stride + p * kLanes, sums[r][p]);
    }
  }
}

// All the rows of `job` against `Panels` panels, in tiles of nearly equal height.
template <DType Type, int MaxRows, int Panels>
void multiply_panels(const Product& job, int first_panel) {
  const ptrdiff_t bytes = panel_bytes(Type, job.depth);
  const int lines = panel_lines(Type, job.depth), tiles = ceil_div(job.rows, MaxRows);
  const std::byte* panels[Panels];
  for (int p = 0; p < Panels; ++p) panels[p] = job.panels + (first_panel + p) * bytes;

  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int rows = ceil_div(job.rows - row, tiles - tile);
    // A lone tile streams its panels. Several tiles reread theirs from the cache, and each
    // fetches a share of the next panels, so that memory is busy throughout.
    const Lookahead ahead =
        tiles == 1 ? Lookahead{fetch_distance(Panels), line_bytes(Type)}
                   : Lookahead{Panels * bytes + bytes * tile / tiles,
                               ceil_div(line_bytes(Type), tiles)};
    with_count<MaxRows>(rows, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      const float* x = job.x + row * job.x_stride;
      float* out = job.out + row * job.out_stride + first_panel * kLanes;
      if constexpr (Type == DType::kInt8) {
        multiply_int8_tile<kRows, Panels>(x, job.x_stride, panels, lines, ahead, out,
                                          job.out_stride);
      } else {
        multiply_tile<Type, kRows, Panels>(x, job.x_stride, panels, lines, ahead, out,
                                           job.out_stride);
      }
    });
    row += rows;
  }
}

template <DType Type>
void multiply_as(const Product& job) {
  with_count<kTileRows>(job.rows, [&](auto count) {
    constexpr int kRows = decltype(count)::value;
    constexpr int kWidth = tile_width(kRows);
    int panel = 0;
    for (; panel + kWidth <= job.num_panels; panel += kWidth) {
      multiply_panels<Type, kRows, kWidth>(job, panel);
    }
    for (; panel < job.num_panels; ++panel) multiply_panels<Type, kRows, 1>(job, panel);
  });
}

inline void multiply(const Product& job) {
  switch (job.type) {
    case DType::kBFloat16: return multiply_as<DType::kBFloat16>(job);
    case DType::kInt8: return multiply_as<DType::kInt8>(job);
    case DType::kFloat16: return multiply_as<DType::kFloat16>(job);
    case DType::kFloat32: return multiply_as<DType::kFloat32>(job);
  }
}

}  // namespace
}  // namespace seedspec
