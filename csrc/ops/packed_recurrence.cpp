#include <torch/library.h>

#include <algorithm>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/recurrence.h"

namespace cpuops::linear {
namespace {

void check_steps(Required x, at::OptionalIntArrayRef batch_sizes, int64_t batch) {
  if (!batch_sizes) {
    check_rank("x", x, 3, "[T, B, gates]");
    return check_shape("x", x, {x.size(0), batch, x.size(2)}, "[T, B, gates]");
  }
  check_rank("x", x, 2, "[tokens, gates]");
  int64_t tokens = 0, most = batch;
  for (const int64_t rows : *batch_sizes) {
    TORCH_CHECK_VALUE(0 <= rows && rows <= most, "batch_sizes must fall from at most the ", batch,
                      " rows of hidden to at least 0, got ", rows, " after ", most);
    tokens += most = rows;
  }
  TORCH_CHECK_VALUE(tokens == x.size(0), "batch_sizes must add up to the ", x.size(0),
                    " rows of x, got ", tokens);
}

std::vector<RecurrentStep> steps_of(Required x, Required out, at::OptionalIntArrayRef batch_sizes) {
  const View inputs(x), results(out);
  std::vector<RecurrentStep> steps;
  if (out.numel() == 0) return steps;
  steps.reserve(batch_sizes ? batch_sizes->size() : x.size(0));
  if (!batch_sizes) {
    for (int64_t t = 0; t < x.size(0); ++t)
      steps.push_back({x.size(1), inputs.matrix(1, 2, {t}), results.matrix(1, 2, {t})});
    return steps;
  }
  int64_t first = 0;
  for (const int64_t rows : *batch_sizes) {
    steps.push_back({rows, inputs.matrix(0, 1, {first}), results.matrix(0, 1, {first})});
    first += rows;
  }
  return steps;
}

std::tuple<Tensor, Tensor, Tensor> packed_recurrence(Required x, Required hidden, Optional cell,
                                                     Required data, Name format, Optional bias,
                                                     Optional projection_data,
                                                     Name projection_format,
                                                     at::OptionalIntArrayRef batch_sizes,
                                                     bool reverse, Name activations) {
  check_float("x", x);
  check_float("hidden", hidden);
  check_rank("hidden", hidden, 2, "[B, P]");
  const int64_t batch = hidden.size(0), width = hidden.size(1);
  check_steps(x, batch_sizes, batch);
  if (cell) {
    check_float("cell", *cell);
    check_rank("cell", *cell, 2, "[B, H]");
    check_shape("cell", *cell, {batch, projection_data ? cell->size(1) : width}, "[B, H]");
  }
  TORCH_CHECK_VALUE(cell || !projection_data, "projection_data is for an LSTM, but cell is None");
  const int64_t cells = cell ? cell->size(1) : width, count = cell ? 4 : 3;
  TORCH_CHECK_VALUE(width > 0 && cells > 0, "hidden and cell must have at least one feature");
  TORCH_CHECK_VALUE(x.size(-1) % count == 0 && x.size(-1) / count == cells, "x must have ", count,
                    " gates of ", cells, " features in its last axis, got ", x.sizes());

  const Precision precision = checked_precision(activations);
  const CheckedLayer gate_layer(data, format, x.size(-1), bias);
  TORCH_CHECK_VALUE(gate_layer.inputs() == width, "hidden must have the ", gate_layer.inputs(),
                    " features that data takes, got ", hidden.sizes());
  std::optional<CheckedLayer> narrowing_layer;
  if (projection_data) {
    narrowing_layer.emplace(*projection_data, projection_format, width);
    TORCH_CHECK_VALUE(narrowing_layer->inputs() == cells, "cell must have the ",
                      narrowing_layer->inputs(), " features that projection_data takes, got ",
                      cell->sizes());
  }
  const Projection gates = {gate_layer, precision};
  const Projection narrowing = narrowing_layer ? Projection{*narrowing_layer, precision} : gates;

  const Tensor out = new_tensor(with_last_axis(x, width), x.scalar_type());
  const Tensor last_hidden = new_like(hidden);
  const Tensor last_cell = cell ? new_like(*cell) : new_tensor({batch, 0}, hidden.scalar_type());
  std::vector<RecurrentStep> steps = steps_of(x, out, batch_sizes);
  if (reverse) std::ranges::reverse(steps);
  const auto rows_of = [](const Tensor& states) { return View(states).matrix(0, 1); };
  Recurrence{active_isa(), cell.has_value(), gates, narrowing_layer ? &narrowing : nullptr}.run(
      steps, batch, {rows_of(hidden), rows_of(or_undefined(cell))},
      {rows_of(last_hidden), rows_of(last_cell)});
  return {out, last_hidden, last_cell};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("packed_recurrence", TORCH_FN(packed_recurrence)); }

}  // namespace cpuops::linear
