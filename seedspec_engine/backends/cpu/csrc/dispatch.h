// Which CPU paths this machine can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace seedspec {

// Fastest first. The last is always the portable path.
std::vector<const Kernels*> supported_paths();

// Throws std::invalid_argument if the machine can't run the path.
const Kernels& path_named(const std::string& name);

}  // namespace seedspec
