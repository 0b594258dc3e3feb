// The gated delta rule for the heads of one sequence that share q and k. Per head and token:
//   S ← diag(exp(g))·S;  u ← beta·(v − Sᵀk);  S ← S + k·uᵀ;  out ← scale·Sᵀq
#pragma once

#include "kernels/matmul.h"

namespace cpuops {

// Value columns are independent, so a "head" may also be a range of a real head's columns.
struct DeltaHead {
  Matrix v, out;  // [tokens, value_size]
  Matrix g;       // [tokens, 1], or [tokens, key_size] if per channel
  Matrix beta;    // [tokens, 1]
  // [key_size, value_size] float32. They may be absent, which means zero, or be the same memory.
  Matrix initial_state, final_state;
};

// Heads that take turns on a chunk share the work on q and k, but each needs its states at hand.
constexpr int64_t kMostHeadsTogether = 4;

struct DeltaGroup {
  int64_t tokens, key_size, value_size;
  float scale;
  bool normalize;    // L2-normalize q and k
  bool per_channel;  // each key channel has its own decay
  Matrix q, k;       // [tokens, key_size]
  const DeltaHead* heads;
  int64_t head_count;
  const RoundedProduct* rounded;  // if not null, for the forward pass's products with the state
};

// Each tensor's gradient, in its place. A head's `out` and `final_state` are read, the rest
// written.
struct DeltaGradients {
  Matrix q, k;
  const DeltaHead* heads;
};

struct DeltaRuleKernels {
  double (*head_time)(int64_t key_size, int64_t value_size, double tokens);  // rough nanoseconds
  int64_t (*scratch_floats)(const DeltaGroup&);
  void (*forward)(const DeltaGroup&, float* scratch);
};

struct DeltaRuleBackwardKernels {
  int64_t (*scratch_floats)(const DeltaGroup&);
  // The group's own `out` and `final_state` are not used.
  void (*backward)(const DeltaGroup&, const DeltaGradients&, float* scratch);
};

}  // namespace cpuops
