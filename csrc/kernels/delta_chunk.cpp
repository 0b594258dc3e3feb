#include "kernels/delta_chunk.h"

#include "kernels/tile.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

CPUOPS_INLINE void scale_row(float* to, const float* from, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i) * factor);
}

CPUOPS_INLINE void prefetch_token(const DeltaHead& head, int64_t token) {
  if (token < 0 || token >= head.tokens) return;
  prefetch_row(head.q, token, head.key_size);
  prefetch_row(head.k, token, head.key_size);
  prefetch_row(head.v, token, head.value_size);
}

// Earlier tokens linked to one token at a time; each takes two sums.
constexpr int kLinkBatch = 4;

// Links token `t` to tokens first..first+Count-1. Per channel, the decay sits inside the dot
// product, so their writers are decayed on the way. Otherwise `relate` applies it afterwards.
template <bool PerChannel, int Count>
CPUOPS_INLINE void link(const Chunk& chunk, int64_t t, int64_t first) {
  const Rows earlier = (PerChannel ? chunk.writers : chunk.k).from(first);
  const float *k = chunk.k[t], *q = chunk.q[t];
  Vec key_sums[Count] = {}, query_sums[Count] = {};
  for (int64_t i = 0; i < chunk.key_floats; i += kLanes) {
    const Vec key = load(k + i), query = load(q + i);
    CPUOPS_UNROLL
    for (int s = 0; s < Count; ++s) {
      Vec written = load(earlier[s] + i);
      if constexpr (PerChannel) store(earlier[s] + i, written *= load(chunk.decay[t] + i));
      key_sums[s] = fma(key, written, key_sums[s]);
      query_sums[s] = fma(query, written, query_sums[s]);
    }
  }
  CPUOPS_UNROLL
  for (int s = 0; s < Count; ++s) {
    chunk.key_links[t][first + s] = reduce_add(key_sums[s]);
    chunk.query_links[t][first + s] = reduce_add(query_sums[s]);
  }
}

template <bool PerChannel>
void link_to_earlier(const Chunk& chunk, int64_t t) {
  int64_t s = 0;
  for (; s + kLinkBatch <= t; s += kLinkBatch) link<PerChannel, kLinkBatch>(chunk, t, s);
  switch (t - s) {
    case 3: link<PerChannel, 3>(chunk, t, s); break;
    case 2: link<PerChannel, 2>(chunk, t, s); break;
    case 1: link<PerChannel, 1>(chunk, t, s); break;
  }
  chunk.query_links[t][t] = dot(chunk.q[t], chunk.k[t], chunk.key_floats);
}

void relate_per_channel(const Chunk& chunk, int64_t upcoming) {
  for (int64_t t = 0; t < chunk.tokens; ++t) {
    prefetch_token(chunk.head, upcoming + t);
    link_to_earlier<true>(chunk, t);
    for (int64_t i = 0; i < chunk.key_floats; i += kLanes) {
      const Vec so_far = load(chunk.decay[t] + i) * (t ? load(chunk.total_decay + i) : splat(1));
      store(chunk.total_decay + i, so_far);
      store(chunk.writers[t] + i, load(chunk.k[t] + i));
      store(chunk.readers[t] + i, load(chunk.k[t] + i) * so_far);
      store(chunk.readers[chunk.tokens + t] + i, load(chunk.q[t] + i) * so_far);
    }
  }
}

void relate_per_head(const Chunk& chunk, int64_t upcoming) {
  const int64_t floats = chunk.key_floats;
  float since[kChunk];  // R(t,s) for the current t
  float so_far = 1;
  for (int64_t t = 0; t < chunk.tokens; ++t) {
    prefetch_token(chunk.head, upcoming + t);
    link_to_earlier<false>(chunk, t);
    const float decay = chunk.decay.data[t];
    for (int64_t s = 0; s < t; ++s) {
      since[s] *= decay;
      chunk.key_links[t][s] *= since[s];
      chunk.query_links[t][s] *= since[s];
    }
    since[t] = 1;
    so_far *= decay;
    scale_row(chunk.readers[t], chunk.k[t], floats, so_far);
    scale_row(chunk.readers[chunk.tokens + t], chunk.q[t], floats, so_far);
  }
  for (int64_t s = 0; s < chunk.tokens; ++s)
    scale_row(chunk.writers[s], chunk.k[s], floats, since[s]);
  for (int64_t i = 0; i < floats; i += kLanes) store(chunk.total_decay + i, splat(so_far));
}

// Forward substitution over Width vectors of columns. It never looks at a later token, so a NaN
// cannot travel back in time.
template <bool WithOutput, int Width>
CPUOPS_INLINE void substitute(const Chunk& chunk, int64_t column) {
  for (int64_t t = 0; t < chunk.tokens; ++t) {
    Vec known[Width], output[Width];
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      known[v] = load(chunk.recalled[t] + column + v * kLanes);
      output[v] = WithOutput ? load(chunk.recalled[chunk.tokens + t] + column + v * kLanes) : Vec{};
    }
    for (int64_t s = 0; s < t; ++s) {
      const Vec key_link = splat(chunk.key_links[t][s]),
                query_link = splat(chunk.query_links[t][s]);
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Vec update = load(chunk.update[s] + column + v * kLanes);
        known[v] = fma(key_link, update, known[v]);
        output[v] = fma(query_link, update, output[v]);
      }
    }
    const Vec beta = splat(chunk.beta[t]), own_link = splat(chunk.query_links[t][t]);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const int64_t at = column + v * kLanes;
      const Vec residual = load(chunk.residual[t] + at) - known[v], update = beta * residual;
      store(chunk.update[t] + at, update);
      if constexpr (WithOutput) {
        store(chunk.output[t] + at, fma(own_link, update, output[v]));
      } else {
        store(chunk.residual[t] + at, residual);
      }
    }
  }
}

template <bool WithOutput>
void substitute_columns(const Chunk& chunk) {
  int64_t column = 0;
  for (; column + 4 * kLanes <= chunk.value_floats; column += 4 * kLanes) {
    substitute<WithOutput, 4>(chunk, column);
  }
  for (; column < chunk.value_floats; column += kLanes) substitute<WithOutput, 1>(chunk, column);
}

}  // namespace

Chunk::Chunk(const DeltaHead& head, Arena& arena)
    : head(head),
      key_floats(whole_vectors(head.key_size)),
      value_floats(whole_vectors(head.value_size)),
      tokens(0),
      q(take_rows(arena, kChunk, key_floats)),
      k(take_rows(arena, kChunk, key_floats)),
      decay(take_rows(arena, head.per_channel ? kChunk : 1, key_floats)),
      beta(arena.take(kChunk)),
      residual(take_rows(arena, kChunk, value_floats)),
      readers(take_rows(arena, 2 * kChunk, key_floats)),
      writers(take_rows(arena, kChunk, key_floats)),
      total_decay(arena.take(key_floats)),
      key_links{arena.take(kChunk * kChunk), kChunk},
      query_links{arena.take(kChunk * kChunk), kChunk},
      recalled(take_rows(arena, 2 * kChunk, value_floats)),
      update(recalled),
      output(recalled) {}

void Chunk::read(int64_t first, int64_t count) {
  tokens = count;
  // Each row of `recalled` is read just once, by the step that makes the row to replace it.
  output = recalled.from(count);
  load_tile(head.q.from(first), count, head.key_size, q.data, q.stride);
  load_tile(head.k.from(first), count, head.key_size, k.data, k.stride);
  load_tile(head.beta.from(first).transposed(), 1, count, beta, 0);

  const Matrix g = head.per_channel ? head.g.from(first) : head.g.from(first).transposed();
  const int64_t rows = head.per_channel ? count : 1,
                columns = head.per_channel ? head.key_size : count;
  load_tile(g, rows, columns, decay.data, decay.stride);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = 0; i < columns; i += kLanes) store(decay[r] + i, exp(load(decay[r] + i)));
  }

  float q_factor[kChunk], k_factor[kChunk];
  for (int64_t t = 0; t < count; ++t) {
    q_factor[t] = head.normalize ? head.scale * inverse_norm(q[t], key_floats) : head.scale;
    k_factor[t] = head.normalize ? inverse_norm(k[t], key_floats) : 1;
  }
  for (int64_t t = 0; t < count; ++t) {
    scale_row(q[t], q[t], key_floats, q_factor[t]);
    if (head.normalize) scale_row(k[t], k[t], key_floats, k_factor[t]);
  }
}

void Chunk::read_values(int64_t first) const {
  load_tile(head.v.from(first), tokens, head.value_size, residual.data, residual.stride);
}

void Chunk::relate(int64_t upcoming) {
  head.per_channel ? relate_per_channel(*this, upcoming) : relate_per_head(*this, upcoming);
}

void Chunk::solve(Rows state, bool with_output) {
  const int64_t rows = with_output ? 2 * tokens : tokens;
  multiply({rows, value_floats, head.key_size, readers.scalars(), state}, recalled);
  with_output ? substitute_columns<true>(*this) : substitute_columns<false>(*this);
}

void Chunk::advance(Rows state, Rows next) const {
  multiply_add({head.key_size, value_floats, tokens, writers.transposed(), update}, total_decay,
               state.data, next);
}

void load_state(const DeltaHead& head, Matrix from, Rows state) {
  if (from.data) return load_tile(from, head.key_size, head.value_size, state.data, state.stride);
  std::memset(state.data, 0, head.key_size * state.stride * sizeof(float));
}

}  // namespace cpuops::CPUOPS_ISA
