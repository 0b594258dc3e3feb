// Gradients of the delta rule, a chunk at a time from the last.
//
// States are recomputed from two levels of checkpoints: one for each segment of the sequence, and
// one for each chunk of the segment at hand.
#include "kernels/delta_chunk_backward.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kSegmentChunks = 32;
constexpr int64_t kSegment = kSegmentChunks * kChunk;

class Backward {
 public:
  Backward(const DeltaGroup& group, Arena& arena)
      : group_(group),
        keys_(group, arena),
        chunk_(keys_, arena),
        gradients_(chunk_, arena),
        segments_(ceil_div(group.tokens, kSegment)),
        chunks_(lesser(kSegmentChunks, ceil_div(group.tokens, kChunk))),
        segment_states_(take_states(arena, segments_)),
        chunk_states_(take_states(arena, chunks_)),
        grad_states_(take_states(arena, 1)),
        residuals_(take_rows(arena, chunks_ * group.head_count * kChunk, group.value_size)) {}

  void run(const DeltaGradients& grads) {
    for (int64_t j = 0; j < group_.head_count; ++j) {
      load_state(group_, grads.heads[j].final_state, state_of(grad_states_, j));
      if (segments_ > 0)
        load_state(group_, group_.heads[j].initial_state, state_of(segment_states_, j));
    }
    for (int64_t s = 0; s + 1 < segments_; ++s) {
      const Rows start = states_at(segment_states_, s), end = states_at(segment_states_, s + 1);
      for (int64_t c = 0; c < kSegmentChunks; ++c)
        replay(s * kSegment + c * kChunk, c ? end : start, end, 0);
    }
    for (int64_t s = segments_ - 1; s >= 0; --s) reverse_segment(grads, s);
    for (int64_t j = 0; j < group_.head_count; ++j)
      store_state(group_, state_of(grad_states_, j), grads.heads[j].initial_state);
  }

 private:
  // A checkpoint is a state for each head.
  Rows take_states(Arena& arena, int64_t checkpoints) const {
    return take_rows(arena, checkpoints * group_.head_count * group_.key_size, group_.value_size);
  }
  Rows state_of(Rows states, int64_t j) const { return states.from(j * group_.key_size); }
  Rows states_at(Rows states, int64_t checkpoint) const {
    return state_of(states, checkpoint * group_.head_count);
  }

  Rows residuals_at(int64_t c, int64_t j) const {
    return residuals_.from((c * group_.head_count + j) * kChunk);
  }

  // Runs the chunk at `first` forward, and keeps its residuals as those of chunk `c`.
  void replay(int64_t first, Rows before, Rows after, int64_t c) {
    keys_.read(first, first + kChunk, /*with_queries=*/false);
    for (int64_t j = 0; j < group_.head_count; ++j) {
      const DeltaHead& head = group_.heads[j];
      chunk_.residual = residuals_at(c, j);
      chunk_.relate(head, {{head.v, {}}, group_.value_size, first + kChunk, group_.tokens});
      chunk_.read_values(head);
      chunk_.solve(state_of(before, j), /*with_output=*/false);
      if (after.data) chunk_.advance(state_of(before, j), state_of(after, j));
    }
  }

  void reverse(const DeltaGradients& grads, int64_t first, Rows before, int64_t c) {
    keys_.read(first, first - kChunk);
    gradients_.start();
    for (int64_t j = 0; j < group_.head_count; ++j) {
      const DeltaHead& to = grads.heads[j];
      chunk_.residual = residuals_at(c, j);
      chunk_.relate(group_.heads[j],
                    {{to.out, to.v}, group_.value_size, first - kChunk, group_.tokens});
      gradients_.reverse(to, state_of(before, j), state_of(grad_states_, j));
    }
    gradients_.finish(grads.q, grads.k);
  }

  void reverse_segment(const DeltaGradients& grads, int64_t segment) {
    const int64_t first = segment * kSegment;
    const int64_t chunks = ceil_div(lesser(kSegment, group_.tokens - first), kChunk);
    const auto before = [&](int64_t c) {
      return c ? states_at(chunk_states_, c - 1) : states_at(segment_states_, segment);
    };
    for (int64_t c = 0; c < chunks; ++c)
      replay(first + c * kChunk, before(c), c + 1 < chunks ? before(c + 1) : Rows{}, c);
    for (int64_t c = chunks - 1; c >= 0; --c) reverse(grads, first + c * kChunk, before(c), c);
  }

  const DeltaGroup& group_;
  ChunkKeys keys_;
  Chunk chunk_;
  const ChunkBackward gradients_;
  const int64_t segments_, chunks_;
  const Rows segment_states_, chunk_states_, grad_states_;
  const Rows residuals_;  // of the segment at hand, kept from its replay
};

int64_t scratch_floats(const DeltaGroup& group) {
  Arena arena{};
  const Backward sized(group, arena);
  return arena.used;
}

void backward(const DeltaGroup& group, const DeltaGradients& grads, float* scratch) {
  Arena arena{scratch, 0};
  Backward(group, arena).run(grads);
}

}  // namespace

extern const DeltaRuleBackwardKernels delta_rule_backward_kernels = {scratch_floats, backward};

}  // namespace cpuops::CPUOPS_ISA
