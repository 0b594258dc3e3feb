// The activations' options, for the ops that fuse them.
#pragma once

#include "kernels/activation.h"
#include "ops/checks.h"

namespace cpuops {

Activation situ_activation(double beta, std::optional<double> linear_beta);

}  // namespace cpuops
