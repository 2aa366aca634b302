#pragma once

#include <stdexcept>

namespace seedspec {

// For what Python passes in, which sees a ValueError. Kernels trust what has passed these checks.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace seedspec
