// The halves of a layer that take each token by itself.
#pragma once

#include <optional>
#include <vector>

#include "plans/decoder/step.h"
#include "plans/gated.h"

namespace cpuops::decoder {

struct GatedMlp {
  Projection gate, up, down;
  Activation activation;

  void run(const Step& step, Matrix x, int64_t rows, Matrix out) const;
};

// Routing is a softmax over all the experts, of which a token takes the `top_k`.
struct Mixture {
  Projection router;
  int64_t top_k;
  bool renormalizes;
  std::vector<linear::GatedLayers> experts;
  Activation activation;
  linear::Precision precision;

  // Added to every token, by the sigmoid of `gate`.
  struct Shared {
    GatedMlp mlp;
    Projection gate;
  };
  std::optional<Shared> shared;

  void run(const Step& step, Matrix x, int64_t rows, const Activations& out) const;
};

}  // namespace cpuops::decoder
