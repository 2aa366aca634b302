#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace seedspec {

std::vector<const Kernels*> supported_paths() {
  std::vector<const Kernels*> paths;
#if defined(__x86_64__)
  // __builtin_cpu_supports also asks whether the OS saves the registers, but older compilers
  // don't know F16C and BF16 by name.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & (1u << 5));
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && bf16) paths.push_back(&kAvx512Bf16Kernels);
  if (vnni) paths.push_back(&kAvx512VnniKernels);
  if (avx512) paths.push_back(&kAvx512Kernels);
  if (avx2) paths.push_back(&kAvx2Kernels);
#endif
  paths.push_back(&kGenericKernels);
  return paths;
}

const Kernels& path_named(const std::string& name) {
  for (const Kernels* path : supported_paths()) {
    if (name == path->name) return *path;
  }
  throw std::invalid_argument("this CPU cannot run the path " + name);
}

}  // namespace seedspec
