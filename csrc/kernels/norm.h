// RMSNorm and LayerNorm over rows. With z = x + residual, less its mean if `subtracts_mean`:
// out = (z / sqrt(mean(z²) + eps) · weight · f(gate) + bias) · (1 + scale) + shift.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

struct NormRows {
  int64_t rows, width;
  float eps;
  bool zero_centered;  // the weight counts as 1 + weight
  bool sigmoid_gate;   // f is sigmoid, not SiLU
  Matrix x;            // every other matrix may be absent
  Matrix weight, gate;
  bool subtracts_mean = false;
  Matrix bias = {}, residual = {};
  Matrix scale = {}, shift = {};  // a row stride of 0 gives all the rows the same one
};

struct NormGradients {
  Matrix out;  // given; the others are written, each where its input is present
  Matrix x, gate;
  // Each row's is added to these, of `width` rounded up to kLineFloats. `weight` is never null.
  float *weight, *bias = nullptr;
  Matrix residual = {}, scale = {};  // each row's own
};

CPUOPS_SHARED int64_t norm_scratch_floats(int64_t width) {
  return 8 * round_up(width, kLineFloats);
}

// Rough nanoseconds for a row of the forward pass.
CPUOPS_SHARED double norm_row_time(const NormRows& rows) {
  return 30 + rows.width * (rows.gate.data ? 0.7 : 0.3);
}

struct NormKernels {
  // `out` may be one of the inputs.
  void (*forward)(const NormRows&, Matrix out, float* scratch);
  void (*backward)(const NormRows&, const NormGradients&, float* scratch);
};

}  // namespace cpuops
