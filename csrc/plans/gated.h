// down(activation(gate(x), up(x))) for one set of layers or for many, in two parallel regions. The
// hidden values stay in float32 until they are quantized for the down projection.
#pragma once

#include <span>

#include "plans/operand.h"

namespace cpuops::linear {

struct GatedLayers {
  Layer gate, up, down;
  bool has_up = true;  // If not, this is the plain MLP down(activation(gate(x))).
};

// The layers that give some rows of the result.
struct Branch {
  const GatedLayers* layers;
  Range rows;
};

// Row r of `out` is for row sources[r] of `x`, or for row r if there are no `sources`. The branches
// have one shape, take their inputs alike, and their rows follow one another.
void run_gated(const Operand& x, const int64_t* sources, std::span<const Branch> branches,
               const Activation& activation, Rotation down_rotation, Matrix out);

}  // namespace cpuops::linear
