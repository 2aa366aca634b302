// Weight matrices, packed into panels, and buffers of activations to multiply by them.
#pragma once

#include <memory>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace seedspec {

// Rows of floats, each with room for whole panels. Growing loses the contents.
class Rows {
 public:
  // The extra lanes keep rows whose width is a power of two out of each other's cache sets.
  explicit Rows(int width) : stride_(round_up(width, kLanes) + kLanes) {}

  void reserve(int rows);
  float* operator[](int row) const {
    return reinterpret_cast<float*>(memory_->data()) + row * stride_;
  }
  size_t stride() const { return stride_; }

 private:
  size_t stride_;
  std::unique_ptr<Mapping> memory_;
};

// What matrices are packed with. One thread may use it at a time.
struct Packer {
  explicit Packer(int threads) : pool(threads) {}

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

  DType type() const { return type_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }

  // out[r] = weight x[r] + bias, for `rows` rows of `x` written by Kernels::to_operand.
  void apply(const Kernels& kernels, ThreadPool& pool, const Rows& x, int rows,
             const Rows& out) const;

  // out += weight[index]: an embedding lookup, so that a tied head is stored once.
  void add_row(int index, float* out) const;

 private:
  std::byte* panel(int index) const {
    return panels_.get() + index * panel_bytes(type_, inputs_);
  }

  DType type_;
  int outputs_, inputs_;
  std::shared_ptr<std::byte> panels_;
  std::vector<float> bias_;
};

}  // namespace seedspec
