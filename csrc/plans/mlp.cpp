#include "plans/mlp.h"

#include "plans/product.h"
#include "plans/projection.h"
#include "plans/rows.h"

namespace cpuops::linear {

void Mlp::forward(Matrix x, int64_t all_rows, Matrix out) const {
  for_each_slab(all_rows, [&](int64_t first, int64_t rows) {
    if (!has_up || gate.takes_input_as(up)) {
      const Branch whole = {this, {0, rows}};
      return run_gated(Operand(isa, x.from(first), rows, gate, precision, rotation), nullptr,
                       {&whole, 1}, activation, down_rotation, out.from(first));
    }
    const Buffer buffer(rows * 2 * gate.outputs);
    const Matrix gates = float_matrix(buffer.data(), 2 * gate.outputs),
                 ups = gates.from(0, gate.outputs);
    multiply(isa, x.from(first), rows, precision, rotation, {{{&gate, gates}, {&up, ups}}});
    activation_forward(isa, activation, rows, gate.outputs, gates, ups, gates);
    multiply(isa, gates, rows, precision, down_rotation, {{Result{&down, out.from(first)}}});
  });
}

void Mlp::backward(Matrix x, int64_t all_rows, Matrix grad_out, const MlpGradients& to) const {
  const int64_t width = gate.outputs;
  const size_t products = has_up ? 2 : 1;
  // For each slab, its sums for the gate's and the up's bias, side by side.
  const Buffer slab_sums(ceil_div(all_rows, kSlabRows) * 2 * width);
  const Matrix sums = float_matrix(slab_sums.data(), 2 * width);
  int64_t slabs = 0;

  for_each_slab(all_rows, [&](int64_t first, int64_t rows) {
    const Buffer buffer(rows * 3 * width);
    const Matrix gates = float_matrix(buffer.data(), 3 * width),
                 ups = has_up ? gates.from(0, width) : Matrix{},
                 grad_hidden = gates.from(0, 2 * width);
    const Result projections[] = {{&gate, gates}, {&up, ups}};
    const Destination halves[] = {{&gate, {0, rows}, gates}, {&up, {0, rows}, ups}},
                      result = {&down, {0, rows}, grad_out.from(first)};
    multiply(isa, x.from(first), rows, precision, rotation, {projections, products});
    multiply_transposed(isa, {&result, 1}, down_rotation, grad_hidden);
    activation_backward(isa, activation, rows, width, gates, ups, grad_hidden, gates, ups);
    multiply_transposed(isa, {halves, products}, rotation, to.x.from(first));
    if (gate.bias.data || up.bias.data)
      sum_rows(isa, gates, rows, products * width, sums.from(slabs++));
  });

  if (to.gate_bias.data) sum_rows(isa, sums, slabs, width, to.gate_bias);
  if (to.up_bias.data) sum_rows(isa, sums.from(0, width), slabs, width, to.up_bias);
  if (to.down_bias.data) sum_rows(isa, grad_out, all_rows, down.outputs, to.down_bias);
}

}  // namespace cpuops::linear
