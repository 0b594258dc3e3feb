// A range of a packed layer's outputs, for a matrix that holds several layers' rows.
#include <torch/library.h>

#include <cstring>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/product.h"
#include "plans/projection.h"
#include "plans/rows.h"

namespace cpuops::linear {
namespace {

// The outputs from `first` to `last`, after the `spare` ones that lie before them in their strip.
struct Part : Layer {
  Part(const Layer& whole, int64_t first, int64_t last) : Layer(whole), spare(first % kStrip) {
    TORCH_CHECK_VALUE(0 <= first && first <= last && last <= whole.outputs,
                      "first and last must be in order between 0 and ", whole.outputs, ", got ",
                      first, " and ", last);
    Layer::operator=(whole.part(first - spare, last - first + spare));
  }

  const int64_t spare;
};

// torch's own copies and fills would hang in a forked child, which has lost its threads.
void copy_rows(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  const Isa& isa = active_isa();
  parallel(columns ? rows : 0, 0.2 * columns, [&](Work& work) {
    float* const row = thread_scratch(round_up(columns, kLineFloats));
    work.for_each([&](int64_t r) {
      isa.tile.load(from.from(r), 1, columns, row, 0);
      isa.tile.store(row, 0, 1, columns, to.from(r));
    });
  });
}

Tensor zeroed(Tensor fresh) {
  if (fresh.numel()) std::memset(fresh.mutable_data_ptr(), 0, fresh.nbytes());
  return fresh;
}

Tensor packed_outputs(Required x, Required data, Name format, int64_t out_features, int64_t first,
                      int64_t last, Optional bias, Name activations) {
  const CheckedLayer layer(data, format, out_features, bias);
  const Part part(layer, first, last);
  check_inputs(x, layer.inputs());
  const Precision precision = checked_precision(activations);

  const Tensor out = new_tensor(with_last_axis(x, part.outputs), x.scalar_type());
  const RowMajor input(x);
  const Result result = {&part, RowMajor(out).matrix};
  multiply(active_isa(), input.matrix, input.rows, precision, {}, {&result, 1});
  if (part.spare == 0) return out;
  const Tensor wanted = new_tensor(with_last_axis(x, last - first), x.scalar_type());
  copy_rows(result.out.from(0, part.spare), input.rows, last - first, RowMajor(wanted).matrix);
  return wanted;
}

std::tuple<Tensor, Tensor> packed_outputs_backward(Required grad, Required data, Name format,
                                                   int64_t out_features, int64_t first,
                                                   int64_t last, Optional bias) {
  const CheckedLayer layer(data, format, out_features, bias);
  const Part part(layer, first, last);
  check_float("grad", grad);
  check_has_last_axis("grad", grad);
  check_shape("grad", grad, with_last_axis(grad, last - first), "[..., last - first]");

  const Isa& isa = active_isa();
  const Tensor padded = zeroed(new_tensor(with_last_axis(grad, part.outputs), grad.scalar_type()));
  const RowMajor given(padded);
  copy_rows(RowMajor(grad).matrix, given.rows, last - first, given.matrix.from(0, part.spare));
  const Tensor grad_x = new_tensor(with_last_axis(grad, layer.inputs()), grad.scalar_type());
  const Tensor grad_bias = zeroed(new_gradient(or_undefined(bias)));
  for_each_slab(given.rows, [&](int64_t row, int64_t rows) {
    const Destination source = {&part, {0, rows}, given.matrix.from(row)};
    multiply_transposed(isa, {&source, 1}, {}, RowMajor(grad_x).matrix.from(row));
  });
  if (bias)
    sum_rows(isa, given.matrix, given.rows, part.outputs,
             row_of(grad_bias).from(0, first - part.spare));
  return {grad_x, grad_bias};
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_outputs", TORCH_FN(packed_outputs));
  m.impl("packed_outputs_backward", TORCH_FN(packed_outputs_backward));
}

}  // namespace cpuops::linear
