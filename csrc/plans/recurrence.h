// The steps of one layer and direction of an LSTM or a GRU, given the products with its inputs.
#pragma once

#include <optional>
#include <vector>

#include "plans/partition.h"
#include "plans/projection.h"

namespace cpuops {

// A row for each token, and the states of each sequence. A GRU has no `cell`.
struct RecurrentValues {
  Matrix tokens, hidden, cell;
};

struct Recurrence {
  const Isa& isa;
  bool is_lstm;
  Projection gates;                     // of the hidden state
  std::optional<Projection> narrowing;  // from an LSTM's cells to its hidden state
  int64_t batch;
  // The tokens of each step, which are those of the first sequences. The others keep their states.
  std::vector<Range> steps;

  int64_t gate_count() const { return is_lstm ? 4 : 3; }
  int64_t cells() const { return gates.outputs() / gate_count(); }
  const CellKernels& kernels() const { return is_lstm ? isa.recurrent.lstm : isa.recurrent.gru; }

  void forward(const RecurrentValues& in, const RecurrentValues& out) const;
  // It runs the steps again, and keeps their products. `grad_in.tokens` is contiguous.
  void backward(const RecurrentValues& in, const RecurrentValues& grad_out,
                const RecurrentValues& grad_in, Matrix grad_bias) const;
};

}  // namespace cpuops
