// How tensors reach the kernels.
#pragma once

#include <cstdint>

// For helpers that both sides of the kernel tables use. See Note [Code in per-ISA objects].
#define CPUOPS_SHARED inline __attribute__((always_inline))

namespace cpuops {

enum class DType : int { kFloat32, kBFloat16, kFloat16 };

CPUOPS_SHARED constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
CPUOPS_SHARED constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CPUOPS_SHARED constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Floats in a cache line, and in the widest vector. Rows of scratch are padded to a multiple of it.
constexpr int64_t kLineFloats = 16;

// A strided two-dimensional view; strides count elements. An absent tensor has null `data`.
struct Matrix {
  void* data;
  DType dtype;
  int64_t row_stride;
  int64_t column_stride;

  CPUOPS_SHARED Matrix from(int64_t row, int64_t column = 0) const {
    if (!data) return *this;
    const int64_t offset = (row * row_stride + column * column_stride) * size_of(dtype);
    return {static_cast<char*>(data) + offset, dtype, row_stride, column_stride};
  }

  CPUOPS_SHARED Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }
};

CPUOPS_SHARED Matrix float_matrix(const float* data, int64_t row_stride) {
  return {const_cast<float*>(data), DType::kFloat32, row_stride, 1};
}

// How a matrix product wants its work cut into calls, and what a call costs.
struct Tiles {
  int64_t row_step, most_rows;          // any count of rows works, and a multiple of the step best
  int64_t least_outputs, most_outputs;  // powers of two; a call starts at a multiple of the least
  int64_t scratch_floats;
  double (*time)(int64_t rows, int64_t outputs);  // rough nanoseconds for each input
};

// Hands out cache-line-aligned pieces of a scratch buffer. Given no buffer, it only adds up sizes.
struct Arena {
  float* base;
  int64_t used;

  CPUOPS_SHARED float* take(int64_t floats) {
    float* piece = base ? base + used : nullptr;
    used += round_up(floats, kLineFloats);
    return piece;
  }
};

}  // namespace cpuops
