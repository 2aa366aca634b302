// The path for AVX-512 alone, as on Skylake.
#include "avx512.h"

const seedspec::Kernels seedspec::kAvx512Kernels = kernel_table("avx512");
