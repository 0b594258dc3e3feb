// Attention's two products over one span of keys.
//
// A few queries read the cache where it lies, and prefetch as they go. Many share a widened square
// of it in L1. Either way the keys go along the lanes for the scores, and each element is summed in
// order, so both give the same bits.
#pragma once

#include "kernels/elements.h"
#include "kernels/matmul.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kSquare = 64;
constexpr int64_t kFewQueries = 12;
constexpr int64_t kRowsAhead = 32;

// A span's keys or values, and the rows that will be read after them.
struct CacheRows {
  Matrix rows, next;
  int64_t count, size;

  bool suit(int64_t queries) const {
    return queries <= kFewQueries && rows.column_stride == 1 && size % kLanes == 0;
  }
  CPUOPS_INLINE_MEMBER Matrix ahead_of(int64_t row) const {
    const int64_t ahead = row + kRowsAhead, padded = round_up(count, kLineFloats);
    return ahead < padded ? rows.from(ahead) : next.from(ahead - padded);
  }
};

template <class T>
CPUOPS_INLINE Vec read(const T* row, int64_t column, const void* ahead, int64_t ahead_bytes) {
  if (column * sizeof(T) % 64 == 0) prefetch(ahead, ahead_bytes + column * sizeof(T));
  return load(row + column);
}

template <class T>
void score_few(CacheRows keys, int64_t queries, Rows q, Rows scores) {
  for (int64_t first = 0; first < keys.count; first += kLanes) {
    const Matrix ahead = keys.ahead_of(first);
    const int64_t last = lesser(kLanes, keys.count - first) - 1, stride = keys.rows.row_stride;
    for (int64_t d = 0; d < keys.size; d += kLanes) {
      Vec block[kLanes];
      const T* row = static_cast<const T*>(keys.rows.from(first).data);
      CPUOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = read(row, d, ahead.data, i * stride * sizeof(T));
        row += i < last ? stride : 0;
      }
      riffle<kLaneBits>(block);
      for (int64_t query = 0; query < queries; ++query) {
        Vec sum = d > 0 ? load(scores[query] + first) : Vec{};
        CPUOPS_UNROLL
        for (int i = 0; i < kLanes; ++i) sum = fma(splat(q[query][d + i]), block[i], sum);
        store(scores[query] + first, sum);
      }
    }
  }
}

template <class T, int Height, int Width>
CPUOPS_INLINE void mix_tile(CacheRows values, int64_t first, int64_t column, Rows weights,
                            Rows out) {
  Vec sums[Height][Width];
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v)
      sums[r][v] = first > 0 ? load(out[r] + column + v * kLanes) : Vec{};
  }
  const T* const rows = static_cast<const T*>(values.rows.from(first, column).data);
  const void* const ahead = values.ahead_of(first).from(0, column).data;
  const int64_t count = lesser(kLineFloats, values.count - first), stride = values.rows.row_stride;
  for (int64_t i = 0; i < count; ++i) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Vec value =
          in_register(read(rows + i * stride, v * kLanes, ahead, i * stride * sizeof(T)));
      CPUOPS_UNROLL
      for (int r = 0; r < Height; ++r)
        sums[r][v] = fma(splat(weights[r][first + i]), value, sums[r][v]);
    }
  }
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) store(out[r] + column + v * kLanes, sums[r][v]);
  }
}

template <class T, int Height = 4>
void mix_few(const CacheRows& values, int64_t first, int64_t queries, Rows weights, Rows out) {
  for (; queries >= Height;
       queries -= Height, weights = weights.from(Height), out = out.from(Height)) {
    int64_t column = 0;
    for (; column + kTileColumns <= values.size; column += kTileColumns)
      mix_tile<T, Height, kTileVectors>(values, first, column, weights, out);
    for (; column < values.size; column += kLanes)
      mix_tile<T, Height, 1>(values, first, column, weights, out);
  }
  if constexpr (Height > 1) {
    if (queries > 0) mix_few<T, Height - 1>(values, first, queries, weights, out);
  }
}

CPUOPS_INLINE void add_product(const Product& product, bool has_begun, Rows sums) {
  has_begun ? multiply_add(product, nullptr, sums, sums) : multiply(product, sums);
}

// scores[queries, keys] = q·keysᵀ
void score(CacheRows keys, int64_t queries, Rows q, Rows scores, Rows square) {
  if (keys.suit(queries))
    return with_element(keys.rows.dtype,
                        [&]<class T>(T) { score_few<T>(keys, queries, q, scores); });
  for (int64_t k = 0; k < keys.count; k += kSquare) {
    for (int64_t d = 0; d < keys.size; d += kSquare) {
      const int64_t count = lesser(kSquare, keys.count - k), depth = lesser(kSquare, keys.size - d);
      load_tile(keys.rows.from(k, d).transposed(), depth, count, square.data, square.stride);
      add_product({queries, whole_vectors(count), depth, {q.data + d, q.stride, 1}, square}, d > 0,
                  {scores.data + k, scores.stride});
    }
  }
}

// out[queries, size] = weights·values
void mix(CacheRows values, int64_t queries, Rows weights, Rows out, Rows square) {
  if (values.suit(queries)) {
    return with_element(values.rows.dtype, [&]<class T>(T) {
      for (int64_t first = 0; first < values.count; first += kLineFloats)
        mix_few<T>(values, first, queries, weights, out);
    });
  }
  for (int64_t k = 0; k < values.count; k += kSquare) {
    for (int64_t c = 0; c < values.size; c += kSquare) {
      const int64_t count = lesser(kSquare, values.count - k),
                    columns = lesser(kSquare, values.size - c);
      load_tile(values.rows.from(k, c), count, columns, square.data, square.stride);
      add_product(
          {queries, whole_vectors(columns), count, {weights.data + k, weights.stride, 1}, square},
          k > 0, {out.data + c, out.stride});
    }
  }
}

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
