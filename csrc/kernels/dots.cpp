#include "kernels/dense.h"
#include "kernels/elements.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A register tile holds its sums, a vector of each row and one of the weights.
constexpr int kWidth = 4, kHeight = (kRegisters - 1) / (kWidth + 1);
constexpr int64_t kMostRows = 24, kOutputs = kLineFloats, kBytesAhead = 1024;

template <int Height, class T>
CPUOPS_INLINE void tile(const float* x, int64_t x_stride, const T* const (&weights)[kWidth],
                        int64_t next_bytes, int64_t inputs, float factor, float* sums) {
  Vec dots[Height][kWidth] = {};
  const auto step = [&](auto read) __attribute__((always_inline)) {
    Vec rows[Height];
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) rows[r] = in_register(read(x + r * x_stride));
    CPUOPS_UNROLL
    for (int n = 0; n < kWidth; ++n) {
      const Vec weight = in_register(read(weights[n]));
      CPUOPS_UNROLL
      for (int r = 0; r < Height; ++r) dots[r][n] = fma(rows[r], weight, dots[r][n]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= inputs; k += kLanes) {
    if (Height == 1) {
      const int64_t beyond =
          (inputs - k) * int64_t(sizeof(T)) <= kBytesAhead ? next_bytes - inputs * sizeof(T) : 0;
      CPUOPS_UNROLL
      for (int n = 0; n < kWidth; ++n) prefetch(weights[n] + k, kBytesAhead + beyond);
    }
    step([&](const auto* row) { return load(row + k); });
  }
  if (k < inputs) step([&](const auto* row) { return gather(row + k, 1, inputs - k); });
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int n = 0; n < kWidth; ++n) sums[r * kOutputs + n] += factor * reduce_add(dots[r][n]);
  }
}

template <int Height, class T>
CPUOPS_INLINE void band(Matrix x, int64_t rows, const T* const (&weights)[kWidth],
                        int64_t next_bytes, int64_t inputs, float factor, float* sums) {
  for (; rows >= Height; rows -= Height, x = x.from(Height), sums += Height * kOutputs)
    tile<Height>(static_cast<const float*>(x.data), x.row_stride, weights, next_bytes, inputs,
                 factor, sums);
  if constexpr (Height > 1)
    band<(Height + 1) / 2>(x, rows, weights, next_bytes, inputs, factor, sums);
}

template <class T>
void multiply_line(const DenseTile& all, int64_t first, int64_t outputs) {
  float sums[kMostRows * kOutputs];
  std::memset(sums, 0, all.rows * kOutputs * sizeof(float));
  if (all.base.data) load_tile(all.base.from(0, first), all.rows, outputs, sums, kOutputs);
  const int64_t next_bytes = kWidth * all.weight.row_stride * sizeof(T);
  for (int64_t n = 0; n < outputs; n += kWidth) {
    const T* weights[kWidth];  // past the last output, that one again
    for (int i = 0; i < kWidth; ++i)
      weights[i] = static_cast<const T*>(all.weight.from(first + lesser(n + i, outputs - 1)).data);
    band<kHeight>(all.x, all.rows, weights, next_bytes, all.inputs, all.factor, sums + n);
  }
  store_tile(sums, kOutputs, all.rows, outputs, all.out.from(0, first));
}

void multiply(const DenseTile& all, float*) {
  with_element(all.weight.dtype, [&]<class T>(T) {
    for (int64_t n = 0; n < all.outputs; n += kOutputs)
      multiply_line<T>(all, n, lesser(kOutputs, all.outputs - n));
  });
}

// Reading the weights takes about as long as eight more rows.
double time(int64_t rows, int64_t outputs) { return (rows + 8) * outputs * kFmaTime / kLanes; }

}  // namespace

extern const DenseKernels dot_kernels = {{kHeight, kMostRows, kOutputs, kOutputs, 0, time},
                                         multiply};

}  // namespace cpuops::CPUOPS_ISA
