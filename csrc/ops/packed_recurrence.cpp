#include <torch/library.h>

#include <algorithm>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/recurrence.h"

namespace cpuops::linear {
namespace {

// The tokens of each step, as rows of `x`.
std::vector<Range> checked_steps(Required x, at::OptionalIntArrayRef batch_sizes, int64_t batch) {
  std::vector<Range> steps;
  if (!batch_sizes) {
    check_rank("x", x, 3, "[T, B, gates]");
    check_shape("x", x, {x.size(0), batch, x.size(2)}, "[T, B, gates]");
    steps.reserve(batch ? x.size(0) : 0);
    for (int64_t t = 0; batch && t < x.size(0); ++t) steps.push_back({t * batch, (t + 1) * batch});
    return steps;
  }
  check_rank("x", x, 2, "[tokens, gates]");
  int64_t tokens = 0, most = batch;
  for (const int64_t rows : *batch_sizes) {
    TORCH_CHECK_VALUE(0 <= rows && rows <= most, "batch_sizes must fall from at most the ", batch,
                      " rows of hidden to at least 0, got ", rows, " after ", most);
    steps.push_back({tokens, tokens + rows});
    tokens += most = rows;
  }
  TORCH_CHECK_VALUE(tokens == x.size(0), "batch_sizes must add up to the ", x.size(0),
                    " rows of x, got ", tokens);
  return steps;
}

// A plan, with the memory that it reads.
class CheckedRecurrence : public Recurrence {
 public:
  CheckedRecurrence(Required x, Required hidden, Optional cell, Required data, Name format,
                    Optional bias, Optional projection_data, Name projection_format,
                    at::OptionalIntArrayRef batch_sizes, bool reverse, Name activations)
      : Recurrence{active_isa(), cell.has_value(), {}, {}, 0, {}} {
    check_float("x", x);
    check_float("hidden", hidden);
    check_rank("hidden", hidden, 2, "[B, P]");
    batch = hidden.size(0);
    const int64_t width = hidden.size(1);
    if (cell) {
      check_float("cell", *cell);
      check_rank("cell", *cell, 2, "[B, H]");
      check_shape("cell", *cell, {batch, projection_data ? cell->size(1) : width}, "[B, H]");
    }
    TORCH_CHECK_VALUE(cell || !projection_data, "projection_data is for an LSTM, but cell is None");
    const int64_t cells = cell ? cell->size(1) : width;
    TORCH_CHECK_VALUE(width > 0 && cells > 0, "hidden and cell must have at least one feature");
    steps = checked_steps(x, batch_sizes, batch);
    if (reverse) std::ranges::reverse(steps);
    TORCH_CHECK_VALUE(x.size(-1) % gate_count() == 0 && x.size(-1) / gate_count() == cells,
                      "x must have ", gate_count(), " gates of ", cells,
                      " features in its last axis, got ", x.sizes());

    gates = {gates_.emplace(data, format, x.size(-1), bias), checked_precision(activations)};
    TORCH_CHECK_VALUE(gates.inputs() == width, "hidden must have the ", gates.inputs(),
                      " features that data takes, got ", hidden.sizes());
    if (!projection_data) return;
    narrowing = {narrowing_.emplace(*projection_data, projection_format, width), gates.precision};
    TORCH_CHECK_VALUE(narrowing->inputs() == cells, "cell must have the ", narrowing->inputs(),
                      " features that projection_data takes, got ", cell->sizes());
  }

  RecurrentValues values(const RowMajor& tokens, Required hidden, Required cell) const {
    return {tokens.matrix, View(hidden).matrix(0, 1), is_lstm ? View(cell).matrix(0, 1) : Matrix{}};
  }

 private:
  std::optional<CheckedLayer> gates_, narrowing_;
};

std::tuple<Tensor, Tensor, Tensor> packed_recurrence(Required x, Required hidden, Optional cell,
                                                     Required data, Name format, Optional bias,
                                                     Optional projection_data,
                                                     Name projection_format,
                                                     at::OptionalIntArrayRef batch_sizes,
                                                     bool reverse, Name activations) {
  const CheckedRecurrence plan(x, hidden, cell, data, format, bias, projection_data,
                               projection_format, batch_sizes, reverse, activations);
  const Tensor out = new_tensor(with_last_axis(x, hidden.size(1)), x.scalar_type());
  const Tensor last_hidden = new_like(hidden);
  const Tensor last_cell =
      cell ? new_like(*cell) : new_tensor({plan.batch, 0}, hidden.scalar_type());
  const RowMajor inputs(x), outputs(out);
  plan.forward(plan.values(inputs, hidden, or_undefined(cell)),
               plan.values(outputs, last_hidden, last_cell));
  return {out, last_hidden, last_cell};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> packed_recurrence_backward(
    Required grad, Required grad_final_state, Required grad_final_cell, Required x, Required hidden,
    Optional cell, Required data, Name format, Optional bias, Optional projection_data,
    Name projection_format, at::OptionalIntArrayRef batch_sizes, bool reverse, Name activations) {
  const CheckedRecurrence plan(x, hidden, cell, data, format, bias, projection_data,
                               projection_format, batch_sizes, reverse, activations);
  check_float("grad", grad);
  check_shape("grad", grad, with_last_axis(x, hidden.size(1)), "[..., P]");
  check_float("grad_final_state", grad_final_state);
  check_shape("grad_final_state", grad_final_state, hidden.sizes(), "[B, P]");
  check_float("grad_final_cell", grad_final_cell);
  check_shape("grad_final_cell", grad_final_cell, {plan.batch, cell ? plan.cells() : 0}, "[B, H]");

  const Tensor grad_x = new_like(x), grad_hidden = new_like(hidden);
  const Tensor grad_cell = new_gradient(or_undefined(cell));
  const Tensor grad_bias = new_gradient(or_undefined(bias));
  const RowMajor inputs(x), given(grad), wanted(grad_x);
  plan.backward(plan.values(inputs, hidden, or_undefined(cell)),
                plan.values(given, grad_final_state, grad_final_cell),
                plan.values(wanted, grad_hidden, grad_cell), bias ? row_of(grad_bias) : Matrix{});
  return {grad_x, grad_hidden, grad_cell, grad_bias};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_recurrence", TORCH_FN(packed_recurrence));
  m.impl("packed_recurrence_backward", TORCH_FN(packed_recurrence_backward));
}

}  // namespace cpuops::linear
