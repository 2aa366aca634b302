// The path for AVX-512 with VNNI, as on Cascade Lake and Ice Lake.
#include "avx512.h"

const seedspec::Kernels seedspec::kAvx512VnniKernels = kernel_table("avx512+vnni");
