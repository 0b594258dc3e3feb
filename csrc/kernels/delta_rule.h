// The gated delta rule for the heads of one sequence that share q and k. Per head and token:
//   S ← diag(exp(g))·S;  u ← beta·(v − Sᵀk);  S ← S + k·uᵀ;  out ← scale·Sᵀq
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// Value columns are independent, so a "head" may also be a range of a real head's columns.
struct DeltaHead {
  Matrix v, out;   // [tokens, value_size]
  Matrix g, beta;  // [tokens, 1]
  // [key_size, value_size] float32. They may be absent, which means zero, or be the same memory.
  Matrix initial_state, final_state;
};

struct DeltaGroup {
  int64_t tokens, key_size, value_size;
  float scale;
  bool normalize;    // L2-normalize q and k
  bool per_channel;  // g has key_size columns, not one
  Matrix q, k;       // [tokens, key_size]
  const DeltaHead* heads;
  int64_t head_count;
};

// Those of `out` and `final_state` are given, and the others are written.
struct DeltaGradients {
  Matrix q, k;
  const DeltaHead* heads;
};

struct DeltaRuleKernels {
  int64_t (*scratch_floats)(const DeltaGroup&);
  void (*forward)(const DeltaGroup&, float* scratch);
};

struct DeltaRuleBackwardKernels {
  int64_t (*scratch_floats)(const DeltaGroup&);
  // The group's own `out` and `final_state` are not used.
  void (*backward)(const DeltaGroup&, const DeltaGradients&, float* scratch);
};

}  // namespace cpuops
