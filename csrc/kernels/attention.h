// Causal softmax attention for the query heads that share one key head.
//
// Note [Spans of keys]
// Keys are taken in spans at fixed positions. Each span has a softmax of its own, a summary, and
// the summaries are folded in order. So a query's bits depend neither on the queries beside it nor
// on whether one thread or many went through its keys.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

constexpr int64_t kSpanKeys = 256;
constexpr int64_t kMostQueries = 96;  // that gain from sharing a pass over the keys

// The first token's [heads, size], and the elements from one token to the next.
struct TokenHeads {
  Matrix first;
  int64_t token_stride;

  CPUOPS_SHARED Matrix of(int64_t token) const {
    Matrix heads = first;
    if (first.data)
      heads.data = static_cast<char*>(first.data) + token * token_stride * size_of(first.dtype);
    return heads;
  }
};

struct AttentionTile {
  int64_t tokens, heads, key_size, value_size;
  int64_t first_sees;  // keys, or under 1 for padding; each later token sees one more
  float scale;
  TokenHeads q, out;
  TokenHeads gate;      // its sigmoid multiplies the result; may be absent
  Matrix keys, values;  // a row for each position

  CPUOPS_SHARED int64_t queries() const { return tokens * heads; }
  CPUOPS_SHARED int64_t last_sees() const { return first_sees + tokens - 1; }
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
