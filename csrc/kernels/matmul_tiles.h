// Cuts a product into register tiles. `Step::apply(left, right, sum)` adds one step of its depth.
#pragma once

#include "kernels/matmul.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int64_t kResidentFloats = 4096;  // half of a small L1

struct Job {
  Product product;
  const float* keep;
  Rows base, out;
  int64_t fetched = 0, fetch_step = 0;  // bytes of `upcoming`: so far, and in each step of a tile
};

template <class Step, bool Add, bool Fetch, int Height, int Width>
CPUOPS_INLINE void tile(Job& job, int64_t row, int64_t column) {
  const Product& product = job.product;
  const Rows out = job.out;
  Vec sums[Height][Width];
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    const Vec factor = splat(Add && job.keep ? job.keep[row + r] : 1);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      sums[r][v] = Add ? factor * load(job.base[row + r] + column + v * kLanes) : Vec{};
    }
  }

  const Scalars a = product.left;
  const float* left = a.data + row * a.row_stride;
  const float* right = product.right.data + column;
  const int64_t right_stride = product.right.stride;
  _Pragma("GCC unroll 4") for (int64_t k = product.depth; k > 0; --k) {
    if constexpr (Fetch) prefetch(product.upcoming.data, job.fetched += job.fetch_step);
    Vec b[Width];
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) b[v] = load(right + v * kLanes);
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      const Vec scalar = splat(left[r * a.row_stride]);
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) sums[r][v] = Step::apply(scalar, b[v], sums[r][v]);
    }
    left += a.depth_stride;
    right += right_stride;
  }

  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) store(out[row + r] + column + v * kLanes, sums[r][v]);
  }
}

template <class Step, bool Add, bool Fetch, int Height, int Width>
CPUOPS_INLINE void band(Job& job, int64_t row, int64_t first, int64_t last) {
  for (int64_t column = first; column < last; column += Width * kLanes)
    tile<Step, Add, Fetch, Height, Width>(job, row, column);
}

// Every row passes the columns from `first` to `last` of `right`, which stay in L1.
template <class Step, bool Add, bool Fetch, int Width>
__attribute__((noinline)) void panel(Job& shared, int64_t first, int64_t last) {
  Job job = shared;  // a copy can stay in registers
  const int64_t rows = job.product.rows;
  int64_t row = 0;
  // Eight rows go as 4 + 4: a tile of two has too few sums to hide the FMA latency.
  for (; rows - row >= kTileRows && rows - row != 8; row += kTileRows)
    band<Step, Add, Fetch, kTileRows, Width>(job, row, first, last);
  for (; rows - row >= 4; row += 4) band<Step, Add, Fetch, 4, Width>(job, row, first, last);
  for (; rows - row >= 2; row += 2) band<Step, Add, Fetch, 2, Width>(job, row, first, last);
  if (row < rows) band<Step, Add, Fetch, 1, Width>(job, row, first, last);
  shared.fetched = job.fetched;
}

template <class Step, bool Add, int Width>
void narrow_panels(Job& job, int64_t column) {
  if (column + Width * kLanes <= job.product.columns) {
    panel<Step, Add, false, Width>(job, column, column + Width * kLanes);
    column += Width * kLanes;
  }
  if constexpr (Width > 1) narrow_panels<Step, Add, Width / 2>(job, column);
}

template <class Step, bool Add>
void panels(Job job) {
  const Product& product = job.product;
  const int64_t whole = product.columns / kTileColumns * kTileColumns;

  const int64_t steps = ceil_div(product.rows, kTileRows) * (whole / kTileColumns) * product.depth;
  if (product.upcoming.floats && steps)
    job.fetch_step = lesser(ceil_div(product.upcoming.floats, steps), kLineFloats) * sizeof(float);

  // If all of `right` fits in L1, the other two matrices pass it once, in memory order.
  const int64_t width = product.depth * whole <= kResidentFloats ? whole : kTileColumns;
  for (int64_t column = 0; column < whole; column += width) {
    job.fetch_step ? panel<Step, Add, true, kTileVectors>(job, column, column + width)
                   : panel<Step, Add, false, kTileVectors>(job, column, column + width);
  }
  narrow_panels<Step, Add, kTileVectors / 2>(job, whole);
}

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
