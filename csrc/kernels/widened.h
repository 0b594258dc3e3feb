// A linear layer's product on float arithmetic, whatever the dtypes and strides of its operands.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// out[rows, outputs] = x[rows, inputs]·weight[outputs, inputs]ᵀ + bias, which may be absent.
struct WidenedTile {
  int64_t rows, outputs, inputs;
  Matrix x, weight, bias, out;
};

struct WidenedKernels {
  Tiles tiles;
  void (*multiply)(const WidenedTile&, float* scratch);
};

}  // namespace cpuops
