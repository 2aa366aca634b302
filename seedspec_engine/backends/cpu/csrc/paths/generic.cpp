// The portable path, and the definition of what the others must compute.
#include "../kernels/prelude.h"

namespace seedspec {
namespace {

struct Vec {
  float lanes[kLanes];
};

constexpr int tile_width(int) { return 1; }

template <class Lane>
SEEDSPEC_INLINE Vec make_vec(Lane lane) {
  Vec v;
  SEEDSPEC_KEEP_LOOP for (int i = 0; i < kLanes; ++i) v.lanes[i] = lane(i);
  return v;
}

template <class T>
SEEDSPEC_INLINE T element(const std::byte* from, int index) {
  T value;
  __builtin_memcpy(&value, from + index * sizeof(T), sizeof(T));
  return value;
}

SEEDSPEC_INLINE Vec broadcast(float x) {
  return make_vec([&](int) { return x; });
}

SEEDSPEC_INLINE Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return make_vec([&](int i) { return __builtin_fmaf(a.lanes[i], b.lanes[i], c.lanes[i]); });
}

SEEDSPEC_INLINE void store(float* to, const Vec& v) { __builtin_memcpy(to, &v, sizeof v); }

template <DType Type>
SEEDSPEC_INLINE Vec load(const std::byte* from) {
  return make_vec([&](int i) {
    if constexpr (Type == DType::kBFloat16) return from_bf16(element<uint16_t>(from, i));
    if constexpr (Type == DType::kFloat16) return from_fp16(element<uint16_t>(from, i));
    if constexpr (Type == DType::kFloat32) return element<float>(from, i);
  });
}

SEEDSPEC_INLINE Vec load_int8(const std::byte* from) {
  return make_vec([&](int i) { return static_cast<float>(element<int8_t>(from, i)); });
}

SEEDSPEC_INLINE Vec load_odd_bf16(const std::byte* line) {
  return make_vec([&](int i) { return from_bf16(element<uint16_t>(line, 2 * i + 1)); });
}

SEEDSPEC_INLINE Vec load_even_bf16(const std::byte* line) {
  return make_vec([&](int i) { return from_bf16(element<uint16_t>(line, 2 * i)); });
}

}  // namespace
}  // namespace seedspec

#include "../kernels/table.h"

const seedspec::Kernels seedspec::kGenericKernels = kernel_table("generic");
