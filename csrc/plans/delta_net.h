// All of Qwen3.5's delta-net layer that lies between its projections: the gates, the convolution,
// the rule and the gated norm.
//
// An item is a key head with its value heads, which takes no value from any other item. Tokens go
// through the rule one at a time, so their bits do not depend on how a sequence is cut into calls.
#pragma once

#include <span>

#include "isa/isa.h"
#include "plans/strided.h"

namespace cpuops {

struct DeltaSequence {
  int64_t tokens;
  Matrix qkv, z, out;  // a row for each token
  Matrix a, b;         // likewise; float32 with a column stride of 1
  Matrix conv_state;   // [taps, channels]
  Strided state;       // [heads, key_size, value_size], float32
  // For a rollback, the states before each of the last tokens, oldest first. Any that are for
  // earlier tokens than these get the first state.
  Strided earlier_states = {};  // [recorded_tokens, heads, key_size, value_size], float32
  int64_t recorded_tokens = 0;
};

struct DeltaNet {
  int64_t key_heads, heads, key_size, value_size, taps;
  Matrix conv_weight;  // [taps, channels]
  Matrix A_log, dt_bias, norm_weight;
  float eps;

  int64_t channels() const { return 2 * key_heads * key_size + heads * value_size; }
  void run(const Isa& isa, std::span<const DeltaSequence> sequences) const;
};

}  // namespace cpuops
