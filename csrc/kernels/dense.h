// A dense layer's product on float arithmetic. In both of its kernels, a result's bits depend on
// neither the rows nor the outputs beside it.
//
// `widened` takes any dtypes and strides, and first copies the weights into panels. `dots` reads
// them where they lie, which suits a few long rows. Its `x` is float32, and both `x` and `weight`
// have a column stride of 1.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// out[rows, outputs] = base[rows, outputs] + factor·x[rows, inputs]·weight[outputs, inputs]ᵀ.
// `base` may be absent, or `out` itself, or a bias with a row stride of 0.
struct DenseTile {
  int64_t rows, outputs, inputs;
  Matrix x, weight, base, out;
  float factor = 1;
};

struct DenseKernels {
  Tiles tiles;
  void (*multiply)(const DenseTile&, float* scratch);
};

}  // namespace cpuops
