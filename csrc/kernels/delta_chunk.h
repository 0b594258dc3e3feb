// The delta rule over a chunk of tokens, as matrix products. Shared by forward and backward.
//
// Write R(t,s) for the product of the decays of tokens s+1..t, and S for the state before the
// chunk.
//   u_t   = beta_t·(v_t − Sᵀ(R(t,-1)·k_t) − Σ_{s<t} (k_t·R(t,s)·k_s) u_s)
//   out_t = Sᵀ(R(t,-1)·q_t) + Σ_{s≤t} (q_t·R(t,s)·k_s) u_s
//   S'    = R(last,-1)·S + Σ_s (R(last,s)·k_s) u_sᵀ
//
// Note [Decays are only multiplied]
// R is built by multiplying, never by dividing or by subtracting running sums of g. That keeps it
// exact when a decay is zero, and accurate when g is huge.
#pragma once

#include "kernels/delta_rule.h"
#include "kernels/matmul.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {

constexpr int64_t kChunk = 16;
constexpr float kNormEpsilon = 1e-6f;

// The extra line keeps a column of rows from landing in a few cache sets.
CPUOPS_INLINE Rows take_rows(Arena& arena, int64_t rows, int64_t columns) {
  const int64_t stride = round_up(columns, 2 * kLineFloats) + kLineFloats;
  return {arena.take(rows * stride), stride};
}

CPUOPS_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum = {};
  for (int64_t i = 0; i < count; i += kLanes) sum = fma(load(a + i), load(b + i), sum);
  return reduce_add(sum);
}

CPUOPS_INLINE float inverse_norm(const float* x, int64_t count) {
  return 1 / __builtin_sqrtf(dot(x, x, count) + kNormEpsilon);
}

// A head's rows lie pages apart, where the hardware's prefetcher does not follow.
CPUOPS_INLINE void prefetch_row(Matrix matrix, int64_t row, int64_t columns) {
  if (matrix.column_stride != 1) return;
  const void* const start = matrix.from(row).data;
  for (int64_t byte = 0; byte < columns * size_of(matrix.dtype); byte += 64) prefetch(start, byte);
}

struct Chunk {
  Chunk(const DeltaHead& head, Arena& arena);

  // Reads up to kChunk tokens from `first` on, all but their values.
  void read(int64_t first, int64_t count);
  void read_values(int64_t first) const;
  // Fills in all that does not depend on the state. Meanwhile it prefetches the chunk that starts
  // at token `upcoming`, if there is one.
  void relate(int64_t upcoming);
  // Computes `update`, and `output` if asked, from the state before the chunk.
  void solve(Rows state, bool with_output);
  void advance(Rows state, Rows next) const;

  CPUOPS_INLINE_MEMBER Vec decay_at(int64_t token, int64_t channel) const {
    return head.per_channel ? load(decay[token] + channel) : splat(decay.data[token]);
  }

  const DeltaHead& head;
  const int64_t key_floats, value_floats;  // the sizes in whole vectors
  int64_t tokens;

  Rows q, k;   // normalized, and q scaled
  Rows decay;  // exp(g): a row for each token if per channel, else one row
  float* beta;
  Rows residual;       // v; a `solve` without output leaves u/beta here
  Rows readers;        // R(t,-1)·k_t for each token, then R(t,-1)·q_t
  Rows writers;        // R(last,s)·k_s
  float* total_decay;  // R(last,-1)
  Rows key_links;      // [t][s] = k_t·R(t,s)·k_s for s < t
  Rows query_links;    // [t][s] = q_t·R(t,s)·k_s for s ≤ t
  Rows recalled;       // readers·S
  Rows update, output;
};

void load_state(const DeltaHead& head, Matrix from, Rows state);

}  // namespace cpuops::CPUOPS_ISA
