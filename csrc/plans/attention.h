// Causal attention of the newest tokens to a cache that already holds them.
#pragma once

#include "isa/isa.h"
#include "plans/strided.h"

namespace cpuops {

struct Attention {
  int64_t batch, heads, key_heads, tokens, positions, key_size, value_size;
  float scale;
  Strided q, gate;        // [batch, heads, tokens, size]; the gate may be absent
  Strided keys, values;   // [batch, key_heads, positions, size]
  const int64_t* starts;  // each row's first position that is not padding; may be null

  void run(const Isa& isa, Strided out) const;
};

}  // namespace cpuops
