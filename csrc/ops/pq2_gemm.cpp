#include <ATen/core/List.h>
#include <torch/library.h>

#include "ops/active_isa.h"
#include "ops/pq2_product.h"
#include "ops/tensors.h"

namespace cpuops::pq2 {
namespace {

// Multiplies `x` by each layer into `results`, preparing it just once.
void project_into(const Tensor& x, std::span<const Layer> layers, std::string_view activations,
                  const OptionalTensor& signs, int64_t block_size, Tensor* results) {
  for (const Layer& layer : layers) layer.check_input(x);
  const Precision precision = checked_precision(activations);
  const Rotation rotation(signs, block_size, x.size(-1));
  for (size_t i = 0; i < layers.size(); ++i)
    results[i] = new_tensor(with_last_axis(x, layers[i].outputs), x.scalar_type());

  const RowMajor input(x);
  for_each_slab(input.rows, [&](int64_t first, int64_t rows) {
    c10::SmallVector<Destination, 4> destinations;
    for (size_t i = 0; i < layers.size(); ++i)
      destinations.push_back({&layers[i], RowMajor(results[i]).matrix.from(first)});
    multiply(
        Operand(active_isa(), input.matrix.from(first), rows, input.columns, precision, rotation),
        {destinations.data(), destinations.size()});
  });
}

Tensor gemm(const Tensor& x, const Tensor& data, int64_t out_features, const OptionalTensor& bias,
            std::string_view activations, const OptionalTensor& signs, int64_t block_size) {
  const Layer layer(data, out_features, bias);
  Tensor out;
  project_into(x, {&layer, 1}, activations, signs, block_size, &out);
  return out;
}

std::vector<Tensor> project(const Tensor& x, at::TensorList data, at::IntArrayRef out_features,
                            const c10::List<OptionalTensor>& bias, std::string_view activations,
                            const OptionalTensor& signs, int64_t block_size) {
  TORCH_CHECK_VALUE(
      !data.empty() && out_features.size() == data.size() && bias.size() == data.size(),
      "data, out_features and bias must have one length of at least 1, got ", data.size(), ", ",
      out_features.size(), " and ", bias.size());
  std::vector<Layer> layers;
  layers.reserve(data.size());
  for (size_t i = 0; i < data.size(); ++i)
    layers.emplace_back(data[i], out_features[i], bias.get(i));
  std::vector<Tensor> results(layers.size());
  project_into(x, layers, activations, signs, block_size, results.data());
  return results;
}

std::tuple<Tensor, Tensor> gemm_backward(const Tensor& grad, const Tensor& data,
                                         int64_t out_features, const OptionalTensor& bias,
                                         const OptionalTensor& signs, int64_t block_size) {
  const Layer layer(data, out_features, bias);
  const Rotation rotation(signs, block_size, layer.inputs);
  check_float("grad", grad);
  check_has_last_axis("grad", grad);
  check_shape("grad", grad, with_last_axis(grad, out_features), "[..., N]");

  const Tensor grad_x = new_tensor(with_last_axis(grad, layer.inputs), grad.scalar_type());
  const Tensor grad_bias = new_gradient(or_undefined(bias));
  const RowMajor grad_out(grad);
  for_each_slab(grad_out.rows, [&](int64_t first, int64_t rows) {
    const Destination source = {&layer, grad_out.matrix.from(first)};
    multiply_transposed(active_isa(), rows, {&source, 1}, rotation,
                        RowMajor(grad_x).matrix.from(first));
  });
  if (bias) sum_rows(grad_out.matrix, grad_out.rows, out_features, row_of(grad_bias));
  return {grad_x, grad_bias};
}

Tensor embedding(const Tensor& indices, const Tensor& data, int64_t num_embeddings,
                 at::ScalarType dtype, const OptionalTensor& signs, int64_t block_size) {
  const Layer table(data, num_embeddings);
  const Rotation rotation(signs, block_size, table.inputs);
  check_integer("indices", indices);
  check_float_dtype("dtype", dtype);
  const Tensor rows =
      indices.to(at::kLong, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  const std::span<const int64_t> wanted(rows.const_data_ptr<int64_t>(), rows.numel());
  for (const int64_t row : wanted) {
    TORCH_CHECK_INDEX(row >= 0 && row < num_embeddings, "indices must be from 0 to ",
                      num_embeddings - 1, ", got ", row);
  }

  at::DimVector sizes(indices.sizes());
  sizes.push_back(table.inputs);
  Tensor out = new_tensor(sizes, dtype);
  const Matrix result = RowMajor(out).matrix;
  const Isa& isa = active_isa();
  parallel(wanted.size(), table.inputs, [&](Work& work) {
    float* const row = thread_scratch(table.inputs);
    work.for_each([&](int64_t i) {
      isa.pq2_float.dequantize_row(table.weights, wanted[i], row);
      rotation.apply_transposed(isa, row);
      isa.tile.store(row, 0, 1, table.inputs, result.from(i));
    });
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("pq2_gemm", TORCH_FN(gemm));
  m.impl("pq2_gemm_backward", TORCH_FN(gemm_backward));
  m.impl("pq2_project", TORCH_FN(project));
  m.impl("pq2_embedding", TORCH_FN(embedding));
}

}  // namespace cpuops::pq2
