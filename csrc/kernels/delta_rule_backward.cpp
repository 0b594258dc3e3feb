// Gradients of the delta rule, a chunk at a time from the last.
//
// States are recomputed from two levels of checkpoints: one for each segment of the sequence, and
// one for each chunk of the segment at hand. A large group goes in batches of heads, to bound
// those.
#include "kernels/delta_by_token.h"
#include "kernels/delta_chunk_backward.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kSegmentChunks = 32;
constexpr int64_t kSegment = kSegmentChunks * kChunk;

// For each head, the residuals of a chunk and then the state before it.
struct Checkpoint {
  Rows rows;
  int64_t head_rows;

  Rows residuals(int64_t j) const { return rows.from(j * head_rows); }
  Rows state(int64_t j) const { return residuals(j).from(kChunk); }
  // A segment's checkpoints are more than L2 holds, so each is prefetched.
  Span all_of(int64_t j) const { return {residuals(j).data, head_rows * rows.stride}; }
};

// Whether the squares have a finite sum. If so, no product with a sane gradient overflows.
bool is_moderate(Rows rows, int64_t count, int64_t floats) {
  constexpr int kSums = 8;  // to hide the latency
  Vec sums[kSums] = {}, total = {};
  int64_t r = 0;
  for (; r + kSums <= count; r += kSums) {
    for (int64_t c = 0; c < floats; c += kLanes) {
      CPUOPS_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const Vec x = in_register(load(rows[r + i] + c));
        sums[i] = fma(x, x, sums[i]);
      }
    }
  }
  for (; r < count; ++r) total += dot(rows[r], rows[r], floats);
  CPUOPS_UNROLL
  for (const Vec& sum : sums) total += sum;
  return reduce_add(total) * 0 == 0;
}

class Backward {
 public:
  Backward(const DeltaGroup& all, Arena& arena)
      : all_(all),
        group_(batch_of(all, 0)),
        keys_(group_, arena),
        chunk_(keys_, arena),
        gradients_(chunk_, arena),
        by_token_(chunk_, arena),
        segments_(ceil_div(all.tokens, kSegment)),
        grad_(take_checkpoints(arena, 1)),
        of_segments_(take_checkpoints(arena, segments_)),
        of_chunks_(take_checkpoints(arena, lesser(kSegmentChunks - 1, all.tokens / kChunk))),
        key_sums_(take_rows(arena, 2 * (has_batches() ? all.tokens : kChunk), all.key_size)) {}

  void run(const DeltaGradients& grads) {
    for (int64_t j = 0; j < all_.head_count; j += kMostHeadsTogether) {
      group_ = batch_of(all_, j);
      run_batch({grads.q, grads.k, grads.heads + j});
    }
  }

 private:
  static DeltaGroup batch_of(DeltaGroup group, int64_t first) {
    group.heads += first;
    group.head_count = lesser(kMostHeadsTogether, group.head_count - first);
    return group;
  }

  bool has_batches() const { return all_.head_count > kMostHeadsTogether; }

  void run_batch(const DeltaGradients& grads) {
    for (int64_t j = 0; j < group_.head_count; ++j) {
      load_state(group_, grads.heads[j].final_state, grad_.state(j));
      if (segments_ > 0) load_state(group_, group_.heads[j].initial_state, of_segments_.state(j));
    }
    for (int64_t s = 0; s + 1 < segments_; ++s) {
      const Checkpoint start = nth(of_segments_, s), end = nth(of_segments_, s + 1);
      for (int64_t c = 0; c < kSegmentChunks; ++c)
        replay(s * kSegment + c * kChunk, c ? end : start, &end, nullptr);
    }
    for (int64_t s = segments_ - 1; s >= 0; --s) reverse_segment(grads, s);
    for (int64_t j = 0; j < group_.head_count; ++j)
      store_state(group_, grad_.state(j), grads.heads[j].initial_state);
  }

  Checkpoint take_checkpoints(Arena& arena, int64_t count) const {
    const int64_t head_rows = kChunk + group_.key_size;
    return {take_rows(arena, count * group_.head_count * head_rows, group_.value_size), head_rows};
  }

  Checkpoint nth(Checkpoint first, int64_t n) const {
    return {first.residuals(n * group_.head_count), first.head_rows};
  }

  // Runs the chunk at token `first` forward. The last one needs no `after`. One that is about to be
  // reversed says which heads are too large for the products: see Note [A reset forgets anything].
  void replay(int64_t first, Checkpoint before, const Checkpoint* after, bool* is_extreme) {
    keys_.read(first, /*with_queries=*/false);
    for (int64_t j = 0; j < group_.head_count; ++j) {
      const DeltaHead& head = group_.heads[j];
      chunk_.residual = before.residuals(j);
      chunk_.relate(head, {{head.v, {}}, group_.value_size});
      chunk_.read_values(head);
      chunk_.solve(before.state(j), /*with_output=*/false, after ? after->all_of(j) : Span{});
      const int64_t floats = chunk_.value_floats;
      if (is_extreme) {
        is_extreme[j] = !is_moderate(chunk_.residual, keys_.tokens, floats) ||
                        !is_moderate(before.state(j), group_.key_size, floats);
      }
      if (!after) continue;
      is_finite(chunk_.residual, keys_.tokens, floats)
          ? chunk_.advance(before.state(j), after->state(j))
          : by_token_.mend(head, before.state(j), after->state(j), /*with_output=*/false);
    }
  }

  void reverse(const DeltaGradients& grads, int64_t first, Checkpoint before,
               const bool* is_extreme) {
    keys_.read(first);
    const Rows sums = key_sums_.from(has_batches() ? 2 * first : 0);
    gradients_.start(sums, group_.heads == all_.heads);
    bool has_dots = false;  // if not, zeros times a key's NaN would cross a reset
    for (int64_t j = 0; j < group_.head_count; ++j) {
      const DeltaHead& to = grads.heads[j];
      chunk_.residual = before.residuals(j);
      chunk_.relate(group_.heads[j], {{to.out, to.v}, group_.value_size});
      is_extreme[j] ? by_token_.reverse(group_.heads[j], to, before.state(j), grad_.state(j), sums)
                    : gradients_.reverse(to, before.state(j), grad_.state(j), before.all_of(j));
      has_dots |= !is_extreme[j];
    }
    if (has_dots) gradients_.reverse_dots();
    const bool is_last_batch = group_.heads + group_.head_count == all_.heads + all_.head_count;
    if (is_last_batch) gradients_.finish(grads.q, grads.k);
  }

  void reverse_segment(const DeltaGradients& grads, int64_t segment) {
    const int64_t first = segment * kSegment;
    const int64_t chunks = ceil_div(lesser(kSegment, group_.tokens - first), kChunk);
    const auto before = [&](int64_t c) {
      return c ? nth(of_chunks_, c - 1) : nth(of_segments_, segment);
    };
    bool is_extreme[kSegmentChunks][kMostHeadsTogether];
    for (int64_t c = 0; c < chunks; ++c) {
      const Checkpoint after = before(c + 1);
      replay(first + c * kChunk, before(c), c + 1 < chunks ? &after : nullptr, is_extreme[c]);
    }
    for (int64_t c = chunks - 1; c >= 0; --c)
      reverse(grads, first + c * kChunk, before(c), is_extreme[c]);
  }

  const DeltaGroup& all_;
  DeltaGroup group_;  // the batch at hand
  ChunkKeys keys_;
  Chunk chunk_;
  ChunkBackward gradients_;
  const ByToken by_token_;
  const int64_t segments_;
  const Checkpoint grad_;  // the gradients of the states
  const Checkpoint of_segments_, of_chunks_;
  const Rows key_sums_;  // of one chunk; or of all, if they must wait for further batches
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
