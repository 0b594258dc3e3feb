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

// Rough nanoseconds for one gate of one cell.
constexpr double kGateTime = 0.6;

struct RecurrentKernels {
  void (*lstm)(Gates, float* cell, float* hidden);  // updates `cell`, and writes `hidden`
  void (*gru)(Gates, float* hidden);                // updates `hidden`
};

}  // namespace cpuops
