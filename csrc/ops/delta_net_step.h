// The checks of a delta net, for the op and for programs.
#pragma once

#include "ops/checks.h"
#include "plans/delta_net.h"

namespace cpuops {

// For a state of [HV, K, V]. It points into the tensors.
DeltaNet checked_delta_net(at::IntArrayRef state_shape, const Tensor& conv_weight,
                           const Tensor& A_log, const Tensor& dt_bias, const Tensor& norm_weight,
                           double eps);

void check_delta_states(const DeltaNet& net, int64_t batch, const Tensor& conv_state,
                        const Tensor& state);

}  // namespace cpuops
