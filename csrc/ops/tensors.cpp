#include "ops/tensors.h"

#include <ATen/EmptyTensor.h>

#include "plans/memory.h"

namespace cpuops {

View::View(const Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  data = const_cast<void*>(tensor.const_data_ptr());
  dtype = dtype_of(tensor.scalar_type());
  std::ranges::copy(tensor.strides(), strides.begin());
}

View View::writable(const Tensor& tensor) {
  tensor.mutable_data_ptr();  // a copy-on-write tensor gets its own memory here
  return View(tensor);
}

std::optional<int64_t> row_stride(const Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  std::optional<int64_t> stride;
  int64_t rows = 1;
  for (int64_t d = tensor.dim() - 2; d >= 0; --d) {
    if (sizes[d] == 1) continue;
    if (!stride) stride = strides[d];
    if (strides[d] != *stride * rows) return std::nullopt;
    rows *= sizes[d];
  }
  return stride.value_or(0);
}

RowMajor::RowMajor(const Tensor& tensor, bool adjacent) {
  if (!tensor.defined()) return;
  const at::IntArrayRef sizes = tensor.sizes();
  columns = sizes.empty() ? 1 : sizes.back();
  rows = sizes.empty() ? 1 : c10::multiply_integers(sizes.begin(), sizes.end() - 1);
  const void* data = tensor.const_data_ptr();
  std::optional<int64_t> stride = tensor.is_contiguous() ? columns : row_stride(tensor);
  int64_t column_stride = columns > 1 ? tensor.strides().back() : 1;
  if (!stride || (adjacent && column_stride != 1)) {
    copy = tensor.contiguous();
    data = copy.const_data_ptr();
    stride = columns;
    column_stride = 1;
  }
  matrix = {const_cast<void*>(data), dtype_of(tensor.scalar_type()), *stride, column_stride};
}

Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType type) {
  Tensor tensor = at::detail::empty_cpu(sizes, type);
  advise_huge_pages(tensor.const_data_ptr(), tensor.nbytes());
  return tensor;
}

}  // namespace cpuops
