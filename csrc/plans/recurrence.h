// The steps of one layer and direction of an LSTM or a GRU, given the products with its inputs.
#pragma once

#include <span>

#include "plans/partition.h"
#include "plans/projection.h"

namespace cpuops {

// One time step of the first `rows` sequences. The others keep their states.
struct RecurrentStep {
  int64_t rows;
  Matrix x, out;
};

// A GRU has no `cell`.
struct RecurrentStates {
  Matrix hidden, cell;
};

struct Recurrence {
  const Isa& isa;
  bool is_lstm;
  const Projection& gates;      // of the hidden state
  const Projection* narrowing;  // from an LSTM's cells to its hidden state, or null

  int64_t cells() const { return gates.outputs() / (is_lstm ? 4 : 3); }

  void run(std::span<const RecurrentStep> steps, int64_t batch, RecurrentStates initial,
           RecurrentStates final) const;
};

}  // namespace cpuops
