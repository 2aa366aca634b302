// What a path includes last: the kernels, written over its `Vec`. Each header uses those above it.
#pragma once

#include "fma.h"
#include "tile.h"
#include "int8.h"
#include "matmul.h"
#include "rowwise.h"
#include "attention.h"

namespace seedspec {
namespace {

constexpr Kernels kernel_table(const char* name) {
  return {name, to_operand, multiply, tile_width, attend, normalize, activate, peak, exp_sum};
}

}  // namespace
}  // namespace seedspec
