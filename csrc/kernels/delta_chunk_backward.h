// The gradients of one chunk of the delta rule. Notation as in delta_chunk.h.
#pragma once

#include "kernels/delta_chunk.h"

namespace cpuops::CPUOPS_ISA {

// For each chunk: `start`, then `reverse` for each head, then `finish`.
class ChunkBackward {
 public:
  ChunkBackward(const Chunk& chunk, Arena& arena);

  void start() const;
  // The chunk must hold the head's relations and residuals, and `state` is the one before it.
  // `grad_state` goes from the gradient of the state after the chunk to that of `state`. `cold` is
  // the memory of the residuals and the state, to prefetch.
  void reverse(const DeltaHead& grads, Rows state, Rows grad_state, Span cold) const;
  void finish(Matrix grad_q, Matrix grad_k) const;

 private:
  void reverse_values(const DeltaHead& grads, Rows grad_state, Span upcoming) const;
  void reverse_products(Rows state, Rows grad_state, Span upcoming) const;
  void reverse_decays_per_head(Matrix grad_g) const;
  void reverse_decays_per_channel(Matrix grad_g) const;

  const Chunk& chunk_;
  const ChunkKeys& keys_;
  const DeltaGroup& group_;

  // Rows are stacked as the readers are: a row for each token's key, then one for each query. The
  // first four matrices have a third part from row 2·kChunk on, which belongs to the writers.
  const Rows by_token_;      // minus the gradient of v; that of the output; the update
  const Rows by_column_;     // its transpose
  const Rows grad_readers_;  // and of the writers
  const Rows by_channel_;    // its transpose
  const Rows grad_links_;
  float* const grad_total_decay_;
  const Rows grad_g_;
  const Rows grad_keys_, grad_dots_;  // sums over the heads
};

}  // namespace cpuops::CPUOPS_ISA
