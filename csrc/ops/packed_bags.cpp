#include <torch/library.h>

#include <algorithm>

#include "ops/active_isa.h"
#include "ops/packed_matrix.h"
#include "ops/tensors.h"
#include "plans/bags.h"

namespace cpuops::linear {
namespace {

// Those of `offsets`, or of the rows of `indices`.
std::vector<int64_t> checked_bounds(Required indices, Optional offsets, bool has_last) {
  check_rank("indices", indices, offsets ? 1 : 2, offsets ? "[N], with offsets" : "[B, N]");
  std::vector<int64_t> bounds;
  if (!offsets) {
    for (int64_t bag = 0; bag <= indices.size(0); ++bag) bounds.push_back(bag * indices.size(1));
    return bounds;
  }
  check_integer("offsets", *offsets);
  check_rank("offsets", *offsets, 1, "[B]");
  const Tensor wide = offsets->to(at::kLong).contiguous();
  bounds.assign(wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel());
  if (!has_last) bounds.push_back(wide.numel() ? indices.numel() : 0);
  TORCH_CHECK_VALUE(!bounds.empty() && bounds.front() == 0 && std::ranges::is_sorted(bounds) &&
                        bounds.back() <= indices.numel(),
                    "offsets must rise from 0 to at most the ", indices.numel(), " indices");
  return bounds;
}

Tensor packed_bags(Required indices, Optional offsets, Optional weights, Required data, Name format,
                   int64_t num_embeddings, at::ScalarType dtype, Name mode, int64_t padding,
                   bool has_last) {
  const CheckedLayer table(data, format, num_embeddings);
  check_integer("indices", indices);
  check_float_dtype("dtype", dtype);
  const std::vector<int64_t> bounds = checked_bounds(indices, offsets, has_last);
  const Tensor rows = checked_indices(indices, num_embeddings);
  Tensor floats;
  if (weights) {
    TORCH_CHECK_VALUE(mode == "sum", "per_sample_weights needs the mode 'sum', got '", mode, "'");
    check_float("per_sample_weights", *weights);
    check_shape("per_sample_weights", *weights, indices.sizes(), "of indices");
    floats = weights->to(at::kFloat).contiguous();
  }
  const Bags bags = {Bags::Mode(check_choice("mode", mode, {"sum", "mean", "max"})),
                     rows.const_data_ptr<int64_t>(),
                     weights ? floats.const_data_ptr<float>() : nullptr, bounds, padding};
  Tensor out = new_tensor({std::ssize(bounds) - 1, table.inputs()}, dtype);
  bags.reduce(active_isa(), table, RowMajor(out).matrix);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def(
      "_packed_bags(Tensor indices, Tensor? offsets, Tensor? weights, Tensor data, str format, "
      "int num_embeddings, ScalarType dtype, str mode, int padding, bool has_last) -> Tensor");
}

TORCH_LIBRARY_IMPL(cpuops, CPU, m) { m.impl("_packed_bags", TORCH_FN(packed_bags)); }

}  // namespace cpuops::linear
