// The activations' options, for the ops that fuse them.
#pragma once

#include "kernels/activation.h"
#include "ops/checks.h"

namespace cpuops {

Activation fused_activation(std::string_view name, double beta, std::optional<double> linear_beta);

// `silu` with the experts' options of these names. It stays as it is under their defaults.
Activation with_clamps(const Activation& silu, double alpha, std::optional<double> gate_limit,
                       std::optional<double> up_limit, double up_offset);

}  // namespace cpuops
