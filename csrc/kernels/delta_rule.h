// The gated delta rule for one head of one sequence. Per token:
//   S ← diag(exp(g))·S;  u ← beta·(v − Sᵀk);  S ← S + k·uᵀ;  out ← scale·Sᵀq
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// Value columns are independent, so a "head" may also be a range of a real head's columns.
struct DeltaHead {
  int64_t tokens, key_size, value_size;
  float scale;
  bool normalize;        // L2-normalize q and k
  bool per_channel;      // g has key_size columns, not one
  Matrix q, k;           // [tokens, key_size]
  Matrix v;              // [tokens, value_size]
  Matrix g, beta;        // [tokens, 1]
  Matrix initial_state;  // [key_size, value_size] float32; absent means zero
};

struct DeltaGradients {
  Matrix out, final_state;           // given; an absent final_state is zero
  Matrix v, g, beta, initial_state;  // written; initial_state may be absent
  // Added to, since value heads share them: the gradients of the normalized and scaled q and k,
  // as [tokens, key_size rounded up to kLineFloats].
  float* prepared_q;
  float* prepared_k;
};

struct DeltaRuleKernels {
  int64_t (*scratch_floats)(const DeltaHead&);
  // `final_state` may be absent, or the same memory as the initial state.
  void (*forward)(const DeltaHead&, Matrix out, Matrix final_state, float* scratch);
};

struct DeltaRuleBackwardKernels {
  int64_t (*scratch_floats)(const DeltaHead&);
  void (*backward)(const DeltaHead&, const DeltaGradients&, float* scratch);
  // Takes the sums in prepared_q and prepared_k back through the scale and the L2 norm.
  void (*finish_keys)(const DeltaHead&, const DeltaGradients&, Matrix grad_q, Matrix grad_k,
                      float* scratch);
};

}  // namespace cpuops
