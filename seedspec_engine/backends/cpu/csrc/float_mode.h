// The floating-point mode that all arithmetic runs in.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "the native kernels need x86-64 or AArch64"
#endif

namespace seedspec {

// While one lives, its thread rounds to nearest and treats denormals as zero. vdpbf16ps always
// does, so the other paths must; and whatever mode the host process has set cannot reach a result.
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kMode); }
  ~FloatMode() { write(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kMode = 0x9FC0;  // MXCSR: FTZ, DAZ, all exceptions masked
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) {
    _mm_setcsr(static_cast<unsigned>(mode));
    asm volatile("" ::: "memory");
  }
#else
  static constexpr uint64_t kMode = 1 << 24;  // FPCR: FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#endif

  uint64_t saved_;
};

}  // namespace seedspec
