// Weight matrices, packed into panels, and buffers of activations to multiply by them.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace seedspec {

// Rows of floats, each with room for whole panels.
class Rows {
 public:
  // Makes room. The contents are lost if the width changes or the memory grows.
  void reserve(int rows, int width);
  float* operator[](int row) const {
    return reinterpret_cast<float*>(memory_->data()) + row * stride_;
  }
  size_t stride() const { return stride_; }

 private:
  size_t stride_ = 0;
  std::unique_ptr<Mapping> memory_;
};

// What matrices are packed with. One thread may use it at a time.
struct Packer {
  explicit Packer(int threads, size_t chunk_bytes = Arena::kUsualChunkBytes)
      : arena(chunk_bytes), pool(threads) {}

  Arena arena;
  ThreadPool pool;
};

// A weight of shape [outputs, inputs], with an optional bias. An int8 one has bf16 scales,
// [outputs, groups of inputs].
class Matrix {
 public:
  // Packs row-major `weight` into the packer's arena. Copies of the matrix share that memory.
  Matrix(Packer& packer, DType type, const void* weight, int outputs, int inputs,
         const uint16_t* scales, std::vector<float> bias);

  static size_t packed_bytes(DType type, int outputs, int inputs) {
    return ceil_div(outputs, kLanes) * panel_bytes(type, inputs);
  }

  DType type() const { return type_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int num_panels() const { return ceil_div(outputs_, kLanes); }
  std::byte* panel(int index) const {
    return panels_.get() + index * panel_bytes(type_, inputs_);
  }

  // A matrix, and the rows that it multiplies.
  struct Use {
    const Matrix* matrix;
    const Rows* x;  // as Kernels::to_operand writes them
    const Rows* out;
    int first_row;
    int rows;
    int first_column = 0;  // of `out`
  };

  // out[r] = weight x[r] + bias, for each use's rows. The threads share out all the uses at once,
  // from the first.
  static void apply(const std::vector<Use>& uses, const Kernels& kernels, ThreadPool& pool);

  // out += weight[index]: an embedding lookup, so that a tied head is stored once.
  void add_row(int index, float* out) const;

 private:
  DType type_;
  int outputs_, inputs_;
  std::shared_ptr<std::byte> panels_;
  std::vector<float> bias_;
};

}  // namespace seedspec
