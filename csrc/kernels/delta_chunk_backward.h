// The gradients of one chunk of the delta rule. Notation as in delta_chunk.h.
#pragma once

#include "kernels/delta_chunk.h"

namespace cpuops::CPUOPS_ISA {

// For each chunk: `start`, `reverse` for each head at hand, and `reverse_dots`. Once all the heads
// of the group have had their turn, `finish`.
class ChunkBackward {
 public:
  ChunkBackward(const Chunk& chunk, Arena& arena);

  // The gradients of the rows of `ChunkKeys` are added up in `sums`.
  void start(Rows sums, bool from_zero);
  // The chunk must hold the head's relations and residuals, and `state` is the one before it. Both
  // lie in `checkpoint`, which is prefetched. `grad_state` goes from the gradient of the state
  // after the chunk to that of `state`.
  void reverse(const DeltaHead& grads, Rows state, Rows grad_state, Span checkpoint) const;
  void reverse_dots() const;
  void finish(Matrix grad_q, Matrix grad_k) const;

 private:
  void reverse_values(const DeltaHead& grads, Rows grad_state, Span upcoming) const;
  void reverse_products(Rows state, Rows grad_state, Span upcoming) const;
  void reverse_decays_per_head(Matrix grad_g) const;
  void reverse_decays_per_channel(Matrix grad_g) const;

  const Chunk& chunk_;
  const ChunkKeys& keys_;
  const DeltaGroup& group_;

  // Rows are stacked as the readers are: one for each token's key, then one for each query. In
  // `by_token_` and `grad_readers_`, rows for the writers follow from 2·kChunk on.
  const Rows by_token_;      // minus the gradient of v; the gradient of the output; the update
  const Rows by_column_;     // its transpose
  const Rows grad_readers_;  // by_token_·Sᵀ, with the gradient of the next state as the writers' S
  const Rows by_channel_;    // its transpose
  const Rows grad_links_;
  float* const grad_total_decay_;
  const Rows grad_g_;
  const Rows grad_dots_;  // summed over the heads
  Rows grad_keys_ = {};   // likewise
};

}  // namespace cpuops::CPUOPS_ISA
