// Moves tiles between tensors of any dtype and strides and the float scratch that kernels work in.
#pragma once

#include "kernels/matrix.h"

namespace cpuops {

struct TileKernels {
  // Writes whole vectors: each row of `to` is padded with zeros up to the next one.
  void (*load)(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);
  // Reads whole vectors from each row of `from`, and writes exactly rows × columns elements.
  void (*store)(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to);
};

#ifdef CPUOPS_ISA
namespace CPUOPS_ISA {
void load_tile(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);
void store_tile(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to);
}  // namespace CPUOPS_ISA
#endif

}  // namespace cpuops
