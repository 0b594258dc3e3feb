#include <ATen/core/List.h>
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/product.h"
#include "plans/projection.h"
#include "plans/rows.h"

namespace cpuops::linear {
namespace {

// Multiplies `x` by each layer into `results`, preparing it just once.
void project_into(const Tensor& x, std::span<const CheckedLayer> layers,
                  std::string_view activations, const OptionalTensor& signs, int64_t block_size,
                  Tensor* results) {
  for (const CheckedLayer& layer : layers) check_inputs(x, layer.inputs());
  const Precision precision = checked_precision(activations);
  const CheckedRotation rotation(signs, block_size, x.size(-1));
  c10::SmallVector<Result, 4> all;
  for (size_t i = 0; i < layers.size(); ++i) {
    results[i] = new_tensor(with_last_axis(x, layers[i].outputs), x.scalar_type());
    all.push_back({&layers[i], RowMajor(results[i]).matrix});
  }
  const RowMajor input(x);
  multiply(active_isa(), input.matrix, input.rows, precision, rotation, {all.data(), all.size()});
}

Tensor packed_linear(const Tensor& x, const Tensor& data, std::string_view format,
                     int64_t out_features, const OptionalTensor& bias, std::string_view activations,
                     const OptionalTensor& signs, int64_t block_size) {
  const CheckedLayer layer(data, format, out_features, bias);
  Tensor out;
  project_into(x, {&layer, 1}, activations, signs, block_size, &out);
  return out;
}

std::vector<Tensor> packed_project(const Tensor& x, at::TensorList data,
                                   const std::vector<std::string>& formats,
                                   at::IntArrayRef out_features,
                                   const c10::List<OptionalTensor>& bias,
                                   std::string_view activations, const OptionalTensor& signs,
                                   int64_t block_size) {
  TORCH_CHECK_VALUE(
      !data.empty() && out_features.size() == data.size() && bias.size() == data.size(),
      "data, out_features and bias must have one length of at least 1, got ", data.size(), ", ",
      out_features.size(), " and ", bias.size());
  TORCH_CHECK_VALUE(formats.size() == data.size(), "formats must have the length of data, ",
                    data.size(), ", got ", formats.size());
  std::vector<CheckedLayer> layers;
  layers.reserve(data.size());
  for (size_t i = 0; i < data.size(); ++i)
    layers.emplace_back(data[i], formats[i], out_features[i], bias.get(i));
  std::vector<Tensor> results(layers.size());
  project_into(x, layers, activations, signs, block_size, results.data());
  return results;
}

std::tuple<Tensor, Tensor> packed_linear_backward(const Tensor& grad, const Tensor& data,
                                                  std::string_view format, int64_t out_features,
                                                  const OptionalTensor& bias,
                                                  const OptionalTensor& signs, int64_t block_size) {
  const CheckedLayer layer(data, format, out_features, bias);
  const CheckedRotation rotation(signs, block_size, layer.inputs());
  check_float("grad", grad);
  check_has_last_axis("grad", grad);
  check_shape("grad", grad, with_last_axis(grad, out_features), "[..., N]");

  const Isa& isa = active_isa();
  const Tensor grad_x = new_tensor(with_last_axis(grad, layer.inputs()), grad.scalar_type());
  const Tensor grad_bias = new_gradient(or_undefined(bias));
  const RowMajor grad_out(grad);
  for_each_slab(grad_out.rows, [&](int64_t first, int64_t rows) {
    const Destination source = {&layer, {0, rows}, grad_out.matrix.from(first)};
    multiply_transposed(isa, {&source, 1}, rotation, RowMajor(grad_x).matrix.from(first));
  });
  if (bias) sum_rows(isa, grad_out.matrix, grad_out.rows, out_features, row_of(grad_bias));
  return {grad_x, grad_bias};
}

Tensor packed_embedding(const Tensor& indices, const Tensor& data, std::string_view format,
                        int64_t num_embeddings, at::ScalarType dtype, const OptionalTensor& signs,
                        int64_t block_size) {
  const CheckedLayer table(data, format, num_embeddings);
  const CheckedRotation rotation(signs, block_size, table.inputs());
  check_integer("indices", indices);
  check_float_dtype("dtype", dtype);
  const Tensor rows = checked_indices(indices, num_embeddings);
  const std::span<const int64_t> wanted(rows.const_data_ptr<int64_t>(), rows.numel());

  at::DimVector sizes(indices.sizes());
  sizes.push_back(table.inputs());
  Tensor out = new_tensor(sizes, dtype);
  look_up_rows(active_isa(), table, wanted, rotation, RowMajor(out).matrix);
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_linear", TORCH_FN(packed_linear));
  m.impl("packed_linear_backward", TORCH_FN(packed_linear_backward));
  m.impl("packed_project", TORCH_FN(packed_project));
  m.impl("packed_embedding", TORCH_FN(packed_embedding));
}

}  // namespace cpuops::linear
