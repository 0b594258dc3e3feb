// Softmax attention for the query heads that share one key head.
//
// Note [Spans of keys]
// Keys are taken in spans at fixed positions. Each span has a softmax of its own, a summary, and
// the summaries are folded in order. So a query's bits depend neither on the queries beside it nor
// on whether one thread or many went through its keys.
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
  int64_t first_sees;  // keys, or under 1 for padding
  bool is_causal;      // each later token sees one more key
  float scale;
  TokenHeads q, out;
  TokenHeads gate;      // its sigmoid multiplies the result; may be absent
  Matrix keys, values;  // a row for each position
  MaskRows mask;        // hides some of the keys that a token sees

  CPUOPS_SHARED int64_t queries() const { return tokens * heads; }
  CPUOPS_SHARED int64_t sees(int64_t token) const { return first_sees + is_causal * token; }
  CPUOPS_SHARED int64_t last_sees() const { return sees(tokens - 1); }
  CPUOPS_SHARED int64_t spans() const {
    return last_sees() > 0 ? ceil_div(last_sees(), kSpanKeys) : 0;
  }
  // Of one query: its weighted values, then a line with its largest score and its total weight.
  CPUOPS_SHARED int64_t summary_floats() const {
    return round_up(value_size, kLineFloats) + kLineFloats;
  }
};

struct AttentionKernels {
  double (*key_time)(int64_t queries, int64_t sizes);  // rough nanoseconds; sizes is K + V
  int64_t (*scratch_floats)(const AttentionTile&);
  // Writes each query's summary of the spans from `first` up to `last`.
  void (*summarize)(const AttentionTile&, int64_t first, int64_t last, float* summaries,
                    float* scratch);
  // Folds `count` sets of summaries into the first, and writes the results. A query that saw no
  // key gives zeros.
  void (*finish)(const AttentionTile&, float* summaries, int64_t count, float* scratch);
};

}  // namespace cpuops
