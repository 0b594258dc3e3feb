#include "kernels/dense.h"
#include "kernels/elements.h"
#include "kernels/matmul.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A panel of weights stays in L1 while the rows pass it, and the rows and their sums in L2.
constexpr int64_t kPanelOutputs = kTileColumns < kLineFloats ? kLineFloats : kTileColumns;
constexpr int64_t kDepth = 128;
constexpr int64_t kMostRows = 192, kMostOutputs = 256;

// The extra line keeps a column of rows from landing in a few cache sets.
struct Scratch {
  float panel[kDepth * kPanelOutputs];
  float x[(kMostRows + kLineFloats) * (kDepth + kLineFloats)];
  float sums[kMostOutputs / kPanelOutputs][kMostRows * kPanelOutputs];
};

// In the order that it has in memory, since its elements are only broadcast.
Scalars widen_rows(Matrix x, int64_t rows, int64_t depth, float* to) {
  const bool is_transposed = x.row_stride == 1 && x.column_stride != 1;
  const Rows wide = {to, (is_transposed ? kMostRows : kDepth) + kLineFloats};
  is_transposed ? load_tile(x.transposed(), depth, rows, to, wide.stride)
                : load_tile(x, rows, depth, to, wide.stride);
  return is_transposed ? wide.transposed() : wide.scalars();
}

void multiply_tile(const DenseTile& tile, float* memory) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
  const auto for_each_panel = [&](auto body) {
    for (int64_t n = 0; n < tile.outputs; n += kPanelOutputs) {
      body(n, lesser(kPanelOutputs, tile.outputs - n),
           Rows{scratch.sums[n / kPanelOutputs], kPanelOutputs});
    }
  };
  for_each_panel([&](int64_t n, int64_t outputs, Rows sums) {
    const Matrix base = tile.base.from(0, n);
    if (base.data) return load_tile(base, tile.rows, outputs, sums.data, sums.stride);
    std::memset(sums.data, 0, tile.rows * sums.stride * sizeof(float));
  });
  for (int64_t k = 0; k < tile.inputs; k += kDepth) {
    const int64_t depth = lesser(kDepth, tile.inputs - k);
    const Scalars x = widen_rows(tile.x.from(0, k), tile.rows, depth, scratch.x);
    for_each_panel([&](int64_t n, int64_t outputs, Rows sums) {
      const Rows panel = {scratch.panel, kPanelOutputs};
      load_tile(tile.weight.from(n, k).transposed(), depth, outputs, panel.data, panel.stride);
      if (k + kDepth < tile.inputs) {
        for (int64_t i = 0; i < outputs; ++i)
          prefetch_row(tile.weight.from(n, k + kDepth), i, kDepth);
      }
      multiply_add({tile.rows, whole_vectors(outputs), depth, x, panel}, nullptr, sums, sums);
    });
  }
  for_each_panel([&](int64_t n, int64_t outputs, Rows sums) {
    store_tile(sums.data, sums.stride, tile.rows, outputs, tile.out.from(0, n));
  });
}

// Widening the weights takes about as long as sixteen more rows.
double time(int64_t rows, int64_t outputs) { return (rows + 16) * outputs * kFmaTime / kLanes; }

}  // namespace

extern const DenseKernels widened_kernels = {
    {kTileRows, kMostRows, kPanelOutputs, kMostOutputs, sizeof(Scratch) / sizeof(float), time},
    multiply_tile};

}  // namespace cpuops::CPUOPS_ISA
