// The path for AVX-512 with VNNI and BF16, as on Zen 4 and Sapphire Rapids.
#include "avx512.h"

const seedspec::Kernels seedspec::kAvx512Bf16Kernels = kernel_table("avx512+vnni+bf16");
