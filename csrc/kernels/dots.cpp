#include "kernels/dots.h"

#include "kernels/elements.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int kWidth = 4, kHeight = kRegisters / 8;

template <int Height, class T>
CPUOPS_INLINE void tile(const float* x, int64_t x_stride, const T* const (&weights)[kWidth],
                        int64_t next_bytes, int64_t inputs, float* sums) {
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
    CPUOPS_UNROLL
    for (int n = 0; n < kWidth; ++n) {
      if (Height == 1) prefetch(weights[n] + k, next_bytes);
    }
    step([&](const auto* row) { return load(row + k); });
  }
  if (k < inputs) step([&](const auto* row) { return gather(row + k, 1, inputs - k); });
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int n = 0; n < kWidth; ++n) sums[r * kDotOutputs + n] = reduce_add(dots[r][n]);
  }
}

void multiply(Matrix x, int64_t rows, Matrix weight, int64_t outputs, int64_t inputs, float* sums) {
  with_element(weight.dtype, [&]<class T>(T) {
    const int64_t next_bytes = kWidth * weight.row_stride * sizeof(T);
    for (int64_t first = 0; first < outputs; first += kWidth) {
      const T* weights[kWidth];  // past the last output, that one again
      for (int n = 0; n < kWidth; ++n)
        weights[n] = static_cast<const T*>(weight.from(lesser(first + n, outputs - 1)).data);
      for (int64_t r = 0; r < rows;) {
        const float* const row = static_cast<const float*>(x.from(r).data);
        float* const to = sums + r * kDotOutputs + first;
        const bool is_tall = rows - r >= kHeight;
        is_tall ? tile<kHeight>(row, x.row_stride, weights, next_bytes, inputs, to)
                : tile<1>(row, x.row_stride, weights, next_bytes, inputs, to);
        r += is_tall ? kHeight : 1;
      }
    }
  });
}

// Reading the weights takes about as long as eight more rows.
double time(int64_t rows, int64_t inputs) { return (rows + 8) * (inputs * kFmaTime / kLanes + 1); }

}  // namespace

extern const DotKernels dot_kernels = {time, multiply};

}  // namespace cpuops::CPUOPS_ISA
