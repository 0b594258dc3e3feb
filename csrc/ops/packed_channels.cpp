// The packed product over the channels of [batch, channels, positions], as a 1x1 convolution.
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/product.h"
#include "plans/projection.h"
#include "plans/scheduler.h"

namespace cpuops::linear {
namespace {

// Positions that are read together, so that each line of a channel is fetched once.
constexpr int64_t kRun = 16;

void gather_rows(const Isa& isa, Matrix from, int64_t rows, int64_t columns, float* to,
                 int64_t to_stride) {
  parallel(ceil_div(rows, kRun), 0.5 * kRun * columns, [&](Work& work) {
    work.for_each([&](int64_t run) {
      const int64_t first = run * kRun;
      isa.tile.load(from.from(first), std::min(kRun, rows - first), columns, to + first * to_stride,
                    to_stride);
    });
  });
}

Tensor packed_linear_by_channel(const Tensor& x, const Tensor& data, std::string_view format,
                                int64_t out_features, const OptionalTensor& bias,
                                std::string_view activations, const OptionalTensor& signs,
                                int64_t block_size) {
  const CheckedLayer layer(data, format, out_features, bias);
  const int64_t inputs = layer.inputs();
  check_float("x", x);
  TORCH_CHECK_VALUE(x.dim() == 3 && x.size(1) == inputs, "x must have shape [batch, ", inputs,
                    ", positions], got ", x.sizes());
  const Precision precision = checked_precision(activations);
  const CheckedRotation rotation(signs, block_size, inputs);
  const Tensor out = new_tensor({x.size(0), out_features, x.size(2)}, x.scalar_type());
  if (out.numel() == 0) return out;

  const Isa& isa = active_isa();
  const int64_t stride = round_up(inputs, kLineFloats);  // a tile is loaded in whole vectors
  for (int64_t image = 0; image < x.size(0); ++image) {
    const RowMajor input(x[image].t()), output(out[image].t());
    for_each_slab(input.rows, [&](int64_t first, int64_t rows) {
      Matrix source = input.matrix.from(first);
      const bool is_strided = source.column_stride != 1;
      const Buffer gathered(is_strided ? rows * stride : 0);
      if (is_strided) {
        gather_rows(isa, source, rows, inputs, gathered.data(), stride);
        source = float_matrix(gathered.data(), stride);
      }
      const Result result = {&layer, output.matrix.from(first)};
      multiply(isa, source, rows, precision, rotation, {&result, 1});
    });
  }
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def(
      "_packed_linear_by_channel(Tensor x, Tensor data, str format, int out_features, "
      "Tensor? bias, str activations, Tensor? signs, int block_size) -> Tensor");
}

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("_packed_linear_by_channel", TORCH_FN(packed_linear_by_channel));
}

}  // namespace cpuops::linear
