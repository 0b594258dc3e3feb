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
constexpr int64_t kFewRows = 4, kBatchOutputs = 64;

// The extra line keeps a column of rows from landing in a few cache sets.
struct Scratch {
  float panel[kDepth * kPanelOutputs];
  float x[(kMostRows + kLineFloats) * (kDepth + kLineFloats)];
  float sums[kMostOutputs / kPanelOutputs][kMostRows * kPanelOutputs];
};

Rows widen(Matrix x, int64_t rows, int64_t columns, float factor, Rows to) {
  load_tile(x, rows, columns, to.data, to.stride);
  for (int64_t r = 0; factor != 1 && r < rows; ++r) {
    for (int64_t i = 0; i < columns; i += kLanes) store(to[r] + i, load(to[r] + i) * factor);
  }
  return to;
}

// In the order that it has in memory, since its elements are only broadcast.
Scalars widen_rows(Matrix x, int64_t rows, int64_t depth, float factor, float* to) {
  if (x.row_stride == 1 && x.column_stride != 1)
    return widen(x.transposed(), depth, rows, factor, {to, kMostRows + kLineFloats}).transposed();
  return widen(x, rows, depth, factor, {to, kDepth + kLineFloats}).scalars();
}

// Adds `depth` inputs of a vector of outputs, each of which is a vector of `square`.
CPUOPS_INLINE void add_square(Vec (&square)[kLanes], int64_t depth, int64_t rows, Rows x,
                              Rows sums) {
  riffle<kLaneBits>(square);
  for (int64_t r = 0; r < rows; ++r) {
    Vec sum = load(sums[r]);
    CPUOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < depth) sum = fma(splat(x[r][i]), square[i], sum);
    }
    store(sums[r], sum);
  }
}

// A few rows do not repay a panel of short weights, such as a low-rank adapter's. They take each
// square from its registers, and sum in the same order. One batch of outputs prefetches the next.
template <class T>
void add_few(const DenseTile& tile, int64_t first, Rows x, Rows sums) {
  const int64_t rows = tile.rows, outputs = tile.outputs, stride = tile.weight.row_stride;
  const int64_t end = lesser(first + kBatchOutputs, outputs),
                ahead = kBatchOutputs * stride * sizeof(T);
  for (int64_t k = 0; k < tile.inputs; k += kLanes) {
    const int64_t depth = lesser(kLanes, tile.inputs - k);
    const T* row = static_cast<const T*>(tile.weight.from(first, k).data);
    int64_t n = first;
    // A load may run on into later weights, whose lanes are not used.
    for (; n + kLanes <= end && (outputs - n - kLanes) * stride >= kLanes - depth; n += kLanes) {
      Vec square[kLanes];
      CPUOPS_UNROLL
      for (int i = 0; i < kLanes; ++i, row = unknown(row) + stride) {
        prefetch(row, ahead);
        square[i] = load(row);
      }
      const Rows from = {x.data + k, x.stride}, to = {sums.data + n, sums.stride};
      depth == kLanes ? add_square(square, kLanes, rows, from, to)
                      : add_square(square, depth, rows, from, to);
    }
    for (; n < end; n += kLanes) {
      Vec square[kLanes] = {};
      for (int i = 0; i < lesser(kLanes, end - n); ++i, row += stride)
        square[i] = gather(row, 1, depth);
      add_square(square, depth, rows, {x.data + k, x.stride}, {sums.data + n, sums.stride});
    }
  }
}

void begin_sums(Matrix base, int64_t rows, int64_t outputs, Rows sums) {
  if (base.data) return load_tile(base, rows, outputs, sums.data, sums.stride);
  std::memset(sums.data, 0, rows * sums.stride * sizeof(float));
}

void multiply_tile(const DenseTile& tile, float* memory) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
  if (tile.rows <= kFewRows && tile.inputs <= kDepth && tile.weight.column_stride == 1) {
    for (int64_t n = 0; n < kBatchOutputs; ++n) prefetch_row(tile.weight, n, tile.inputs);
    const Rows x = widen(tile.x, tile.rows, tile.inputs, tile.factor, {scratch.x, kDepth});
    const Rows sums = {scratch.sums[0], kMostOutputs};
    begin_sums(tile.base, tile.rows, tile.outputs, sums);
    with_element(tile.weight.dtype, [&]<class T>(T) {
      for (int64_t n = 0; n < tile.outputs; n += kBatchOutputs) add_few<T>(tile, n, x, sums);
    });
    return store_tile(sums.data, sums.stride, tile.rows, tile.outputs, tile.out);
  }
  const auto for_each_panel = [&](auto body) {
    for (int64_t n = 0; n < tile.outputs; n += kPanelOutputs) {
      body(n, lesser(kPanelOutputs, tile.outputs - n),
           Rows{scratch.sums[n / kPanelOutputs], kPanelOutputs});
    }
  };
  for_each_panel([&](int64_t n, int64_t outputs, Rows sums) {
    begin_sums(tile.base.from(0, n), tile.rows, outputs, sums);
  });
  for (int64_t k = 0; k < tile.inputs; k += kDepth) {
    const int64_t depth = lesser(kDepth, tile.inputs - k);
    const Scalars x = widen_rows(tile.x.from(0, k), tile.rows, depth, tile.factor, scratch.x);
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
