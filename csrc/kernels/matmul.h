// The float product of small matrices in scratch, which the larger kernels are built from.
#pragma once

#include <cstdint>

namespace cpuops::CPUOPS_ISA {

// The left operand. Its elements are broadcast one by one, so any strides cost the same.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Rows that are read or written a vector at a time.
struct Rows {
  float* data;
  int64_t stride;

  __attribute__((always_inline)) float* operator[](int64_t row) const {
    return data + row * stride;
  }
  __attribute__((always_inline)) Rows from(int64_t row) const { return {(*this)[row], stride}; }
  __attribute__((always_inline)) Scalars scalars() const { return {data, stride, 1}; }
  __attribute__((always_inline)) Scalars transposed() const { return {data, 1, stride}; }
};

// Memory that the caller needs next. A product prefetches it bit by bit, behind its arithmetic:
// all at once, that would stall nearly as long as the loads.
struct Span {
  const float* data;
  int64_t floats;
};

// `columns` is a whole number of vectors. Each element is summed in order of depth, so its bits do
// not depend on how many rows or columns there are.
struct Product {
  int64_t rows, columns, depth;
  Scalars left;
  Rows right;
  Span upcoming = {};
};

// out = left·right
void multiply(const Product& product, Rows out);

// out = diag(keep)·base + left·right. A null `keep` is all ones. `base` has the stride of `out`,
// and is usually the same memory.
void multiply_add(const Product& product, const float* keep, const float* base, Rows out);

}  // namespace cpuops::CPUOPS_ISA
