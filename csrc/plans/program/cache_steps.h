// The steps that carry information between tokens. `cache` counts in a part's caches of their kind.
#pragma once

#include "plans/delta_net.h"
#include "plans/program/run.h"

namespace cpuops::program {

struct Store {
  static constexpr bool kTakesAllRows = true;
  Columns keys, values;
  int64_t cache;

  double row_time() const { return 0.5 * (keys.width + values.width); }
  void run(const Run& run, Range rows) const;
};

// Padding has no rows for a `Store` to write, so this gives it zeros in every layer.
void clear_padding(const Run& run);

struct Attend {
  Columns queries;
  int64_t heads, cache;
  // As in Attention:
  float scale;
  int64_t window;
  float softcap;
  Matrix sinks;
  bool is_causal;
  Columns out;

  void run(const Run& run) const;
};

// Of each sequence to its own rows, with no cache.
struct SelfAttend {
  static constexpr bool kTakesAllRows = true;
  Columns queries, keys, values;
  int64_t heads, key_heads;
  float scale;
  bool is_causal, is_masked;
  Columns out;

  void run(const Run& run) const;
};

struct Delta {
  static constexpr bool kTakesAllRows = true;
  Columns qkv, z, a, b;
  DeltaNet net;
  int64_t cache;
  Columns out;

  void run(const Run& run) const;
};

}  // namespace cpuops::program
