// RMSNorm over rows: out = x / sqrt(mean(x²) + eps) · scale · f(gate) + bias.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

struct NormRows {
  int64_t rows, width;
  float eps;
  bool zero_centered;  // the scale is 1 + weight
  bool sigmoid_gate;   // f is sigmoid, not SiLU
  Matrix x;
  Matrix weight, gate;  // may be absent
  // Only in the forward pass:
  bool subtracts_mean = false;  // from x, first, which makes it LayerNorm
  Matrix bias = {};
};

struct NormGradients {
  Matrix out;      // given
  Matrix x, gate;  // written
  float* weight;   // written: the sum over these rows, `width` rounded up to kLineFloats
};

CPUOPS_SHARED int64_t norm_scratch_floats(int64_t width) {
  return 5 * round_up(width, kLineFloats);
}

// Rough nanoseconds for a row of the forward pass.
CPUOPS_SHARED double norm_row_time(const NormRows& rows) {
  return 30 + rows.width * (rows.gate.data ? 0.7 : 0.3);
}

struct NormKernels {
  void (*forward)(const NormRows&, Matrix out, float* scratch);
  void (*backward)(const NormRows&, const NormGradients&, float* scratch);
};

}  // namespace cpuops
