// Whether two strided tensors share a byte.
#pragma once

#include "ops/checks.h"

namespace cpuops {

// Exact for slices of one pool, however they interleave. For a layout too tangled to decide at
// once, it says that they may.
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace cpuops
