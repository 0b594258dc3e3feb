#include "kernels/delta_chunk.h"

#include "kernels/tile.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr float kNormEpsilon = 1e-6f;

// Earlier tokens linked to one token at a time; each takes two sums.
constexpr int kLinkBatch = 4;

// The dot products of one token's key and query with rows of earlier tokens.
struct Links {
  const float *k, *q;
  const float* decay;  // if per channel, it sits inside the products: rows are decayed on the way
  int64_t floats;
  Rows earlier;
  float *of_key, *of_query;
};

template <bool PerChannel, bool WithQuery, int Count>
CPUOPS_INLINE void link(const Links& links, int64_t first) {
  const Rows earlier = links.earlier.from(first);
  Vec key_sums[Count] = {}, query_sums[Count] = {};
  for (int64_t i = 0; i < links.floats; i += kLanes) {
    CPUOPS_UNROLL
    for (int s = 0; s < Count; ++s) {
      Vec written = load(earlier[s] + i);
      if constexpr (PerChannel) store(earlier[s] + i, written *= load(links.decay + i));
      key_sums[s] = fma(load(links.k + i), written, key_sums[s]);
      if constexpr (WithQuery) query_sums[s] = fma(load(links.q + i), written, query_sums[s]);
    }
  }
  CPUOPS_UNROLL
  for (int s = 0; s < Count; ++s) {
    links.of_key[first + s] = reduce_add(key_sums[s]);
    if constexpr (WithQuery) links.of_query[first + s] = reduce_add(query_sums[s]);
  }
}

template <bool PerChannel, bool WithQuery>
void link_to_earlier(const Links& links, int64_t t) {
  int64_t s = 0;
  for (; s + kLinkBatch <= t; s += kLinkBatch) link<PerChannel, WithQuery, kLinkBatch>(links, s);
  switch (t - s) {
    case 3: link<PerChannel, WithQuery, 3>(links, s); break;
    case 2: link<PerChannel, WithQuery, 2>(links, s); break;
    case 1: link<PerChannel, WithQuery, 1>(links, s); break;
  }
  if constexpr (WithQuery) links.of_query[t] = dot(links.q, links.k, links.floats);
}

void relate_per_channel(const Chunk& chunk, const RowFetch& values) {
  const ChunkKeys& keys = chunk.keys;
  for (int64_t t = 0; t < keys.tokens; ++t) {
    values.fetch(keys.first + t);
    link_to_earlier<true, true>({keys.k[t], keys.q[t], chunk.decay[t], keys.floats, chunk.writers,
                                 chunk.key_links[t], chunk.query_links[t]},
                                t);
    for (int64_t i = 0; i < keys.floats; i += kLanes) {
      const Vec so_far = load(chunk.decay[t] + i) * (t ? load(chunk.total_decay + i) : splat(1));
      store(chunk.total_decay + i, so_far);
      store(chunk.writers[t] + i, load(keys.k[t] + i));
      store(chunk.readers[t] + i, load(keys.k[t] + i) * so_far);
      store(chunk.readers[keys.tokens + t] + i, load(keys.q[t] + i) * so_far);
    }
  }
}

void relate_per_head(const Chunk& chunk, const RowFetch& values) {
  const ChunkKeys& keys = chunk.keys;
  const int64_t floats = keys.floats, tokens = keys.tokens;
  float so_far = 1;
  for (int64_t t = 0; t < tokens; ++t) {
    values.fetch(keys.first + t);
    const float decay = chunk.decay.data[t];
    for (int64_t s = 0; s <= t; ++s) {
      const float ratio = chunk.ratios[t][s] = s < t ? chunk.ratios[t - 1][s] * decay : 1;
      if (s < t) chunk.key_links[t][s] = keys.key_dots[t][s] * ratio;
      if (keys.has_queries) chunk.query_links[t][s] = keys.query_dots[t][s] * ratio;
    }
    so_far *= decay;
    scale_row(chunk.readers[t], keys.k[t], floats, so_far);
    if (keys.has_queries) scale_row(chunk.readers[tokens + t], keys.q[t], floats, so_far);
  }
  for (int64_t s = 0; s < tokens; ++s)
    scale_row(chunk.writers[s], keys.k[s], floats, chunk.ratios[tokens - 1][s]);
  for (int64_t i = 0; i < floats; i += kLanes) store(chunk.total_decay + i, splat(so_far));
}

// Forward substitution over Width vectors of columns. It never looks at a later token, so a NaN
// cannot travel back in time.
template <bool WithOutput, int Width>
CPUOPS_INLINE void substitute(const Chunk& chunk, int64_t column) {
  const int64_t tokens = chunk.keys.tokens;
  for (int64_t t = 0; t < tokens; ++t) {
    Vec known[Width], output[Width];
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      known[v] = load(chunk.recalled[t] + column + v * kLanes);
      output[v] = WithOutput ? load(chunk.recalled[tokens + t] + column + v * kLanes) : Vec{};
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

ChunkKeys::ChunkKeys(const DeltaGroup& group, Arena& arena)
    : group(group),
      floats(whole_vectors(group.key_size)),
      k(take_rows(arena, 2 * kChunk, floats)),
      q(k),
      inverse_norms(arena.take(2 * kChunk)),
      key_dots(take_square(arena)),
      query_dots(take_square(arena)) {}

void ChunkKeys::read(int64_t first_token, bool with_queries) {
  first = first_token;
  tokens = lesser(kChunk, group.tokens - first);
  has_queries = with_queries || group.per_channel;
  q = k.from(tokens);
  const RowFetch both = {{group.k, has_queries ? group.q : Matrix{}}, group.key_size};
  for (int64_t t = 0; t < tokens; ++t) both.fetch(first + t);
  load_tile(group.k.from(first), tokens, group.key_size, k.data, k.stride);
  if (has_queries) load_tile(group.q.from(first), tokens, group.key_size, q.data, q.stride);

  const int64_t rows = has_queries ? 2 * tokens : tokens;  // of k, running on into q
  for (int64_t r = 0; r < rows; ++r) {
    inverse_norms[r] =
        group.normalize ? 1 / __builtin_sqrtf(dot(k[r], k[r], floats) + kNormEpsilon) : 1;
  }
  for (int64_t t = 0; t < tokens; ++t) {
    if (group.normalize) scale_row(k[t], k[t], floats, inverse_norms[t]);
    if (has_queries) scale_row(q[t], q[t], floats, group.scale * inverse_norms[tokens + t]);
  }

  if (group.per_channel) return;
  for (int64_t t = 0; t < tokens; ++t) {
    const Links links = {k[t], q[t], nullptr, floats, k, key_dots[t], query_dots[t]};
    has_queries ? link_to_earlier<false, true>(links, t) : link_to_earlier<false, false>(links, t);
  }
}

Chunk::Chunk(const ChunkKeys& keys, Arena& arena)
    : keys(keys),
      group(keys.group),
      value_floats(whole_vectors(group.value_size)),
      decay(take_rows(arena, group.per_channel ? kChunk : 1, keys.floats)),
      beta(arena.take(kChunk)),
      ratios(take_square(arena)),
      residual(take_rows(arena, kChunk, value_floats)),
      readers(take_rows(arena, 2 * kChunk, keys.floats)),
      writers(take_rows(arena, kChunk, keys.floats)),
      total_decay(arena.take(keys.floats)),
      key_links(take_square(arena)),
      query_links(take_square(arena)),
      recalled(take_rows(arena, 2 * kChunk, value_floats)),
      update(recalled),
      output(recalled) {}

void Chunk::relate(const DeltaHead& head, const RowFetch& values) {
  const int64_t first = keys.first, tokens = keys.tokens;
  // Each row of `recalled` is read just once, by the step that makes the row to replace it.
  output = recalled.from(tokens);
  load_tile(head.beta.from(first).transposed(), 1, tokens, beta, 0);

  const Matrix g = group.per_channel ? head.g.from(first) : head.g.from(first).transposed();
  const int64_t rows = group.per_channel ? tokens : 1,
                columns = group.per_channel ? group.key_size : tokens;
  load_tile(g, rows, columns, decay.data, decay.stride);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = 0; i < columns; i += kLanes) store(decay[r] + i, exp(load(decay[r] + i)));
  }
  group.per_channel ? relate_per_channel(*this, values) : relate_per_head(*this, values);
}

void Chunk::read_values(const DeltaHead& head) const {
  load_tile(head.v.from(keys.first), keys.tokens, group.value_size, residual.data, residual.stride);
}

void Chunk::solve(Rows state, bool with_output, Span upcoming) const {
  const int64_t rows = with_output ? 2 * keys.tokens : keys.tokens;
  multiply({rows, value_floats, group.key_size, readers.scalars(), state, upcoming}, recalled);
  with_output ? substitute_columns<true>(*this) : substitute_columns<false>(*this);
}

void Chunk::advance(Rows state, Rows next) const {
  multiply_add({group.key_size, value_floats, keys.tokens, writers.transposed(), update},
               total_decay, state.data, next);
}

void load_state(const DeltaGroup& group, Matrix from, Rows state) {
  if (from.data) return load_tile(from, group.key_size, group.value_size, state.data, state.stride);
  std::memset(state.data, 0, group.key_size * state.stride * sizeof(float));
}

void store_state(const DeltaGroup& group, Rows state, Matrix to) {
  if (to.data) store_tile(state.data, state.stride, group.key_size, group.value_size, to);
}

}  // namespace cpuops::CPUOPS_ISA
