// From checked tensors to the views that kernels take, and new tensors for their results.
#pragma once

#include <ATen/core/DimVector.h>

#include "kernels/matrix.h"
#include "ops/checks.h"

namespace cpuops {

inline DType dtype_of(at::ScalarType type) {
  return type == at::kFloat  ? DType::kFloat32
         : type == at::kHalf ? DType::kFloat16
                             : DType::kBFloat16;
}

// A tensor of up to four axes, read once so that worker threads need not touch it.
class View {
 public:
  View() = default;
  explicit View(const Tensor& tensor);  // may be undefined
  static View writable(const Tensor& tensor);

  // The matrix along two axes whose corner is at `index`. An absent tensor gives an absent matrix.
  Matrix matrix(int row_axis, int column_axis, std::array<int64_t, 4> index = {}) const {
    if (!data_) return {};
    int64_t offset = 0;
    for (int d = 0; d < 4; ++d) offset += index[d] * strides_[d];
    return {data_ + offset * size_of(dtype_), dtype_, strides_[row_axis], strides_[column_axis]};
  }

 private:
  char* data_ = nullptr;
  DType dtype_ = {};
  std::array<int64_t, 4> strides_ = {};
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
