// The float product of small matrices in scratch, which the larger kernels are built from.
#pragma once

#include "kernels/matrix.h"
#ifdef CPUOPS_ISA
#include "simd/vec.h"
#endif

namespace cpuops {

// The left operand. Its elements are broadcast one by one, so any strides cost the same.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Rows that are read or written a vector at a time.
struct Rows {
  float* data;
  int64_t stride;

  CPUOPS_SHARED float* operator[](int64_t row) const { return data + row * stride; }
  CPUOPS_SHARED Rows from(int64_t row) const { return {(*this)[row], stride}; }
  CPUOPS_SHARED Scalars scalars() const { return {data, stride, 1}; }
  CPUOPS_SHARED Scalars transposed() const { return {data, 1, stride}; }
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

// `multiply_add`, or `multiply` if `base` is absent, on operands that it first rounds to bfloat16.
// One stride of `left` is 1, and in that direction it is padded with zeros to whole vectors.
struct RoundedProduct {
  int64_t (*scratch_floats)(int64_t rows, int64_t depth);
  void (*multiply)(const Product&, const float* keep, Rows base, Rows out, float* scratch);
};

#ifdef CPUOPS_ISA
namespace CPUOPS_ISA {

// The sums of a register tile take three quarters of the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// out = left·right
void multiply(const Product& product, Rows out);

// out = diag(keep)·base + left·right. A null `keep` is all ones. `base` may be `out`.
void multiply_add(const Product& product, const float* keep, Rows base, Rows out);

}  // namespace CPUOPS_ISA
#endif

}  // namespace cpuops
