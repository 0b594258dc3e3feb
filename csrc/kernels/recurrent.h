// One step of an LSTM's or a GRU's cells, for one sequence, with the gates in torch's order.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

// A gate is the sum of a product with the input and one with the hidden state. Each product has
// its gates side by side. Whole vectors are read and written, so every row needs kLineFloats spare.
struct Gates {
  const float *of_input, *of_hidden;
  int64_t width;
};

// `carried` passes from step to step beside the product: all of an LSTM's cell's gradient, and a
// part of a GRU's hidden state's.
struct GateGradients {
  const float* hidden;          // given
  float* carried;               // updated
  float *of_input, *of_hidden;  // written, with the gates `stride` apart
  int64_t stride;
};

// Rough nanoseconds for one gate of one cell.
constexpr double kGateTime = 0.6;

struct CellKernels {
  // Updates `state`, which is an LSTM's cell and a GRU's `hidden` itself.
  void (*forward)(Gates, float* state, float* hidden);
  void (*backward)(Gates, const float* state_before, const GateGradients&);
};

struct RecurrentKernels {
  CellKernels lstm, gru;
};

}  // namespace cpuops
