// From a dense matrix to blocks. R8 has two ops, between which packed/r8.py chooses its factors.
#include <torch/library.h>

#include <span>

#include "ops/active_isa.h"
#include "ops/tensors.h"
#include "plans/packing.h"
#include "plans/quantizing.h"

namespace cpuops::linear {
namespace {

constexpr float kLargestR8Weight = 1e30f;  // leaves room for the rotation's sums

const Quantizer& checked_quantizer(std::string_view name) {
  const QuantizerTable& table = active_isa().quantizers;
  std::vector<std::string_view> names;
  for (const Quantizer& quantizer : std::span(table.rows, table.count)) {
    if (name == quantizer.name) return quantizer;
    names.push_back(quantizer.name);
  }
  TORCH_CHECK_VALUE(false, "format must be one of '", c10::Join("', '", names), "', got '", name,
                    "'");
}

DenseMatrix checked_dense(const Tensor& weight) {
  check_float("weight", weight);
  check_rank("weight", weight, 2, "[N, K]");
  return {View(weight).matrix(0, 1), weight.size(0), weight.size(1)};
}

Matrix checked_inverses(const Tensor& inverses, int64_t inputs) {
  check_float("inverses", inverses);
  check_shape("inverses", inverses, {inputs}, "[K]");
  return row_of(inverses);
}

Tensor packed_quantize(const Tensor& weight, std::string_view format) {
  const Quantizer& quantizer = checked_quantizer(format);
  const DenseMatrix matrix = checked_dense(weight);
  TORCH_CHECK_VALUE(matrix.inputs % quantizer.block_weights == 0,
                    "weight must have shape [N, K] with K a multiple of ", quantizer.block_weights,
                    ", got ", weight.sizes());
  Tensor blocks = new_tensor(
      {matrix.outputs, matrix.inputs / quantizer.block_weights * quantizer.block_bytes}, at::kByte);
  if (blocks.numel() == 0) return blocks;
  const float largest = quantize(quantizer, matrix, blocks.mutable_data_ptr<uint8_t>());
  TORCH_CHECK_VALUE(largest < quantizer.limit, "weight must be finite and under ",
                    int64_t(quantizer.limit), " for the fp16 scales of ", format,
                    ", got a value of ", largest);
  return blocks;
}

Tensor column_sizes_for_r8(const Tensor& weight, const Tensor& inverses) {
  const DenseMatrix matrix = checked_dense(weight);
  const Matrix multipliers = checked_inverses(inverses, matrix.inputs);
  Tensor sizes = new_tensor({2, matrix.inputs}, at::kFloat);
  if (sizes.numel() == 0) return sizes;
  float* const squares = sizes.mutable_data_ptr<float>();
  const float largest =
      r8_column_sizes(active_isa(), matrix, multipliers, squares, squares + matrix.inputs);
  TORCH_CHECK_VALUE(largest <= kLargestR8Weight, "weight must be finite and at most ",
                    kLargestR8Weight, ", got a value of ", largest);
  return sizes;
}

// The caller writes the last row.
Tensor blocks_of_r8(const Tensor& weight, const Tensor& inverses) {
  const DenseMatrix matrix = checked_dense(weight);
  const Matrix multipliers = checked_inverses(inverses, matrix.inputs);
  Tensor blocks = new_tensor({matrix.outputs + 1, kR8ScaleBytes + matrix.inputs}, at::kByte);
  quantize_r8(active_isa(), matrix, multipliers, blocks.mutable_data_ptr<uint8_t>());
  return blocks;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def("_r8_column_sizes(Tensor weight, Tensor inverses) -> Tensor");
  m.def("_r8_quantize(Tensor weight, Tensor inverses) -> Tensor");
}

TORCH_LIBRARY_IMPL(cpuops, CPU, m) {
  m.impl("packed_quantize", TORCH_FN(packed_quantize));
  m.impl("_r8_column_sizes", TORCH_FN(column_sizes_for_r8));
  m.impl("_r8_quantize", TORCH_FN(blocks_of_r8));
}

}  // namespace cpuops::linear
