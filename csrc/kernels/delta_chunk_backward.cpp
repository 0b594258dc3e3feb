// The gradient of g_r is the sum of the terms whose R spans token r. Those are added up directly,
// never found as a difference: see Note [Decays are only multiplied].
#include "kernels/delta_chunk_backward.h"

#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// Where tokens lie along the lanes, products take a whole chunk of them even if it is short.
constexpr int64_t kWriters = 2 * kChunk, kTokenLanes = 3 * kChunk;

CPUOPS_INLINE void clear(Rows rows, int64_t count) {
  std::memset(rows.data, 0, count * rows.stride * sizeof(float));
}

CPUOPS_INLINE void transpose(Rows from, int64_t rows, int64_t columns, Rows to) {
  load_tile(float_matrix(from.data, from.stride).transposed(), columns, rows, to.data, to.stride);
}

// Back substitution for token `s` and Width vectors of columns. Returns terms of beta's gradient.
template <int Width>
CPUOPS_INLINE Vec substitute_back(const Chunk& chunk, Rows by_token, int64_t s, int64_t column) {
  const int64_t tokens = chunk.keys.tokens;
  const Rows grad_v = {by_token.data + column, by_token.stride}, grad_out = grad_v.from(tokens);
  Vec gained[Width], lost[Width] = {}, beta_terms = {};
  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) {
    gained[v] = fma(splat(chunk.query_links[s][s]), load(grad_out[s] + v * kLanes),
                    chunk.write_factors[s] * load(grad_v[s] + v * kLanes));
  }
  for (int64_t t = s + 1; t < tokens; ++t) {
    const Vec query_link = splat(chunk.query_links[t][s]), key_link = splat(chunk.key_links[t][s]);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      gained[v] = fma(query_link, load(grad_out[t] + v * kLanes), gained[v]);
      lost[v] = fma(key_link, load(grad_v[t] + v * kLanes), lost[v]);
    }
  }
  const float beta = chunk.beta[s];
  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) {
    const Vec grad_update = gained[v] - lost[v];
    const Vec residual = load(chunk.residual[s] + column + v * kLanes);
    beta_terms = fma(grad_update, residual, beta_terms);
    store(grad_v[s] + v * kLanes, grad_update * beta);
    store(grad_v[kWriters + s] + v * kLanes, residual * beta);
  }
  return beta_terms;
}

// Token `t`'s share of the dot products, for Width vectors of channels. Unlike a matrix product it
// skips the zeros of the two triangles, which would carry a NaN to tokens that it cannot affect.
template <int Width>
CPUOPS_INLINE void add_dot_terms(const ChunkKeys& keys, Rows grad_dots, int64_t t, int64_t channel,
                                 Rows sums) {
  const int64_t tokens = keys.tokens;
  const Rows of_key = grad_dots, of_query = grad_dots.from(tokens);
  Vec by_keys[Width] = {}, as_query[Width] = {}, by_queries[Width] = {};
  const auto add = [=](Vec(&to)[Width], float factor, const float* row) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v)
      to[v] = fma(splat(factor), load(row + channel + v * kLanes), to[v]);
  };
  const auto flush = [=](float* row, const Vec(&terms)[Width]) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v)
      store(row + channel + v * kLanes, load(row + channel + v * kLanes) + terms[v]);
  };
  for (int64_t s = 0; s < t; ++s) {
    add(by_keys, of_key[t][s], keys.k[s]);
    add(as_query, of_query[t][s], keys.k[s]);
  }
  add(as_query, of_query[t][t], keys.k[t]);
  add(by_queries, of_query[t][t], keys.q[t]);
  flush(sums[tokens + t], as_query);
  for (int64_t later = t + 1; later < tokens; ++later) {
    add(by_keys, of_key[later][t], keys.k[later]);
    add(by_queries, of_query[later][t], keys.q[later]);
  }
  flush(sums[t], by_keys);
  flush(sums[t], by_queries);
}

}  // namespace

ChunkBackward::ChunkBackward(const Chunk& chunk, Arena& arena)
    : chunk_(chunk),
      keys_(chunk.keys),
      group_(chunk.group),
      by_token_(take_rows(arena, kTokenLanes, group_.value_size)),
      by_column_{arena.take(group_.value_size * kTokenLanes), kTokenLanes},
      grad_readers_(take_rows(arena, kTokenLanes, group_.key_size)),
      by_channel_{arena.take(group_.key_size * kTokenLanes), kTokenLanes},
      grad_links_{arena.take(2 * kChunk * kChunk), kChunk},
      grad_total_decay_(arena.take(group_.key_size)),
      grad_g_(take_rows(arena, group_.per_channel ? kChunk : 0, group_.key_size)),

      grad_dots_{arena.take(2 * kChunk * kChunk), kChunk} {}

void ChunkBackward::start(Rows sums, bool from_zero) {
  grad_keys_ = sums;
  if (from_zero) clear(grad_keys_, 2 * keys_.tokens);
  clear(grad_dots_, 2 * keys_.tokens);
  if (keys_.tokens < kChunk) clear(by_token_, kTokenLanes);  // its spare rows become lanes
}

void ChunkBackward::reverse(const DeltaHead& grads, Rows state, Rows grad_state,
                            Span checkpoint) const {
  const int64_t half = checkpoint.floats / 2;
  reverse_values(grads, grad_state, {checkpoint.data, half});
  reverse_products(state, grad_state, {checkpoint.data + half, half});
  const Matrix grad_g = grads.g.from(keys_.first);
  group_.per_channel ? reverse_decays_per_channel(grad_g) : reverse_decays_per_head(grad_g);
  for (int64_t r = 0; !group_.per_channel && r < 2 * keys_.tokens; ++r) {
    const float factor = chunk_.read_factors[r < keys_.tokens ? r : r - keys_.tokens];
    scale_row(by_token_[r], by_token_[r], chunk_.value_floats, factor);
  }
  multiply_add({group_.key_size, chunk_.value_floats, 2 * keys_.tokens, chunk_.readers.transposed(),
                by_token_},
               chunk_.total_decay, grad_state, grad_state);
}

// The gradients of v and beta.
void ChunkBackward::reverse_values(const DeltaHead& grads, Rows grad_state, Span upcoming) const {
  const int64_t first = keys_.first, tokens = keys_.tokens, floats = chunk_.value_floats;
  const Rows grad_v = by_token_;
  multiply({tokens, floats, group_.key_size, chunk_.writers.scalars(), grad_state, upcoming},
           grad_v);
  load_tile(grads.out.from(first), tokens, group_.value_size, by_token_[tokens], by_token_.stride);

  float grad_beta[kChunk] = {};
  for (int64_t s = tokens - 1; s >= 0; --s) {
    Vec terms = {};
    int64_t c = 0;
    for (; c + 4 * kLanes <= floats; c += 4 * kLanes)
      terms += substitute_back<4>(chunk_, by_token_, s, c);
    for (; c < floats; c += kLanes) terms += substitute_back<1>(chunk_, by_token_, s, c);
    grad_beta[s] = reduce_add(terms);
  }
  store_tile(grad_v.data, grad_v.stride, tokens, group_.value_size, grads.v.from(first));
  store_tile(grad_beta, 0, 1, tokens, grads.beta.from(first).transposed());

  // The keys enter the residual with a minus sign.
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t c = 0; c < floats; c += kLanes) store(grad_v[t] + c, -load(grad_v[t] + c));
  }
}

// The sums over value columns: the gradients of the readers, writers, links and total decay.
void ChunkBackward::reverse_products(Rows state, Rows grad_state, Span upcoming) const {
  const int64_t keys = group_.key_size, values = group_.value_size;
  const Rows updates = {by_column_.data + kWriters, kTokenLanes};
  transpose(by_token_, kTokenLanes, values, by_column_);
  multiply({2 * keys_.tokens, kChunk, values, by_token_.scalars(), updates}, grad_links_);
  multiply({keys, kChunk, values, grad_state.scalars(), updates, upcoming},
           {by_channel_.data + kWriters, kTokenLanes});
  multiply({keys, 2 * kChunk, values, state.scalars(), by_column_}, by_channel_);
  transpose(by_channel_, keys, kTokenLanes, grad_readers_);
  for (int64_t i = 0; i < keys_.floats; ++i)
    grad_total_decay_[i] = i < keys ? dot(state[i], grad_state[i], chunk_.value_floats) : 0;
}

// With one decay for a token, a link is a dot product times a scalar. The gradients of those dot
// products are summed over the heads, and `reverse_dots` takes them back to q and k.
void ChunkBackward::reverse_decays_per_head(Matrix to) const {
  const int64_t tokens = keys_.tokens;
  float grad_g[kChunk] = {}, read_terms[kChunk];
  float written_earlier = 0;
  for (int64_t t = 0; t < tokens; ++t) {
    const Vec read = splat(chunk_.read_factors[t]), written = splat(chunk_.write_factors[t]);
    float *const grad_k = grad_keys_[t], *const grad_q = grad_keys_[tokens + t];
    Vec key_terms = {}, query_terms = {}, writer_terms = {};
    for (int64_t i = 0; i < keys_.floats; i += kLanes) {
      const Vec as_key = read * load(grad_readers_[t] + i);
      const Vec as_query = read * load(grad_readers_[tokens + t] + i);
      const Vec as_writer = written * load(grad_readers_[kWriters + t] + i);
      key_terms = fma(as_key, load(keys_.k[t] + i), key_terms);
      query_terms = fma(as_query, load(keys_.q[t] + i), query_terms);
      writer_terms = fma(as_writer, load(keys_.k[t] + i), writer_terms);
      store(grad_k + i, load(grad_k + i) + (as_key + as_writer));
      store(grad_q + i, load(grad_q + i) + as_query);
    }
    read_terms[t] = reduce_add(key_terms + query_terms);
    grad_g[t] += written_earlier;
    written_earlier += reduce_add(writer_terms);

    const float *of_key = grad_links_[t], *of_query = grad_links_[tokens + t];
    float spanning = 0;
    for (int64_t s = 0; s < t; ++s) {
      spanning += of_key[s] * chunk_.key_links[t][s] + of_query[s] * chunk_.query_links[t][s];
      grad_g[s + 1] += spanning;
      grad_dots_[t][s] += of_key[s] * chunk_.ratios[t][s];
      grad_dots_[tokens + t][s] += of_query[s] * chunk_.ratios[t][s];
    }
    grad_dots_[tokens + t][t] += of_query[t];
  }

  float read_later = dot(grad_total_decay_, chunk_.total_decay, keys_.floats);
  for (int64_t t = tokens - 1; t >= 0; --t) {
    read_later += read_terms[t];
    grad_g[t] += read_later;
  }
  store_tile(grad_g, 0, 1, tokens, to.transposed());
}

void ChunkBackward::reverse_decays_per_channel(Matrix to) const {
  const int64_t tokens = keys_.tokens;
  const Rows k_sums = grad_keys_, q_sums = grad_keys_.from(tokens);
  for (int64_t i = 0; i < keys_.floats; i += kLanes) {
    Vec since[kChunk], grad_k[kChunk], grad_g[kChunk], read_terms[kChunk];
    Vec so_far = splat(1);
    for (int64_t t = 0; t < tokens; ++t) {
      const Vec decay = load(chunk_.decay[t] + i), k = load(keys_.k[t] + i),
                q = load(keys_.q[t] + i);
      so_far *= decay;
      Vec as_key = so_far * load(grad_readers_[t] + i);
      Vec as_query = so_far * load(grad_readers_[tokens + t] + i);
      read_terms[t] = fma(as_key, k, as_query * q);
      grad_g[t] = Vec{};
      Vec spanning = {};
      for (int64_t s = 0; s < t; ++s) {
        const Vec key_link = splat(grad_links_[t][s]),
                  query_link = splat(grad_links_[tokens + t][s]);
        const Vec earlier = load(keys_.k[s] + i), ratio = since[s] *= decay;
        const Vec as_writer = ratio * fma(key_link, k, query_link * q);
        as_key = fma(key_link, ratio * earlier, as_key);
        as_query = fma(query_link, ratio * earlier, as_query);
        grad_k[s] += as_writer;
        spanning = fma(as_writer, earlier, spanning);
        grad_g[s + 1] += spanning;
      }
      const Vec own_link = splat(grad_links_[tokens + t][t]);
      since[t] = splat(1);
      grad_k[t] = fma(own_link, q, as_key);
      store(q_sums[t] + i, load(q_sums[t] + i) + fma(own_link, k, as_query));
    }

    Vec read_later = so_far * load(grad_total_decay_ + i), written_earlier = {};
    for (int64_t t = tokens - 1; t >= 0; --t) {
      read_later += read_terms[t];
      grad_g[t] += read_later;
    }
    for (int64_t t = 0; t < tokens; ++t) {
      const Vec as_writer = since[t] * load(grad_readers_[kWriters + t] + i);
      store(k_sums[t] + i, load(k_sums[t] + i) + (grad_k[t] + as_writer));
      store(grad_g_[t] + i, grad_g[t] + written_earlier);
      written_earlier = fma(as_writer, load(keys_.k[t] + i), written_earlier);
    }
  }
  store_tile(grad_g_.data, grad_g_.stride, tokens, group_.key_size, to);
}

void ChunkBackward::reverse_dots() const {
  if (group_.per_channel) return;
  int64_t i = 0;
  for (; i + 4 * kLanes <= keys_.floats; i += 4 * kLanes) {
    for (int64_t t = 0; t < keys_.tokens; ++t)
      add_dot_terms<4>(keys_, grad_dots_, t, i, grad_keys_);
  }
  for (; i < keys_.floats; i += kLanes) {
    for (int64_t t = 0; t < keys_.tokens; ++t)
      add_dot_terms<1>(keys_, grad_dots_, t, i, grad_keys_);
  }
}

// With n = 1/‖x‖, the gradient of factor·n·x is factor·n·(grad − n²·(grad·x)·x).
void ChunkBackward::finish(Matrix grad_q, Matrix grad_k) const {
  const int64_t first = keys_.first, tokens = keys_.tokens, floats = keys_.floats;
  const int64_t keys = group_.key_size, stride = grad_keys_.stride;
  const Rows x = grad_readers_;  // free by now
  if (group_.normalize) {
    load_tile(group_.k.from(first), tokens, keys, x.data, x.stride);
    load_tile(group_.q.from(first), tokens, keys, x[tokens], x.stride);
  }
  const RowFetch results = {{grad_k, grad_q}, keys};
  for (int64_t r = 0; r < 2 * tokens; ++r) {
    if (r < tokens) results.fetch(first + r);
    float* const grad = grad_keys_[r];
    const float n = keys_.inverse_norms[r], factor = r < tokens ? n : group_.scale * n;
    if (!group_.normalize) {
      scale_row(grad, grad, floats, factor);
      continue;
    }
    const Vec along = splat(-n * n * dot(grad, x[r], floats));
    for (int64_t i = 0; i < floats; i += kLanes)
      store(grad + i, fma(along, load(x[r] + i), load(grad + i)) * factor);
  }
  store_tile(grad_keys_.data, stride, tokens, keys, grad_k.from(first));
  store_tile(grad_keys_[tokens], stride, tokens, keys, grad_q.from(first));
}

}  // namespace cpuops::CPUOPS_ISA
