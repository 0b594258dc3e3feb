// Elementwise activations: out = f(gate) · g(up), over runs of adjacent elements.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

enum class ActivationKind : int { kSilu, kSitu, kGelu, kGeluTanh, kGeluQuick };

struct Activation {
  ActivationKind kind;
  float gate_cap;  // SiTU's beta
  float up_cap;    // SiTU's linear_beta, or 0 for none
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
