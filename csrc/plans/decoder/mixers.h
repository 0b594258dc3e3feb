// The halves of a layer that carry information between tokens, and so have a cache.
#pragma once

#include "plans/decoder/step.h"
#include "plans/delta_net.h"

namespace cpuops::decoder {

// A layer's cache, which a step advances in place.
struct Cache {
  // Keys and values, [batch, key_heads, room, size]; or the convolution's and the rule's states.
  Strided first, second;
  // For a delta net that may be rolled back: its convolution's new inputs, and as in DeltaNetCall.
  Matrix conv_inputs = {};
  float* earlier_states = nullptr;
  int64_t recorded_tokens = 0;
};

struct AttentionMixer {
  Projection q, k, v, o;
  Norm q_norm, k_norm;
  int64_t heads, key_heads, size;
  float scale;
  bool is_gated;  // each head of `q` is followed by its gate

  void run(const Step& step, const Cache& cache, const Activations& x, Matrix out) const;
};

struct DeltaMixer {
  Projection qkv, z, a, b, o;
  DeltaNet net;

  // Zeroes the padding in `x`.
  void run(const Step& step, const Cache& cache, const Activations& x, Matrix out) const;
};

}  // namespace cpuops::decoder
