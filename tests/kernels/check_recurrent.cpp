#include "checks.h"

namespace cpuops::test {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

void check_cells(const Isa& isa, bool is_lstm, int64_t width, const Elements& sums) {
  start_case("%s of %ld cells", is_lstm ? "LSTM" : "GRU", width);
  const int64_t room = width + kLineFloats, gate_room = (is_lstm ? 4 : 3) * width + kLineFloats;
  const Tensor of_input({}, 1, gate_room, sums), of_hidden({}, 1, gate_room, uniform(-2, 2));
  const Tensor before({}, 1, room, uniform(-3, 3));
  Tensor state({}, 1, room), hidden({}, 1, room);
  state.fill(std::cref(before));
  hidden.fill(zeros);
  const Gates gates = {of_input.floats(), of_hidden.floats(), width};
  const auto gate = [&](int64_t index, int64_t i) {
    return of_input(0, index * width + i) + of_hidden(0, index * width + i);
  };
  const auto next = [&](int64_t, int64_t i) {
    const double kept = logistic(gate(1, i));
    if (is_lstm) return kept * before(0, i) + logistic(gate(0, i)) * std::tanh(gate(2, i));
    const double recalled = logistic(gate(0, i)) * of_hidden(0, 2 * width + i);
    return kept * before(0, i) + (1 - kept) * std::tanh(of_input(0, 2 * width + i) + recalled);
  };
  const auto emitted = [&](int64_t, int64_t i) {
    return logistic(gate(3, i)) * std::tanh(next(0, i));
  };

  is_lstm ? isa.recurrent.lstm(gates, state.floats(), hidden.floats())
          : isa.recurrent.gru(gates, state.floats());
  const Tolerance tolerance = {.absolute = 2e-6};
  expect_close("state", state, ignoring_padding(state, width, next), tolerance);
  if (is_lstm) expect_close("hidden", hidden, ignoring_padding(hidden, width, emitted), tolerance);
}

}  // namespace

void check_recurrent(const Isa& isa) {
  const auto extreme = [](int64_t, int64_t) {
    const double values[] = {INFINITY, -INFINITY, 1e30, -1e30, 90, -90, 0.5, NAN};
    return values[random_below(8)];
  };
  for (bool is_lstm : {true, false}) {
    for (int64_t width : {1, 7, 16, 33, 150}) {
      check_cells(isa, is_lstm, width, uniform(-12, 12));
      check_cells(isa, is_lstm, width, extreme);
    }
  }
}

}  // namespace cpuops::test
