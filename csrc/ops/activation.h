// The activations' options, and their work on rows, for the ops that fuse them.
#pragma once

#include "kernels/activation.h"
#include "ops/checks.h"

namespace cpuops {

Activation situ_activation(double beta, std::optional<double> linear_beta);

// Each matrix has a column stride of 1, and all have one dtype. `up` and `grad_up` may be absent.
void activation_backward(const Activation& activation, int64_t rows, int64_t columns, Matrix gate,
                         Matrix up, Matrix grad_out, Matrix grad_gate, Matrix grad_up);

}  // namespace cpuops
