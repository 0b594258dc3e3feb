// A run of a causal language model's layers, and perhaps its head, as one team's program.
//
// A token's bits depend only on the tokens before it: not on the threads, the batch, its padding
// or how the sequence was cut into steps. Whoever fills this in has checked it, and owns the
// memory.
#pragma once

#include <span>
#include <variant>

#include "plans/decoder/feed_forward.h"
#include "plans/decoder/mixers.h"

namespace cpuops::decoder {

struct Layer {
  Norm mixer_norm;
  std::variant<AttentionMixer, DeltaMixer> mixer;
  Norm feed_forward_norm;
  std::variant<GatedMlp, Mixture> feed_forward;
};

struct Head {
  Norm norm;
  Projection logits;
};

struct Decoder {
  int64_t width;
  std::vector<Layer> layers;
  std::optional<Head> head;

  // Takes the step's rows of `x` through the layers, each with its cache. `out` gets the logits,
  // or without a head the hidden states, of the last `kept` tokens of each sequence. Returns the
  // number of waits.
  int64_t run(const Step& step, std::span<const Cache> caches, Matrix x, int64_t kept,
              Matrix out) const;
};

}  // namespace cpuops::decoder
