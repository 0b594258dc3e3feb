// A routed mixture of gated MLPs. A token's result depends on no other token.
#pragma once

#include <vector>

#include "plans/gated.h"

namespace cpuops::linear {

// Each token's experts, which are in range, and their weights: both [tokens, top_k].
struct Routing {
  int64_t tokens, top_k;
  const int64_t* experts;
  const float* weights;
};

struct Experts {
  const Isa& isa;
  // By number. Those that the routing does not name may be null.
  std::span<const GatedLayers* const> layers;
  int64_t inputs, outputs;
  Activation activation;
  Precision precision;

  // out[t] = Σ weight·expert(x[t]), summed in the routing's order.
  void forward(Matrix x, const Routing& routing, Matrix out) const;
  void backward(Matrix x, const Routing& routing, Matrix grad_out, Matrix grad_x,
                float* grad_weights) const;
};

}  // namespace cpuops::linear
