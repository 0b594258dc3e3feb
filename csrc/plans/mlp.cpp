#include "plans/mlp.h"

#include "plans/product.h"
#include "plans/rows.h"
#include "plans/scheduler.h"

namespace cpuops::linear {
namespace {

// Calls emit(row, first feature, kStrip values) as each strip of the hidden layer is finished.
template <class Emit>
void activate(const Mlp& mlp, const Operand& x, Emit emit) {
  const int64_t hidden = mlp.gate.outputs;
  // Both halves take the same items, so lookup's are used only if both can look up.
  Tiling tiling =
      tiling_for(mlp.isa, mlp.precision, mlp.up.is_ternary ? mlp.gate : mlp.up, x.rows, hidden);
  tiling.outputs = round_up(tiling.outputs, kStrip);
  Room room;
  room.fit(mlp.isa, tiling);
  const int64_t columns = ceil_div(hidden, tiling.outputs);
  parallel(tiling.row_batches() * columns, 2 * tiling.item_time(x.features), [&](Work& work) {
    const Multiplier multiplier(x, room, 2);
    work.for_each([&](int64_t item) {
      const Range rows = tiling.row_batch(item / columns);
      const int64_t first = item % columns * tiling.outputs;
      const Range features = {first, std::min(first + tiling.outputs, hidden)};
      float* values = multiplier.multiply(mlp.gate, tiling, rows, features, 0);
      const float* const up = multiplier.multiply(mlp.up, tiling, rows, features, 1);
      const int64_t count = rows.size() * round_up(features.size(), kStrip);
      mlp.isa.activation.forward(mlp.activation, DType::kFloat32, count, values, up, values);
      for (int64_t feature = first; feature < features.end; feature += kStrip) {
        for (int64_t r = rows.begin; r < rows.end; ++r, values += kStrip) emit(r, feature, values);
      }
    });
  });
}

}  // namespace

void Mlp::forward(Matrix x, int64_t all_rows, Matrix out) const {
  const int64_t width = gate.outputs;
  for_each_slab(all_rows, [&](int64_t first, int64_t rows) {
    const Operand input(isa, x.from(first), rows, gate.inputs(), precision, rotation);
    const Destination result = {&down, {0, rows}, out.from(first)};
    const Product down_product(isa, precision, {&result, 1});
    if (precision == Precision::kInt8 && !down_rotation) {
      const Operand hidden(isa, rows, width);
      activate(*this, input, [&](int64_t row, int64_t feature, const float* strip) {
        hidden.quantize(row, feature, strip);
      });
      down_product.run(hidden);
    } else {
      const Buffer hidden(rows * width);
      activate(*this, input, [&](int64_t row, int64_t feature, const float* strip) {
        std::copy_n(strip, std::min(kStrip, width - feature),
                    hidden.data() + row * width + feature);
      });
      down_product.run(
          Operand(isa, float_matrix(hidden.data(), width), rows, width, precision, down_rotation));
    }
  });
}

void Mlp::backward(Matrix x, int64_t all_rows, Matrix grad_out, const MlpGradients& to) const {
  const int64_t width = gate.outputs;
  // For each slab, its sums for the gate's and the up's bias, side by side.
  const Buffer slab_sums(ceil_div(all_rows, kSlabRows) * 2 * width);
  const Matrix sums = float_matrix(slab_sums.data(), 2 * width);
  int64_t slabs = 0;

  for_each_slab(all_rows, [&](int64_t first, int64_t rows) {
    const Buffer buffer(rows * 3 * width);
    const Matrix gates = float_matrix(buffer.data(), 3 * width), ups = gates.from(0, width),
                 grad_hidden = ups.from(0, width);
    const Destination halves[] = {{&gate, {0, rows}, gates}, {&up, {0, rows}, ups}},
                      result = {&down, {0, rows}, grad_out.from(first)};
    Product(isa, precision, halves)
        .run(Operand(isa, x.from(first), rows, gate.inputs(), precision, rotation));
    multiply_transposed(isa, {&result, 1}, down_rotation, grad_hidden);
    activation_backward(isa, activation, rows, width, gates, ups, grad_hidden, gates, ups);
    multiply_transposed(isa, halves, rotation, to.x.from(first));
    if (gate.bias.data || up.bias.data) sum_rows(isa, gates, rows, 2 * width, sums.from(slabs++));
  });

  if (to.gate_bias.data) sum_rows(isa, sums, slabs, width, to.gate_bias);
  if (to.up_bias.data) sum_rows(isa, sums.from(0, width), slabs, width, to.up_bias);
  if (to.down_bias.data) sum_rows(isa, grad_out, all_rows, down.outputs, to.down_bias);
}

}  // namespace cpuops::linear
