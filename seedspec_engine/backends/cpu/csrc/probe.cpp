#include "probe.h"

#include <cstring>
#include <random>
#include <vector>

#include "exact_math.h"
#include "float_mode.h"

namespace seedspec {
namespace {

// Runs one path on a fixed stream of inputs, and collects all that it writes.
class Probe {
 public:
  explicit Probe(const Kernels& path) : path_(path) {}

  std::vector<float> run() {
    for (DType type : {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kInt8,
                       DType::kPlainBFloat16}) {
      for (int rows = 1; rows <= 15; ++rows) multiply(type, rows, kGroup + 37, 1.0f);
      multiply(type, 16, kBlockDepth + 37, 1.0f);
      multiply(type, 3, kGroup + 37, 0x1p-124f);  // denormal operands, products and sums
    }
    for (DType type : {DType::kBFloat16, DType::kFloat32}) {
      for (int queries = 1; queries <= kMaxQueries; ++queries) attend(type, queries);
    }
    rowwise();
    return results_;
  }

 private:
  std::vector<float> floats(size_t n, float scale) {
    std::vector<float> values(n);
    for (float& x : values) x = static_cast<int32_t>(random_()) * 0x1p-31f * scale;
    return values;
  }

  std::vector<std::byte> elements(DType type, size_t bytes) {
    std::vector<std::byte> out(bytes);
    const std::vector<float> values = floats(bytes / element_bytes(type), 1.0f);
    for (size_t i = 0; i < values.size(); ++i) {
      // Clearing the exponent's top bit leaves a finite fp16, or bf16.
      const uint16_t half = type == DType::kBFloat16 ? to_bf16(values[i]) : random_() & 0xBFFF;
      const void* value = type == DType::kFloat32 ? static_cast<const void*>(&values[i]) : &half;
      std::memcpy(&out[i * element_bytes(type)], value, element_bytes(type));
    }
    return out;
  }

  // Room for `n` more results, valid until the next call.
  float* output(size_t n) {
    results_.resize(results_.size() + n);
    return &results_[results_.size() - n];
  }

  void multiply(DType type, int rows, int depth, float scale) {
    constexpr int kPanels = 5;
    const size_t stride = operand_size(depth);
    // Any bytes will do as integers, and these also make finite scales.
    const DType filling = type == DType::kInt8 ? DType::kBFloat16 : type;
    const std::vector<std::byte> panels = elements(filling, kPanels * panel_bytes(type, depth));
    std::vector<float> x(rows * stride);
    for (int r = 0; r < rows; ++r) {
      path_.to_operand(type, floats(depth, scale).data(), depth, &x[r * stride]);
    }
    path_.multiply({type, x.data(), stride, rows, depth, panels.data(), kPanels,
                    output(rows * kPanels * kLanes), kPanels * kLanes});
  }

  void attend(DType type, int num_queries) {
    constexpr int kHeadDim = 72, kShortest = 62;
    constexpr int32_t kTable[] = {3, 0, 4, 1, 2};
    const size_t page_bytes = kv_block_bytes(type, kHeadDim);
    const std::vector<std::byte> pool = elements(type, std::size(kTable) * page_bytes);
    const std::vector<float> queries = floats(num_queries * kHeadDim, 4.0f);
    std::vector<float> scratch(attention_scratch_size(kHeadDim, kShortest + num_queries));
    float* out = output(num_queries * kHeadDim);
    std::memcpy(out, queries.data(), queries.size() * sizeof(float));
    Attention job{type, kHeadDim, 0.2f, pool.data(), page_bytes, kTable, 1, num_queries,
                  {}, {}, {}, {}, scratch.data()};
    for (int q = 0; q < num_queries; ++q) {
      job.queries[q] = out + q * kHeadDim;
      job.starts[q] = num_queries % 2 ? 0 : 13 + q;
      job.lengths[q] = kShortest + q;
      job.sinks[q] = q % 2 ? 3.0f : -kInfinity;
    }
    path_.attend(job);
  }

  void rowwise() {
    constexpr int kSize = 101;
    const std::vector<float> x = floats(2 * kSize, 60.0f), weight = floats(kSize, 1.0f);
    for (bool center : {false, true}) {
      path_.normalize(x.data(), kSize, center, 1e-5f, weight.data(), center ? &x[kSize] : nullptr,
                      output(kSize));
    }
    for (Nonlinearity function : {Nonlinearity::kSilu, Nonlinearity::kGelu, Nonlinearity::kGeluTanh,
                                  Nonlinearity::kClampedSwiglu}) {
      for (bool gated : {false, true}) {
        path_.activate({function, gated, 1.702f, 7.0f}, x.data(), kSize, output(kSize));
      }
    }
    const float peak = path_.peak(x.data(), kSize);
    const double sum = path_.exp_sum(x.data(), kSize, peak, 0.9f, output(kSize));
    std::memcpy(output(2), &sum, sizeof sum);
  }

  const Kernels& path_;
  std::mt19937 random_;
  std::vector<float> results_;
};

}  // namespace

bool matches_generic(const Kernels& path) {
  const FloatMode mode;
  const std::vector<float> expected = Probe(kGenericKernels).run(), actual = Probe(path).run();
  return std::memcmp(expected.data(), actual.data(), expected.size() * sizeof(float)) == 0;
}

}  // namespace seedspec
