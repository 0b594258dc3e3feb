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
// exact when a decay is zero, and accurate when g is huge. Zero times an overflow is another
// matter: see Note [A reset forgets anything].
#pragma once

#include "kernels/delta_rule.h"
#include "kernels/elements.h"
#include "kernels/matmul.h"

namespace cpuops::CPUOPS_ISA {

constexpr int64_t kChunk = 16;

// The extra line keeps a column of rows from landing in a few cache sets.
CPUOPS_INLINE Rows take_rows(Arena& arena, int64_t rows, int64_t columns) {
  const int64_t stride = round_up(columns, 2 * kLineFloats) + kLineFloats;
  return {arena.take(rows * stride), stride};
}

CPUOPS_INLINE Rows take_square(Arena& arena) { return {arena.take(kChunk * kChunk), kChunk}; }

CPUOPS_INLINE void scale_row(float* to, const float* from, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i) * factor);
}

CPUOPS_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum = {};
  for (int64_t i = 0; i < count; i += kLanes) sum = fma(load(a + i), load(b + i), sum);
  return reduce_add(sum);
}

// Two tensors' parts of the chunk, about to be read or written. A head's rows lie pages apart,
// where the hardware's prefetcher does not follow, so a loop over the tokens fetches them as it
// goes.
struct RowFetch {
  Matrix tensors[2];
  int64_t columns;

  CPUOPS_INLINE_MEMBER void fetch(int64_t token) const {
    for (const Matrix& tensor : tensors) prefetch_row(tensor, token, columns);
  }
};

// What all the heads of a group share of a chunk.
struct ChunkKeys {
  ChunkKeys(const DeltaGroup& group, Arena& arena);

  // Reads up to kChunk tokens from `first` on.
  void read(int64_t first, bool with_queries = true);

  const DeltaGroup& group;
  const int64_t floats;  // key_size in whole vectors
  int64_t first = 0, tokens = 0;
  bool has_queries = false;

  Rows k, q;             // normalized, and q scaled; its rows follow straight after those of k
  float* inverse_norms;  // of those rows
  Rows key_dots;         // [t][s] = k_t·k_s for s < t, unless decays are per channel
  Rows query_dots;       // [t][s] = q_t·k_s for s ≤ t, likewise
};

// One head's part of the chunk that `keys` holds.
struct Chunk {
  Chunk(const ChunkKeys& keys, Arena& arena);

  // Reads the gates, and fills in all that depends on neither the values nor the state.
  void relate(const DeltaHead& head, const RowFetch& values);
  void read_values(const DeltaHead& head) const;
  // Computes `update`, and `output` if asked, from the state before the chunk.
  void solve(Rows state, bool with_output, Span upcoming = {});
  void advance(Rows state, Rows next) const;

  const ChunkKeys& keys;
  const DeltaGroup& group;
  const int64_t value_floats;  // value_size in whole vectors

  Rows decay;  // exp(g): a row for each token if per channel, else one row
  float* beta;
  Rows ratios;    // [t][s] = R(t,s) for s ≤ t, unless decays are per channel
  Rows residual;  // v; a `solve` without output leaves u/beta here
  // A row of `readers` times its token's factor is R(t,-1)·k_t, and further on R(t,-1)·q_t. One of
  // `writers` gives R(last,s)·k_s. Decays per channel are in the rows. One for the head is in the
  // factors, and the rows are then those of `keys`.
  Rows readers, writers;
  float *read_factors, *write_factors;
  float* total_decay;  // R(last,-1)
  Rows key_links;      // [t][s] = k_t·R(t,s)·k_s for s < t
  Rows query_links;    // [t][s] = q_t·R(t,s)·k_s for s ≤ t
  Rows recalled;       // readers·S
  Rows update, output;
  Rows written;  // the update times the write factors
  float* rounding_scratch;
};

// An absent matrix is read as zero, and is not written.
void load_state(const DeltaGroup& group, Matrix from, Rows state);
void store_state(const DeltaGroup& group, Rows state, Matrix to);

}  // namespace cpuops::CPUOPS_ISA
