// A gated MLP on any number of rows, forward and backward.
#pragma once

#include "plans/gated.h"

namespace cpuops::linear {

// A bias's gradient is absent where the bias is.
struct MlpGradients {
  Matrix x, gate_bias, up_bias, down_bias;
};

struct Mlp : GatedLayers {
  const Isa& isa;
  Activation activation;
  Precision precision;
  Rotation rotation, down_rotation;

  void forward(Matrix x, int64_t rows, Matrix out) const;
  // Gate and up are recomputed a slab at a time, so nothing but `x` is kept from the forward pass.
  void backward(Matrix x, int64_t rows, Matrix grad_out, const MlpGradients& to) const;
};

}  // namespace cpuops::linear
