#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "exact_math.h"

namespace seedspec {
namespace {

// Moves one column's depths [first, first + count) into its panel. They lie within one group.
template <DType Type>
void pack_depths(const std::byte* row, int column, int first, int count, std::byte* panel) {
  constexpr size_t kBytes = element_bytes(Type), kAdjacent = depth_per_line(Type) > 1 ? 2 : 1;
  const std::byte* from = row + first * kBytes;
  std::byte* to = panel + panel_index(Type, column, first) * kBytes;
  for (size_t i = 0; i < count / kAdjacent; ++i) {
    std::memcpy(to, from, kAdjacent * kBytes);
    from += kAdjacent * kBytes;
    to += kLanes * kAdjacent * kBytes;
  }
  if (count % kAdjacent) std::memcpy(to, from, kBytes);
}

template <DType Type>
void pack_panel(const std::byte* rows, int columns, int depth, std::byte* panel) {
  const size_t row_bytes = static_cast<size_t>(depth) * element_bytes(Type);
  for (int first = 0; first < depth; first += kGroup) {  // its lines stay in L1 meanwhile
    for (int column = 0; column < columns; ++column) {
      const std::byte* row = rows + column * row_bytes;
      pack_depths<Type>(row, column, first, std::min(kGroup, depth - first), panel);
    }
  }
}

template <DType Type, class Element, class Widen>
void add_column(const std::byte* panel, int column, int depth, Widen widen, float* out) {
  const auto* elements = reinterpret_cast<const Element*>(panel);
  for (int k = 0; k < depth; ++k) out[k] += widen(elements[panel_index(Type, column, k)]);
}

void add_int8_column(const std::byte* panel, int column, int depth, float* out) {
  for (int k = 0; k < depth; ++k) {
    uint16_t scale;
    std::memcpy(&scale, panel + scale_offset(column, k / kGroup), sizeof scale);
    out[k] += static_cast<int8_t>(panel[panel_index(DType::kInt8, column, k)]) * from_bf16(scale);
  }
}

}  // namespace

void Rows::reserve(int rows, int width) {
  // The extra lanes keep rows whose width is a power of two out of each other's cache sets.
  stride_ = round_up(width, kLanes) + kLanes;
  const size_t bytes = rows * stride_ * sizeof(float);
  if (!memory_ || memory_->size() < bytes) {
    memory_ = std::make_unique<Mapping>(bytes, /*huge_pages=*/true);
  }
}

Matrix::Matrix(Packer& packer, DType type, const void* weight, int outputs, int inputs,
               const uint16_t* scales, std::vector<float> bias)
    : type_(type),
      outputs_(outputs),
      inputs_(inputs),
      panels_(packer.arena.allocate(packed_bytes(type, outputs, inputs))),
      bias_(std::move(bias)) {
  const auto pack = type == DType::kBFloat16  ? pack_panel<DType::kBFloat16>
                    : type == DType::kFloat32 ? pack_panel<DType::kFloat32>
                    : type == DType::kInt8    ? pack_panel<DType::kInt8>
                                              : pack_panel<DType::kFloat16>;  // or plain bf16
  const size_t row_bytes = static_cast<size_t>(inputs) * element_bytes(type);
  // A task fills about a huge page, so that threads seldom wait for each other's page faults.
  const int per_task = static_cast<int>((size_t{2} << 20) / panel_bytes(type, inputs)) + 1;
  const ThreadPool::Awake awake(packer.pool);
  packer.pool.run(ceil_div(num_panels(), per_task), [&](int task, int) {
    for (int i = task * per_task; i < std::min(num_panels(), (task + 1) * per_task); ++i) {
      pack(static_cast<const std::byte*>(weight) + i * kLanes * row_bytes,
           std::min(kLanes, outputs - i * kLanes), inputs, panel(i));
    }
  });
  if (type != DType::kInt8) return;
  for (int output = 0; output < outputs; ++output) {
    for (int group = 0; group < panel_lines(type, inputs); ++group) {
      std::memcpy(panel(output / kLanes) + scale_offset(output % kLanes, group), scales++, 2);
    }
  }
}

void Matrix::apply(const std::vector<Use>& uses, const Kernels& kernels, ThreadPool& pool) {
  // Threads split the outputs and never the depth, so each sum keeps its order. Tasks shrink
  // towards the end, so that the threads finish together. The largest one's sums fit the L2 cache.
  constexpr int kMostPanels = 48;
  struct Task {
    const Use* use;
    int first_panel;
    int num_panels;
  };
  std::vector<Task> tasks;
  int left = 0;
  for (const Use& use : uses) left += use.matrix->num_panels();
  for (const Use& use : uses) {
    const int num_panels = use.matrix->num_panels(), width = kernels.tile_width(use.rows);
    for (int first = 0, count; first < num_panels; first += count, left -= count) {
      const int share = std::min(ceil_div(left, 2 * pool.size()), kMostPanels);
      count = std::min(round_up(share, width), num_panels - first);
      tasks.push_back({&use, first, count});
    }
  }
  pool.run(static_cast<int>(tasks.size()), [&](int task, int) {
    const auto [use, first, count] = tasks[task];
    const auto [matrix, x, out, first_row, rows, first_column] = *use;
    const int begin = first * kLanes, end = std::min(matrix->outputs_, (first + count) * kLanes);
    kernels.multiply({matrix->type_, (*x)[first_row], x->stride(), rows, matrix->inputs_,
                      matrix->panel(first), count, (*out)[first_row] + first_column + begin,
                      out->stride()});
    for (int row = first_row; !matrix->bias_.empty() && row < first_row + rows; ++row) {
      float* own = (*out)[row] + first_column;
      for (int i = begin; i < end; ++i) own[i] += matrix->bias_[i];
    }
  });
}

void Matrix::add_row(int index, float* out) const {
  const std::byte* from = panel(index / kLanes);
  const int column = index % kLanes;
  switch (type_) {
    case DType::kBFloat16:
      return add_column<DType::kBFloat16, uint16_t>(from, column, inputs_, from_bf16, out);
    case DType::kPlainBFloat16:
      return add_column<DType::kPlainBFloat16, uint16_t>(from, column, inputs_, from_bf16, out);
    case DType::kInt8:
      return add_int8_column(from, column, inputs_, out);
    case DType::kFloat16:
      return add_column<DType::kFloat16, uint16_t>(from, column, inputs_, from_fp16, out);
    case DType::kFloat32:
      return add_column<DType::kFloat32, float>(from, column, inputs_, [](float x) { return x; },
                                                out);
  }
}

}  // namespace seedspec
