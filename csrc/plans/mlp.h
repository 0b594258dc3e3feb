// down(activation(gate(x), up(x))) in two parallel regions. The hidden values stay in float32 until
// they are quantized for the down projection.
#pragma once

#include "plans/layer.h"

namespace cpuops::linear {

// A bias's gradient is absent where the bias is.
struct MlpGradients {
  Matrix x, gate_bias, up_bias, down_bias;
};

struct Mlp {
  const Isa& isa;
  Layer gate, up, down;
  Activation activation;
  Precision precision;
  Rotation rotation, down_rotation;

  void forward(Matrix x, int64_t rows, Matrix out) const;
  // Gate and up are recomputed a slab at a time, so nothing but `x` is kept from the forward pass.
  void backward(Matrix x, int64_t rows, Matrix grad_out, const MlpGradients& to) const;
};

}  // namespace cpuops::linear
