#include "autodiff.h"
#include "checks.h"

namespace cpuops::test {
namespace {

void check_cells(const Isa& isa, bool is_lstm, int64_t width, const Elements& sums) {
  start_case("%s of %ld cells", is_lstm ? "LSTM" : "GRU", width);
  const int64_t count = is_lstm ? 4 : 3, room = width + kLineFloats;
  const Tensor of_input({}, 1, count * width + kLineFloats, sums);
  const Tensor of_hidden({}, 1, of_input.columns, uniform(-2, 2));
  const Tensor before({}, 1, room, uniform(-3, 3));
  const Tensor grad_hidden({}, 1, room, uniform(-1, 1)), grad_state({}, 1, room, uniform(-1, 1));

  tape.clear();
  Grid inputs(of_input), hiddens(of_hidden), old(before), next(1, room), emitted(1, room);
  for (int64_t i = 0; i < width; ++i) {
    const auto gate = [&](int64_t g) {
      return inputs(0, g * width + i) + hiddens(0, g * width + i);
    };
    const Number keep = sigmoid(gate(1));
    if (is_lstm) {
      next(0, i) = keep * old(0, i) + sigmoid(gate(0)) * tanh(gate(2));
      emitted(0, i) = sigmoid(gate(3)) * tanh(next(0, i));
    } else {
      const Number recalled = sigmoid(gate(0)) * hiddens(0, 2 * width + i);
      const Number fresh = tanh(inputs(0, 2 * width + i) + recalled);
      emitted(0, i) = next(0, i) = keep * old(0, i) + (1 - keep) * fresh;
    }
  }
  next.add_gradients(grad_state);
  emitted.add_gradients(grad_hidden);
  tape.backpropagate();

  const auto expect_cells = [&](const char* name, const Tensor& found, const Elements& expected) {
    expect_close(name, found, ignoring_padding(found, width, expected), {.absolute = 3e-6});
  };
  const CellKernels& kernels = is_lstm ? isa.recurrent.lstm : isa.recurrent.gru;
  const Gates gates = {of_input.floats(), of_hidden.floats(), width};
  Tensor state({}, 1, room), hidden({}, 1, room), carried({}, 1, room);
  state.fill(std::cref(before));
  kernels.forward(gates, state.floats(), is_lstm ? hidden.floats() : state.floats());
  expect_cells("state", state, next.values());
  if (is_lstm) expect_cells("hidden", hidden, emitted.values());

  const Tensor grad_input({}, count, room), grad_sums({}, count, room);
  carried.fill(std::cref(grad_state));
  kernels.backward(
      gates, before.floats(),
      {grad_hidden.floats(), carried.floats(), grad_input.floats(), grad_sums.floats(), room});
  const auto by_gate = [&](Elements row) {
    return [=](int64_t g, int64_t i) { return row(0, g * width + i); };
  };
  expect_cells("carried", carried, old.gradients());
  expect_cells("grad of the input's product", grad_input, by_gate(inputs.gradients()));
  expect_cells("grad of the state's product", grad_sums, by_gate(hiddens.gradients()));
}

}  // namespace

void check_recurrent(const Isa& isa) {
  const auto extreme = [](int64_t, int64_t) {
    const double values[] = {1e30, -1e30, 200, -200, 90, -90, 0.5, 0};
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
