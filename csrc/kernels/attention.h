// Softmax attention for the query heads that share one key head.
//
// Note [Spans of keys]
// Keys are taken in spans at fixed positions. Each span has a softmax of its own, a summary, and
// the summaries are folded in order. So a query's bits depend neither on the queries beside it nor
// on whether one thread or many went through its keys. A window leaves the spans where they are,
// and keys that it hides from a whole tile are never read.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

constexpr int64_t kSpanKeys = 256;

// The first token's [heads, size], and the elements from one token to the next.
struct TokenHeads {
  Matrix first;
  int64_t token_stride;

  // The [tokens, size] of one head.
  CPUOPS_SHARED Matrix across(int64_t head) const {
    return {first.from(head).data, first.dtype, token_stride, first.column_stride};
  }
};

// A byte for each key, side by side, which is zero if the key is hidden. An absent mask has null
// `data`.
struct MaskRows {
  const uint8_t* data;
  int64_t token_stride, head_stride;

  CPUOPS_SHARED const uint8_t* of(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct AttentionTile {
  int64_t tokens, heads, key_size, value_size;
  // The first token sees the keys from `first_begin` up to `first_end`, and each later token those
  // one further on, as far as they lie between 0 and `positions`.
  int64_t positions, first_begin, first_end;
  float scale;
  float softcap;  // scores become softcap·tanh(score / softcap), unless it is 0
  TokenHeads q, out;
  TokenHeads gate;      // its sigmoid multiplies the result; may be absent
  Matrix keys, values;  // a row for each position
  MaskRows mask;        // hides some of the keys that a token sees
  Matrix
      sinks;  // a row with each head's score for one more key, whose value is zero; may be absent

  CPUOPS_SHARED int64_t queries() const { return tokens * heads; }
  CPUOPS_SHARED int64_t begin(int64_t token) const { return within_keys(first_begin + token); }
  CPUOPS_SHARED int64_t end(int64_t token) const { return within_keys(first_end + token); }
  CPUOPS_SHARED int64_t within_keys(int64_t position) const {
    return position < 0 ? 0 : position < positions ? position : positions;
  }
  // The spans in which some token sees a key.
  CPUOPS_SHARED int64_t first_span() const { return begin(0) / kSpanKeys; }
  CPUOPS_SHARED int64_t end_span() const { return ceil_div(end(tokens - 1), kSpanKeys); }
  // Of one query: its weighted values, then a line with its largest score and its total weight.
  CPUOPS_SHARED int64_t summary_floats() const {
    return round_up(value_size, kLineFloats) + kLineFloats;
  }
};

struct AttentionKernels {
  double (*key_time)(int64_t queries, int64_t sizes);  // rough nanoseconds; sizes is K + V
  int64_t (*scratch_floats)(const AttentionTile&);
  // Writes each query's summary of the spans from `first` up to `last`. None is before the tile's
  // first.
  void (*summarize)(const AttentionTile&, int64_t first, int64_t last, float* summaries,
                    float* scratch);
  // Folds `count` sets of summaries into the first, and writes the results. A query that saw no
  // key gives zeros.
  void (*finish)(const AttentionTile&, float* summaries, int64_t count, float* scratch);
};

}  // namespace cpuops
