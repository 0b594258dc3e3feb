// F.linear for the half types on float arithmetic, for CPUs where PyTorch has no fast product.
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/dense.h"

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

  const Isa& isa = active_isa();
  const RowMajor input(x);
  const DenseProduct product = {
      &isa.widened,
      {input.rows, outputs, input.columns, input.matrix, View(weight).matrix(0, 1),
       row_of(or_undefined(bias)), RowMajor(out).matrix}};
  multiply_dense(isa, {&product, 1});
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("widened_linear", TORCH_FN(widened_linear)); }

}  // namespace cpuops
