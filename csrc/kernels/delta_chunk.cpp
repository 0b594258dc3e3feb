#include "kernels/delta_chunk.h"

#include "kernels/tile.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr float kNormEpsilon = 1e-6f;
constexpr int32_t kTokenNumbers[kChunk] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Earlier tokens whose dot products are taken together.
constexpr int kBatch = 4;
// Rows that they are multiplied with. The sums take half of the registers.
constexpr int kBatchRows = kRegisters / 2 / kBatch;

CPUOPS_INLINE void fetch_ahead(const ChunkKeys& keys, Matrix source, int64_t t) {
  const int64_t token = keys.first + kChunk + t;
  if (token < keys.group.tokens) prefetch_row(source, token, keys.group.key_size);
}

// to[t][s] = rows[t]·k[s], for at least s ≤ t. Whole batches are read and written. The next chunk
// of `source`, where the rows came from, is fetched behind the arithmetic.
void dot_triangle(const ChunkKeys& keys, Rows rows, Matrix source, Rows to) {
  const Rows k = keys.k;
  const int64_t floats = keys.floats;
  for (int64_t t = 0; t < keys.tokens; t += kBatchRows) {
    for (int r = 0; r < kBatchRows; ++r) fetch_ahead(keys, source, t + r);
    for (int64_t s = 0; s < t + kBatchRows; s += kBatch) {
      Vec sums[kBatchRows * kBatch];
      CPUOPS_UNROLL
      for (Vec& sum : sums) sum = Vec{};
      for (int64_t i = 0; i < floats; i += kLanes) {
        CPUOPS_UNROLL
        for (int c = 0; c < kBatch; ++c) {
          const Vec key = in_register(load(k[s + c] + i));
          CPUOPS_UNROLL
          for (int r = 0; r < kBatchRows; ++r)
            sums[r * kBatch + c] = fma(load(rows[t + r] + i), key, sums[r * kBatch + c]);
        }
      }
      float dots[kBatchRows * kBatch];
      CPUOPS_UNROLL
      for (int n = 0; n < kBatchRows * kBatch; n += kLanes) store(dots + n, reduce_each(sums + n));
      CPUOPS_UNROLL
      for (int r = 0; r < kBatchRows; ++r)
        std::memcpy(to[t + r] + s, dots + r * kBatch, kBatch * sizeof(float));
    }
  }
}

// A decay for each channel sits inside the dot products, so the writers are decayed on the way.
template <int Count>
CPUOPS_INLINE void link(const Chunk& chunk, int64_t t, int64_t first) {
  const Rows earlier = chunk.writers.from(first);
  const float *const k = chunk.keys.k[t], *const q = chunk.keys.q[t], *const decay = chunk.decay[t];
  Vec key_sums[Count] = {}, query_sums[Count] = {};
  for (int64_t i = 0; i < chunk.keys.floats; i += kLanes) {
    CPUOPS_UNROLL
    for (int s = 0; s < Count; ++s) {
      const Vec written = load(earlier[s] + i) * load(decay + i);
      store(earlier[s] + i, written);
      key_sums[s] = fma(load(k + i), written, key_sums[s]);
      query_sums[s] = fma(load(q + i), written, query_sums[s]);
    }
  }
  CPUOPS_UNROLL
  for (int s = 0; s < Count; ++s) {
    chunk.key_links[t][first + s] = reduce_add(key_sums[s]);
    chunk.query_links[t][first + s] = reduce_add(query_sums[s]);
  }
}

void link_to_earlier(const Chunk& chunk, int64_t t) {
  int64_t s = 0;
  for (; s + kBatch <= t; s += kBatch) link<kBatch>(chunk, t, s);
  switch (t - s) {
    case 3: link<3>(chunk, t, s); break;
    case 2: link<2>(chunk, t, s); break;
    case 1: link<1>(chunk, t, s); break;
  }
  chunk.query_links[t][t] = dot(chunk.keys.q[t], chunk.keys.k[t], chunk.keys.floats);
}

void relate_per_channel(const Chunk& chunk, const RowFetch& values) {
  const ChunkKeys& keys = chunk.keys;
  for (int64_t t = 0; t < keys.tokens; ++t) {
    values.fetch(keys.first + t);
    fetch_ahead(keys, keys.group.k, t);
    fetch_ahead(keys, keys.group.q, t);
    link_to_earlier(chunk, t);
    chunk.read_factors[t] = chunk.write_factors[t] = 1;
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
  Vec ratios[kChunk / kLanes] = {};  // lanes past `t` mean nothing, here and in the links
  for (int64_t t = 0; t < tokens; ++t) {
    values.fetch(keys.first + t);
    const float decay = chunk.decay.data[t];
    CPUOPS_UNROLL
    for (int s = 0; s < kChunk; s += kLanes) {
      Vec& ratio = ratios[s / kLanes];
      ratio = load_as<VecI>(kTokenNumbers + s) < int32_t(t) ? ratio * decay : splat(1);
      store(chunk.ratios[t] + s, ratio);
      store(chunk.key_links[t] + s, load(keys.key_dots[t] + s) * ratio);
      store(chunk.query_links[t] + s, load(keys.query_dots[t] + s) * ratio);
    }
    chunk.read_factors[t] = so_far *= decay;
  }
  std::memcpy(chunk.write_factors, ratios, sizeof ratios);
  for (int64_t i = 0; i < floats; i += kLanes) store(chunk.total_decay + i, splat(so_far));
}

// Forward substitution over Width vectors of columns. It never looks at a later token, so a NaN
// cannot travel back in time.
template <bool WithOutput, int Width>
CPUOPS_INLINE void substitute(const Chunk& chunk, int64_t column) {
  const int64_t tokens = chunk.keys.tokens;
  for (int64_t t = 0; t < tokens; ++t) {
    const Vec read = splat(chunk.read_factors[t]);
    Vec known[Width], output[Width];
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      known[v] = read * load(chunk.recalled[t] + column + v * kLanes);
      output[v] =
          WithOutput ? read * load(chunk.recalled[tokens + t] + column + v * kLanes) : Vec{};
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
    const Vec write = splat(chunk.write_factors[t]);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const int64_t at = column + v * kLanes;
      const Vec residual = load(chunk.residual[t] + at) - known[v], update = beta * residual;
      store(chunk.update[t] + at, update);
      store(chunk.written[t] + at, write * update);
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

int64_t rounding_floats(const DeltaGroup& group) {
  if (!group.rounded) return 0;
  return group.rounded->scratch_floats(2 * kChunk, group.key_size) +
         group.rounded->scratch_floats(group.key_size, kChunk);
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
  if (tokens == 1) {
    if (has_queries) query_dots[0][0] = dot(q[0], k[0], floats);
    return;
  }
  dot_triangle(*this, k, group.k, key_dots);
  if (has_queries) dot_triangle(*this, q, group.q, query_dots);
}

Chunk::Chunk(const ChunkKeys& keys, Arena& arena)
    : keys(keys),
      group(keys.group),
      value_floats(whole_vectors(group.value_size)),
      decay(take_rows(arena, group.per_channel ? kChunk : 1, keys.floats)),
      beta(arena.take(kChunk)),
      ratios(take_square(arena)),
      residual(take_rows(arena, kChunk, value_floats)),
      readers(group.per_channel ? take_rows(arena, 2 * kChunk, keys.floats) : keys.k),
      writers(group.per_channel ? take_rows(arena, kChunk, keys.floats) : keys.k),
      read_factors(arena.take(kChunk)),
      write_factors(arena.take(kChunk)),
      total_decay(arena.take(keys.floats)),
      key_links(take_square(arena)),
      query_links(take_square(arena)),
      recalled(take_rows(arena, 2 * kChunk, value_floats)),
      update(recalled),
      output(recalled),
      written(residual),
      rounding_scratch(arena.take(rounding_floats(group))) {}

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

void Chunk::solve(Rows state, bool with_output, Span upcoming) {
  written = with_output ? residual : output;  // whichever is not wanted afterwards
  const int64_t rows = with_output ? 2 * keys.tokens : keys.tokens;
  const Product product = {rows, value_floats, group.key_size, readers.scalars(), state, upcoming};
  group.rounded ? group.rounded->multiply(product, nullptr, {}, recalled, rounding_scratch)
                : multiply(product, recalled);
  with_output ? substitute_columns<true>(*this) : substitute_columns<false>(*this);
}

void Chunk::advance(Rows state, Rows next) const {
  const Product product = {group.key_size, value_floats, keys.tokens, writers.transposed(),
                           written};
  group.rounded ? group.rounded->multiply(product, total_decay, state, next, rounding_scratch)
                : multiply_add(product, total_decay, state, next);
}

void load_state(const DeltaGroup& group, Matrix from, Rows state) {
  if (from.data) return load_tile(from, group.key_size, group.value_size, state.data, state.stride);
  std::memset(state.data, 0, group.key_size * state.stride * sizeof(float));
}

void store_state(const DeltaGroup& group, Rows state, Matrix to) {
  if (to.data) store_tile(state.data, state.stride, group.key_size, group.value_size, to);
}

}  // namespace cpuops::CPUOPS_ISA
