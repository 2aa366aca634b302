#pragma once

#include "kernels.h"

namespace seedspec {

// Runs every kernel of `path` on fixed inputs, in every tile shape, and tells whether all of its
// output bits are those of the portable path. It takes a few milliseconds.
bool matches_generic(const Kernels& path);

}  // namespace seedspec
