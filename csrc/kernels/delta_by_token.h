// A chunk of the delta rule as it is defined, a token at a time. Notation as in delta_chunk.h.
//
// Note [A reset forgets anything]
// The chunk's products meet the state before its decay, so one near 1e38 overflows them, and a
// decay of zero times that is NaN. Here the decay comes first, and one of zero drops even a NaN.
// This is several times slower, so it only mends what the products have spoiled.
#pragma once

#include "kernels/delta_chunk.h"

namespace cpuops::CPUOPS_ISA {

// For each column, zero if its `count` rows are finite, and otherwise NaN.
CPUOPS_INLINE Vec faults_of(Rows rows, int64_t count, int64_t column) {
  Vec faults = {};
  for (int64_t r = 0; r < count; ++r) faults += load(rows[r] + column) * 0;
  return faults;
}

CPUOPS_INLINE bool is_finite(Rows rows, int64_t count, int64_t floats) {
  Vec faults = {};
  for (int64_t c = 0; c < floats; c += kLanes) faults += faults_of(rows, count, c);
  return reduce_add(faults) == 0;
}

class ByToken {
 public:
  ByToken(const Chunk& chunk, Arena& arena);

  // Follows `Chunk::solve` in place of `Chunk::advance`; `next` may be absent. Only what is not
  // finite gets other bits, so they still do not depend on how the columns are split.
  void mend(const DeltaHead& head, Rows state, Rows next, bool with_output) const;

  // As `ChunkBackward::reverse`. The gradients of the rows of `ChunkKeys` are added to `sums`.
  void reverse(const DeltaHead& head, const DeltaHead& grads, Rows state, Rows grad_state,
               Rows sums) const;

 private:
  void start(Rows state) const;
  void decay(int64_t t, Rows state) const;
  void find_update(const DeltaHead& head, int64_t t) const;
  void read(const float* by, Rows state, float* to) const;
  void write(const float* by, const float* row, Rows state) const;

  const Chunk& chunk_;
  const ChunkKeys& keys_;
  const DeltaGroup& group_;
  const Rows state_;
  float *const residual_, *const update_, *const output_, *const grad_v_, *const grad_g_;
};

}  // namespace cpuops::CPUOPS_ISA
