#pragma once

#include "isa/isa.h"

namespace cpuops {

// The kernels in use: those that CPUOPS_ISA names, or else the fastest that this CPU can run.
const Isa& active_isa();

}  // namespace cpuops
