// A dense layer's product as dot products, for matrices too small or rows too few to repay packing
// a panel. A result's bits do not depend on the rows or outputs beside it.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

constexpr int64_t kDotOutputs = kLineFloats;

struct DotKernels {
  double (*time)(int64_t rows, int64_t inputs);  // rough nanoseconds for an output
  // sums[rows, kDotOutputs] = x[rows, inputs]·weight[outputs, inputs]ᵀ, for up to kDotOutputs.
  // `x` is float32, and both have a column stride of 1.
  void (*multiply)(Matrix x, int64_t rows, Matrix weight, int64_t outputs, int64_t inputs,
                   float* sums);
};

}  // namespace cpuops
