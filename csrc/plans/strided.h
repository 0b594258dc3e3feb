#pragma once

#include <array>

#include "kernels/matrix.h"

namespace cpuops {

// An array of up to four axes; strides count elements. An absent one has null `data`.
struct Strided {
  void* data = nullptr;
  DType dtype = {};
  std::array<int64_t, 4> strides = {};

  // The other axes, at one place of the first.
  Strided operator[](int64_t index) const {
    return {matrix(0, 0, {index}).data, dtype, {strides[1], strides[2], strides[3]}};
  }

  // The matrix along two axes whose corner is at `index`.
  Matrix matrix(int row_axis, int column_axis, std::array<int64_t, 4> index = {}) const {
    if (!data) return {};
    int64_t offset = 0;
    for (int d = 0; d < 4; ++d) offset += index[d] * strides[d];
    return {static_cast<char*>(data) + offset * size_of(dtype), dtype, strides[row_axis],
            strides[column_axis]};
  }
};

}  // namespace cpuops
