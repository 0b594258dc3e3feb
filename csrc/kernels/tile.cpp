#include "kernels/tile.h"

#include "kernels/elements.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A convolution's taps and history are usually stored four to a channel.
CPUOPS_INLINE bool is_four_interleaved(Matrix matrix, int64_t rows) {
  return rows == 4 && matrix.row_stride == 1 && matrix.column_stride == 4;
}

// Transposes N rows × kLanes columns whose N vectors lie `step` elements apart.
template <int N, class T>
CPUOPS_INLINE void load_transposed(const T* from, int64_t step, float* to, int64_t to_stride) {
  Vec block[N];
  CPUOPS_UNROLL
  for (int i = 0; i < N; ++i) block[i] = load(from + i * step);
  riffle<kLaneBits>(block);
  CPUOPS_UNROLL
  for (int i = 0; i < N; ++i) store(to + i * to_stride, block[i]);
}

template <int N, class T>
CPUOPS_INLINE void store_transposed(const float* from, int64_t from_stride, T* to, int64_t step) {
  Vec block[N];
  CPUOPS_UNROLL
  for (int i = 0; i < N; ++i) block[i] = load(from + i * from_stride);
  riffle<N == 4 ? 2 : kLaneBits>(block);
  CPUOPS_UNROLL
  for (int i = 0; i < N; ++i) store(to + i * step, block[i]);
}

// Visits a rows × columns tile by the widest moves that its strides allow. Each callback gets the
// row and column where its piece starts.
template <class Run, class Square, class Four, class Lanes>
CPUOPS_INLINE void visit(Matrix matrix, int64_t rows, int64_t columns, Run run, Square square,
                         Four four, Lanes lanes) {
  const int64_t vector_columns = columns / kLanes * kLanes;
  int64_t done_rows = 0;
  if (matrix.column_stride == 1) {
    done_rows = rows;
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < vector_columns; c += kLanes) run(r, c);
    }
  } else if (is_four_interleaved(matrix, rows)) {
    done_rows = rows;
    for (int64_t c = 0; c < vector_columns; c += kLanes) four(c);
  } else if (matrix.row_stride == 1) {
    done_rows = rows / kLanes * kLanes;
    for (int64_t c = 0; c < vector_columns; c += kLanes) {
      for (int64_t r = 0; r < done_rows; r += kLanes) square(r, c);
    }
  }
  for (int64_t r = vector_columns == columns ? done_rows : 0; r < rows; ++r) {
    for (int64_t c = r < done_rows ? vector_columns : 0; c < columns; c += kLanes) {
      lanes(r, c, lesser(kLanes, columns - c));
    }
  }
}

}  // namespace

void load_tile(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  with_element(from.dtype, [=]<class T>(T) {
    const auto at = [=](int64_t r, int64_t c) {
      return static_cast<const T*>(from.data) + r * from.row_stride + c * from.column_stride;
    };
    const auto run = [=](int64_t r, int64_t c) {
      store(to + r * to_stride + c, load(at(r, 0) + c));
    };
    const auto square = [=](int64_t r, int64_t c) {
      load_transposed<kLanes>(at(r, c), from.column_stride, to + r * to_stride + c, to_stride);
    };
    const auto four = [=](int64_t c) { load_transposed<4>(at(0, c), kLanes, to + c, to_stride); };
    const auto lanes = [=](int64_t r, int64_t c, int64_t count) {
      store(to + r * to_stride + c, gather(at(r, c), from.column_stride, count));
    };
    visit(from, rows, columns, run, square, four, lanes);
  });
}

void store_tile(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to) {
  with_element(to.dtype, [=]<class T>(T) {
    const auto at = [=](int64_t r, int64_t c) {
      return static_cast<T*>(to.data) + r * to.row_stride + c * to.column_stride;
    };
    const auto run = [=](int64_t r, int64_t c) {
      store(at(r, 0) + c, load(from + r * from_stride + c));
    };
    const auto square = [=](int64_t r, int64_t c) {
      store_transposed<kLanes>(from + r * from_stride + c, from_stride, at(r, c), to.column_stride);
    };
    const auto four = [=](int64_t c) {
      store_transposed<4>(from + c, from_stride, at(0, c), kLanes);
    };
    const auto lanes = [=](int64_t r, int64_t c, int64_t count) {
      scatter(at(r, c), to.column_stride, count, load(from + r * from_stride + c));
    };
    visit(to, rows, columns, run, square, four, lanes);
  });
}

extern const TileKernels tile_kernels = {load_tile, store_tile};

}  // namespace cpuops::CPUOPS_ISA
