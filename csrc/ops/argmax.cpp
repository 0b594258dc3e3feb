#include "plans/argmax.h"

#include <torch/library.h>

#include "ops/tensors.h"

namespace cpuops {
namespace {

Tensor best_of_rows(const Tensor& scores) {
  check_dtype("scores", scores, at::kFloat);
  check_rank("scores", scores, 2, "[B, vocabulary]");
  TORCH_CHECK_VALUE(scores.size(1) > 0, "scores must have at least one token, got none");
  const RowMajor rows(scores, /*adjacent=*/true);
  Tensor places = new_tensor({rows.rows}, at::kLong);
  argmax(rows.matrix, rows.rows, rows.columns, places.mutable_data_ptr<int64_t>());
  return places;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cpuops, m) { m.def("_argmax(Tensor scores) -> Tensor", &best_of_rows); }

}  // namespace cpuops
