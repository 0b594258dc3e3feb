// The kernel tables of each instruction set, and which of them this CPU can run.
#pragma once

#include <span>

#include "kernels/activation.h"
#include "kernels/conv.h"
#include "kernels/delta_rule.h"
#include "kernels/norm.h"
#include "kernels/pq2.h"
#include "kernels/tile.h"

namespace cpuops {

struct Isa {
  const char* name;
  bool (*supported)();
  const TileKernels& tile;
  const ActivationKernels& activation;
  const DeltaRuleKernels& delta_rule;
  const DeltaRuleBackwardKernels& delta_rule_backward;
  const ConvKernels& conv;
  const NormKernels& norm;
  const pq2::FloatKernels& pq2_float;
  const pq2::Int8Kernels& pq2_int8;
  const pq2::LookupKernels* pq2_lookup = nullptr;  // only where there is no byte dot product
};

// All that were built, fastest first. Entries may share a name; the first supported one counts.
std::span<const Isa> built_isas();

}  // namespace cpuops
