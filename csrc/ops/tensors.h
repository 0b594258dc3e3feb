// From checked tensors to the views that kernels take, and new tensors for their results.
#pragma once

#include <ATen/core/DimVector.h>

#include "ops/checks.h"
#include "plans/strided.h"

namespace cpuops {

inline DType dtype_of(at::ScalarType type) {
  return type == at::kFloat  ? DType::kFloat32
         : type == at::kHalf ? DType::kFloat16
                             : DType::kBFloat16;
}

// A tensor of up to four axes, read once so that worker threads need not touch it.
struct View : Strided {
  View() = default;
  explicit View(const Tensor& tensor);  // may be undefined
  static View writable(const Tensor& tensor);
};

// A vector as a matrix of one row.
inline Matrix row_of(const Tensor& vector) { return View(vector).matrix(1, 0); }

// A tensor as rows of its last axis. It is copied only if its other axes do not collapse into one,
// or if `adjacent` asks for a column stride of 1 that it lacks.
struct RowMajor {
  explicit RowMajor(const Tensor& tensor, bool adjacent = false);  // may be undefined

  Tensor copy;
  Matrix matrix = {};
  int64_t rows = 0, columns = 0;
};

// The stride that steps through all but the last axis, if there is one.
std::optional<int64_t> row_stride(const Tensor& tensor);

// Contiguous and uninitialized.
Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType type);

inline Tensor new_like(const Tensor& tensor) {
  return new_tensor(tensor.sizes(), tensor.scalar_type());
}

// What a backward op returns for `argument`: empty if that is None.
inline Tensor new_gradient(const Tensor& argument) {
  return argument.defined() ? new_like(argument) : new_tensor({0}, at::kFloat);
}

inline at::DimVector with_last_axis(const Tensor& tensor, int64_t size) {
  at::DimVector sizes(tensor.sizes());
  sizes.back() = size;
  return sizes;
}

}  // namespace cpuops
