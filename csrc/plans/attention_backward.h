// The gradients of attention, from its inputs alone.
#pragma once

#include "plans/attention.h"

namespace cpuops {

// Each has the axes of its tensor in `Attention`.
struct AttentionGradients {
  Strided out;  // given; the others are written, the gate's only if there is one
  Strided q, keys, values, gate;
};

// The call has no window, softcap or sinks. Each key head of each row is one thread's.
void attend_backward(const Isa& isa, const Attention& call, const AttentionGradients& grads);

}  // namespace cpuops
