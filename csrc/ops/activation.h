// The activations' options, for the ops that fuse them.
#pragma once

#include "kernels/activation.h"
#include "ops/checks.h"

namespace cpuops {

Activation fused_activation(std::string_view name, double beta, std::optional<double> linear_beta);

}  // namespace cpuops
