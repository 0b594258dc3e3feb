// Elementwise activations: out = f(gate) · g(up), over runs of adjacent elements.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

enum class ActivationKind : int {
  kSilu,
  kSitu,
  kGelu,
  kGeluTanh,
  kGeluQuick,
  kRelu,
  kRelu2,
  kSigmoid,
  kTanh,
  kClampedSilu,
};

// g·sigmoid(alpha·g)·(u + up_offset), where g = min(gate, gate_limit) and u is `up` within
// ±up_limit. A limit may be infinite.
struct Clamps {
  float alpha, gate_limit, up_limit, up_offset;
};

struct Activation {
  ActivationKind kind;
  float gate_cap;      // beta, of SiTU and of tanh
  float up_cap;        // SiTU's linear_beta, or 0 for none
  Clamps clamps = {};  // of kClampedSilu
};

// `up` and `grad_up` are null for an activation that gates nothing.
// A result may be the very same memory as an input.
struct ActivationKernels {
  double (*element_time)(const Activation&);  // rough nanoseconds, in the forward pass
  void (*forward)(const Activation&, DType, int64_t count, const void* gate, const void* up,
                  void* out);
  void (*backward)(const Activation&, DType, int64_t count, const void* gate, const void* up,
                   const void* grad_out, void* grad_gate, void* grad_up);
};

}  // namespace cpuops
