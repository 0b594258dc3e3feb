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

// One panel of `right` stays in L1 while every row passes it.
template <bool Add, int Width>
void panel(const Product& product, int64_t column, Addend addend, Rows out) {
  int64_t row = 0;
  // Eight rows go as 4 + 4: a tile of two has too few sums to hide the FMA latency.
  for (; product.rows - row >= kTileRows && product.rows - row != 8; row += kTileRows) {
    tile<Add, kTileRows, Width>(product, row, column, addend, out);
  }
  for (; product.rows - row >= 4; row += 4) tile<Add, 4, Width>(product, row, column, addend, out);
  for (; product.rows - row >= 2; row += 2) tile<Add, 2, Width>(product, row, column, addend, out);
  if (row < product.rows) tile<Add, 1, Width>(product, row, column, addend, out);
}

template <bool Add, int Width = kTileVectors>
void panels(const Product& product, int64_t column, Addend addend, Rows out) {
  for (; column + Width * kLanes <= product.columns; column += Width * kLanes) {
    panel<Add, Width>(product, column, addend, out);
  }
  if constexpr (Width > 1) panels<Add, Width / 2>(product, column, addend, out);
}

}  // namespace

void multiply(const Product& product, Rows out) { panels<false>(product, 0, {}, out); }

void multiply_add(const Product& product, const float* keep, const float* base, Rows out) {
  panels<true>(product, 0, {keep, base}, out);
}

}  // namespace cpuops::CPUOPS_ISA
