#include "kernels/matmul.h"

#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// The sums of a tile take three quarters of the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;

struct Addend {
  const float *keep, *base;
};

template <bool Add, int Height, int Width>
CPUOPS_INLINE void tile(const Product& product, int64_t row, int64_t column, Addend addend,
                        Rows out) {
  float* const corner = out[row] + column;
  Vec sums[Height][Width];
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    const Vec factor = splat(Add && addend.keep ? addend.keep[row + r] : 1);
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      sums[r][v] =
          Add ? factor * load(addend.base + (row + r) * out.stride + column + v * kLanes) : Vec{};
    }
  }

  const Scalars a = product.left;
  const float* left = a.data + row * a.row_stride;
  const float* right = product.right.data + column;
  const int64_t right_stride = product.right.stride;
  _Pragma("GCC unroll 2") for (int64_t k = product.depth; k > 0; --k) {
    Vec b[Width];
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) b[v] = load(right + v * kLanes);
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      const Vec scalar = splat(left[r * a.row_stride]);
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) sums[r][v] = fma(scalar, b[v], sums[r][v]);
    }
    left += a.depth_stride;
    right += right_stride;
  }

  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) store(corner + r * out.stride + v * kLanes, sums[r][v]);
  }
}

// Calls body.operator()<Height>(row) for each band of rows.
template <class Body>
CPUOPS_INLINE void for_each_band(int64_t rows, Body body) {
  int64_t row = 0;
  // Eight rows go as 4 + 4: a tile of two has too few sums to hide the FMA latency.
  for (; rows - row >= kTileRows && rows - row != 8; row += kTileRows)
    body.template operator()<kTileRows>(row);
  for (; rows - row >= 4; row += 4) body.template operator()<4>(row);
  for (; rows - row >= 2; row += 2) body.template operator()<2>(row);
  if (row < rows) body.template operator()<1>(row);
}

// One panel of `right` stays in L1 while every row passes it.
template <bool Add, int Width>
void panel(const Product& product, int64_t column, Addend addend, Rows out) {
  for_each_band(product.rows, [&]<int Height>(int64_t row) {
    tile<Add, Height, Width>(product, row, column, addend, out);
  });
}

template <bool Add, int Width = kTileVectors>
void panels(const Product& product, int64_t column, Addend addend, Rows out) {
  for (; column + Width * kLanes <= product.columns; column += Width * kLanes) {
    panel<Add, Width>(product, column, addend, out);
  }
  if constexpr (Width > 1) panels<Add, Width / 2>(product, column, addend, out);
}

// When all of `right` fits in L1, the other two matrices can pass it once, in memory order.
template <bool Add>
void bands(const Product& product, int64_t columns, Addend addend, Rows out) {
  for_each_band(product.rows, [&]<int Height>(int64_t row) {
    for (int64_t column = 0; column < columns; column += kTileVectors * kLanes)
      tile<Add, Height, kTileVectors>(product, row, column, addend, out);
  });
}

template <bool Add>
void tiles(const Product& product, Addend addend, Rows out) {
  constexpr int64_t kResidentFloats = 4096, kWidth = kTileVectors * kLanes;
  const bool is_resident = product.depth * product.columns <= kResidentFloats;
  const int64_t banded = is_resident ? product.columns / kWidth * kWidth : 0;
  if (banded) bands<Add>(product, banded, addend, out);
  panels<Add>(product, banded, addend, out);
}

}  // namespace

void multiply(const Product& product, Rows out) { tiles<false>(product, {}, out); }

void multiply_add(const Product& product, const float* keep, const float* base, Rows out) {
  tiles<true>(product, {keep, base}, out);
}

}  // namespace cpuops::CPUOPS_ISA
