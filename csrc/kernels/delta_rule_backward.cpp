// Gradients of the delta rule, a chunk at a time from the last. Notation as in delta_chunk.h.
//
// States are recomputed from two levels of checkpoints: one for each segment of the sequence, and
// one for each chunk of the segment at hand. See also Note [Decays are only multiplied].
#include "kernels/delta_chunk.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kSegmentChunks = 32;
constexpr int64_t kSegment = kSegmentChunks * kChunk;

// Operands of the products below have tokens along the lanes, and always room for a whole chunk.
constexpr int64_t kTokenLanes = 3 * kChunk;

class Backward {
 public:
  Backward(const DeltaHead& head, Arena& arena)
      : head_(head),
        chunk_(head, arena),
        segments_(ceil_div(head.tokens, kSegment)),
        segment_states_(take_states(arena, segments_)),
        chunk_states_(take_states(arena, lesser(kSegmentChunks, ceil_div(head.tokens, kChunk)))),
        grad_state_(take_states(arena, 1)),
        residuals_(take_rows(arena, lesser(kSegment, head.tokens), head.value_size)),
        by_token_(take_rows(arena, kTokenLanes, head.value_size)),
        by_column_{arena.take(head.value_size * kTokenLanes), kTokenLanes},
        by_channel_{arena.take(head.key_size * kTokenLanes), kTokenLanes},
        grad_keys_(take_rows(arena, kTokenLanes, head.key_size)),
        grad_links_{arena.take(kChunk * 2 * kChunk), 2 * kChunk},
        grad_total_decay_(arena.take(head.key_size)),
        grad_g_(take_rows(arena, kChunk, head.key_size)) {}

  void run(const DeltaGradients& grads) {
    load_state(head_, grads.final_state, grad_state_);
    if (segments_ > 0) load_state(head_, head_.initial_state, segment_states_);
    for (int64_t s = 0; s + 1 < segments_; ++s) {
      const Rows next = state_at(segment_states_, s + 1);
      for (int64_t c = 0; c < kSegmentChunks; ++c) {
        const Rows state = c ? next : state_at(segment_states_, s);
        replay(s * kSegment, c, state);
        chunk_.advance(state, next);
      }
    }
    for (int64_t s = segments_ - 1; s >= 0; --s) reverse_segment(grads, s);
    if (grads.initial_state.data) {
      store_tile(grad_state_.data, grad_state_.stride, head_.key_size, head_.value_size,
                 grads.initial_state);
    }
  }

 private:
  Rows take_states(Arena& arena, int64_t count) const {
    return take_rows(arena, count * head_.key_size, head_.value_size);
  }

  Rows state_at(Rows states, int64_t index) const { return states.from(index * head_.key_size); }

  // Makes chunk `c` of the segment that starts at token `first` the current one.
  void visit(int64_t first, int64_t c, int64_t upcoming) {
    chunk_.read(first + c * kChunk, lesser(kChunk, head_.tokens - first - c * kChunk));
    chunk_.residual = residuals_.from(c * kChunk);
    chunk_.relate(first + upcoming * kChunk);
  }

  void replay(int64_t first, int64_t c, Rows state) {
    visit(first, c, c + 1);
    chunk_.read_values(first + c * kChunk);
    chunk_.solve(state, false);
  }

  void reverse_segment(const DeltaGradients& grads, int64_t segment) {
    const int64_t first = segment * kSegment;
    const int64_t chunks = ceil_div(lesser(kSegment, head_.tokens - first), kChunk);
    const auto state_before = [&](int64_t c) {
      return c ? state_at(chunk_states_, c - 1) : state_at(segment_states_, segment);
    };
    for (int64_t c = 0; c < chunks; ++c) {
      replay(first, c, state_before(c));
      if (c + 1 < chunks) chunk_.advance(state_before(c), state_before(c + 1));
    }
    for (int64_t c = chunks - 1; c >= 0; --c) {
      const Rows state = state_before(c);
      if (c + 1 < chunks) visit(first, c, c - 1);
      reverse_values(grads, first + c * kChunk);
      reverse_products(state);
      reverse_keys(grads, first + c * kChunk);
      reverse_state();
    }
  }

  // The thirds of `by_token_`, and in the same order those of `grad_keys_`.
  Rows grad_residual() const { return by_token_; }
  Rows grad_output() const { return by_token_.from(kChunk); }
  Rows update() const { return by_token_.from(2 * kChunk); }

  // Back substitution: the gradients of v and beta.
  void reverse_values(const DeltaGradients& grads, int64_t first) {
    const int64_t tokens = chunk_.tokens, floats = chunk_.value_floats;
    const Rows grad_v = grad_residual(), grad_out = grad_output();
    if (tokens < kChunk)
      std::memset(by_token_.data, 0, kTokenLanes * by_token_.stride * sizeof(float));
    load_tile(grads.out.from(first), tokens, head_.value_size, grad_out.data, grad_out.stride);

    multiply({tokens, floats, head_.key_size, chunk_.writers.scalars(), grad_state_}, grad_v);

    float grad_beta[kChunk] = {};
    for (int64_t s = tokens - 1; s >= 0; --s) {
      if (first > 0) prefetch_row(grads.out, first - kChunk + s, head_.value_size);
      Vec beta_sum = {};
      for (int64_t c = 0; c < floats; c += kLanes) {
        Vec gained =
            fma(splat(chunk_.query_links[s][s]), load(grad_out[s] + c), load(grad_v[s] + c));
        Vec lost = {};
        for (int64_t t = s + 1; t < tokens; ++t) {
          gained = fma(splat(chunk_.query_links[t][s]), load(grad_out[t] + c), gained);
          lost = fma(splat(chunk_.key_links[t][s]), load(grad_v[t] + c), lost);
        }
        beta_sum = fma(gained - lost, load(chunk_.residual[s] + c), beta_sum);
        store(grad_v[s] + c, (gained - lost) * chunk_.beta[s]);
        store(update()[s] + c, load(chunk_.residual[s] + c) * chunk_.beta[s]);
      }
      grad_beta[s] = reduce_add(beta_sum);
    }
    store_tile(grad_v.data, grad_v.stride, tokens, head_.value_size, grads.v.from(first));
    store_tile(grad_beta, 0, 1, tokens, grads.beta.from(first).transposed());

    // The keys enter the residual with a minus sign.
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t c = 0; c < floats; c += kLanes) store(grad_v[t] + c, -load(grad_v[t] + c));
    }
  }

  // The sums over value columns: the gradients of the readers, writers, links and total decay.
  void reverse_products(Rows state) {
    const int64_t keys = head_.key_size, values = head_.value_size;
    load_tile(float_matrix(by_token_.data, by_token_.stride).transposed(), values, kTokenLanes,
              by_column_.data, kTokenLanes);
    multiply({keys, 2 * kChunk, values, state.scalars(), by_column_}, by_channel_);
    multiply(
        {keys, kChunk, values, grad_state_.scalars(), {by_column_.data + 2 * kChunk, kTokenLanes}},
        {by_channel_.data + 2 * kChunk, kTokenLanes});
    load_tile(float_matrix(by_channel_.data, kTokenLanes).transposed(), kTokenLanes, keys,
              grad_keys_.data, grad_keys_.stride);
    multiply({chunk_.tokens, 2 * kChunk, values, update().scalars(), by_column_}, grad_links_);
    for (int64_t i = 0; i < chunk_.key_floats; ++i) {
      grad_total_decay_[i] = i < keys ? dot(state[i], grad_state_[i], chunk_.value_floats) : 0;
    }
  }

  // The gradients of q, k and g. That of g_r is the sum of the terms whose R spans token r.
  void reverse_keys(const DeltaGradients& grads, int64_t first) {
    const int64_t tokens = chunk_.tokens, stride = round_up(head_.key_size, kLineFloats);
    const Rows q_sums = Rows{grads.prepared_q, stride}.from(first);
    const Rows k_sums = Rows{grads.prepared_k, stride}.from(first);
    for (int64_t i = 0; i < chunk_.key_floats; i += kLanes) {
      Vec since[kChunk], grad_k[kChunk], grad_g[kChunk], read_terms[kChunk];
      Vec so_far = splat(1);
      for (int64_t t = 0; t < tokens; ++t) {
        const Vec decay = chunk_.decay_at(t, i), k = load(chunk_.k[t] + i),
                  q = load(chunk_.q[t] + i);
        so_far *= decay;
        Vec as_key = so_far * load(grad_keys_[t] + i);
        Vec as_query = so_far * load(grad_keys_[kChunk + t] + i);
        read_terms[t] = fma(as_key, k, as_query * q);
        grad_g[t] = Vec{};
        Vec spanning = {};
        for (int64_t s = 0; s < t; ++s) {
          const Vec key_link = splat(grad_links_[s][t]),
                    query_link = splat(grad_links_[s][kChunk + t]);
          const Vec earlier = load(chunk_.k[s] + i), ratio = since[s] *= decay;
          const Vec as_writer = ratio * fma(key_link, k, query_link * q);
          as_key = fma(key_link, ratio * earlier, as_key);
          as_query = fma(query_link, ratio * earlier, as_query);
          grad_k[s] += as_writer;
          spanning = fma(as_writer, earlier, spanning);
          grad_g[s + 1] += spanning;
        }
        const Vec own_link = splat(grad_links_[t][kChunk + t]);
        since[t] = splat(1);
        grad_k[t] = fma(own_link, q, as_key);
        store(q_sums[t] + i, load(q_sums[t] + i) + fma(own_link, k, as_query));
      }

      Vec read_later = so_far * load(grad_total_decay_ + i), written_earlier = {};
      for (int64_t t = tokens - 1; t >= 0; --t) grad_g[t] += read_later += read_terms[t];
      for (int64_t t = 0; t < tokens; ++t) {
        const Vec as_writer = since[t] * load(grad_keys_[2 * kChunk + t] + i);
        store(k_sums[t] + i, load(k_sums[t] + i) + (grad_k[t] + as_writer));
        store(grad_g_[t] + i, grad_g[t] + written_earlier);
        written_earlier = fma(as_writer, load(chunk_.k[t] + i), written_earlier);
      }
    }
    store_grad_g(grads.g.from(first));
  }

  void store_grad_g(Matrix to) const {
    if (head_.per_channel)
      return store_tile(grad_g_.data, grad_g_.stride, chunk_.tokens, head_.key_size, to);
    float sums[kChunk] = {};
    for (int64_t t = 0; t < chunk_.tokens; ++t) {
      Vec sum = {};
      for (int64_t i = 0; i < chunk_.key_floats; i += kLanes) sum += load(grad_g_[t] + i);
      sums[t] = reduce_add(sum);
    }
    store_tile(sums, 0, 1, chunk_.tokens, to.transposed());
  }

  void reverse_state() {
    const int64_t keys = head_.key_size, floats = chunk_.value_floats, tokens = chunk_.tokens;
    multiply_add({keys, floats, tokens, chunk_.readers.transposed(), grad_residual()},
                 chunk_.total_decay, grad_state_.data, grad_state_);
    multiply_add({keys, floats, tokens, chunk_.readers.from(tokens).transposed(), grad_output()},
                 nullptr, grad_state_.data, grad_state_);
  }

  const DeltaHead& head_;
  Chunk chunk_;
  const int64_t segments_;
  const Rows segment_states_, chunk_states_, grad_state_;
  const Rows residuals_;             // of the segment at hand, kept from its replay
  const Rows by_token_, by_column_;  // a matrix and its transpose
  const Rows by_channel_,
      grad_keys_;          // likewise: the gradients of key readers, query readers, writers
  const Rows grad_links_;  // [s][t] for key_links[t][s], [s][kChunk + t] for query_links
  float* const grad_total_decay_;
  const Rows grad_g_;
};

int64_t scratch_floats(const DeltaHead& head) {
  Arena arena{};
  const Backward sized(head, arena);
  return arena.used;
}

void backward(const DeltaHead& head, const DeltaGradients& grads, float* scratch) {
  Arena arena{scratch, 0};
  Backward(head, arena).run(grads);
}

// With n = 1/‖x‖, the gradient of factor·n·x is factor·n·(grad − n²·(grad·x)·x).
void finish(const DeltaHead& head, Matrix input, float factor, float* sums, Matrix to, float* x) {
  const int64_t floats = whole_vectors(head.key_size);
  for (int64_t t = 0; t < head.tokens; ++t) {
    float* const grad = sums + t * round_up(head.key_size, kLineFloats);
    if (head.normalize) {
      load_tile(input.from(t), 1, head.key_size, x, 0);
      const float n = inverse_norm(x, floats), along = -n * n * dot(grad, x, floats);
      for (int64_t i = 0; i < floats; i += kLanes) {
        store(grad + i, fma(splat(along), load(x + i), load(grad + i)) * (factor * n));
      }
    } else {
      for (int64_t i = 0; i < floats; i += kLanes) store(grad + i, load(grad + i) * factor);
    }
    store_tile(grad, 0, 1, head.key_size, to.from(t));
  }
}

void finish_keys(const DeltaHead& head, const DeltaGradients& grads, Matrix grad_q, Matrix grad_k,
                 float* scratch) {
  finish(head, head.q, head.scale, grads.prepared_q, grad_q, scratch);
  finish(head, head.k, 1, grads.prepared_k, grad_k, scratch);
}

}  // namespace

extern const DeltaRuleBackwardKernels delta_rule_backward_kernels = {scratch_floats, backward,
                                                                     finish_keys};

}  // namespace cpuops::CPUOPS_ISA
