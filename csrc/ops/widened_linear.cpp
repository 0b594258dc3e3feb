// F.linear for the half types on float arithmetic, for CPUs where PyTorch has no fast product.
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/scheduler.h"
#include "plans/tiling.h"

namespace cpuops {
namespace {

Tensor widened_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  check_float("x", x);
  check_float("weight", weight);
  check_rank("weight", weight, 2, "[N, K]");
  check_has_last_axis("x", x);
  check_shape("x", x, with_last_axis(x, weight.size(1)), "[..., K]");
  const int64_t outputs = weight.size(0);
  if (bias) {
    check_float("bias", *bias);
    check_shape("bias", *bias, {outputs}, "[N]");
  }
  Tensor out = new_tensor(with_last_axis(x, outputs), x.scalar_type());
  if (out.numel() == 0) return out;

  const WidenedKernels& kernels = active_isa().widened;
  const RowMajor input(x);
  const Matrix weights = View(weight).matrix(0, 1), biases = row_of(or_undefined(bias)),
               result = RowMajor(out).matrix;
  const Tiling tiling = Tiling::of(kernels.tiles, input.rows, outputs, host::threads());
  const int64_t columns = ceil_div(outputs, tiling.outputs);
  const auto tile_of = [&](int64_t item) {
    const auto [row, end] = tiling.row_batch(item / columns);
    const int64_t n = item % columns * tiling.outputs;
    return WidenedTile{end - row,          std::min(tiling.outputs, outputs - n),
                       input.columns,      input.matrix.from(row),
                       weights.from(n),    biases.from(0, n),
                       result.from(row, n)};
  };
  const double item_time = tiling.item_time(input.columns);
  parallel(tiling.row_batches() * columns, item_time, [&](Work& work) {
    float* const scratch = thread_scratch(kernels.tiles.scratch_floats);
    work.for_each([&](int64_t item) { kernels.multiply(tile_of(item), scratch); });
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("widened_linear", TORCH_FN(widened_linear)); }

}  // namespace cpuops
