// Attention: causal, of the newest tokens to a cache that already holds them, or under a mask.
#pragma once

#include <span>

#include "isa/isa.h"
#include "plans/strided.h"

namespace cpuops {

struct Attention {
  int64_t batch, heads, key_heads, tokens, positions, key_size, value_size;
  float scale;
  Strided q, gate;        // [batch, heads, tokens, size]; the gate may be absent
  Strided keys, values;   // [batch, key_heads, positions, size]
  const int64_t* starts;  // each row's first position that is not padding; may be null
  bool is_causal = true;
  // [batch, heads, tokens, positions], as `MaskRows` has it; may be null.
  const uint8_t* mask = nullptr;
  std::array<int64_t, 3> mask_strides = {};
  // A token sees no key this far from its own position, or further, unless it is 0. Keys that no
  // token sees need not be in memory.
  int64_t window = 0;
  float softcap = 0;  // as in AttentionTile
  Matrix sinks = {};  // likewise
  Strided out = {};   // [batch, heads, tokens, size]
};

// All of the calls in one parallel region.
void attend(const Isa& isa, std::span<const Attention> calls);

}  // namespace cpuops
