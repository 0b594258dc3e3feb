#include "plans/rows.h"

#include "plans/scheduler.h"

namespace cpuops {
namespace {

// Calls body(row, column, count) for runs that cover the matrix. Rows are cut into pieces, so that
// even a single row can keep many threads busy.
template <class Body>
void for_each_run(int64_t rows, int64_t columns, double element_time, Body body) {
  constexpr int64_t kPiece = 128;
  const int64_t pieces = ceil_div(columns, kPiece);
  parallel(rows * pieces, element_time * std::min(columns, kPiece), [&](Work& work) {
    for (Range range; work.next(range);) {
      for (int64_t item = range.begin; item < range.end;) {
        const int64_t row = item / pieces, first = item % pieces;
        const int64_t last = std::min(pieces, first + range.end - item);
        body(row, first * kPiece, std::min(columns, last * kPiece) - first * kPiece);
        item += last - first;
      }
    }
  });
}

}  // namespace

void activation_forward(const Isa& isa, const Activation& activation, int64_t rows, int64_t columns,
                        Matrix gate, Matrix up, Matrix out) {
  const auto kernel = isa.activation.forward;
  for_each_run(rows, columns, isa.activation.element_time(activation),
               [&](int64_t r, int64_t c, int64_t count) {
                 kernel(activation, out.dtype, count, gate.from(r, c).data, up.from(r, c).data,
                        out.from(r, c).data);
               });
}

void activation_backward(const Isa& isa, const Activation& activation, int64_t rows,
                         int64_t columns, Matrix gate, Matrix up, Matrix grad_out, Matrix grad_gate,
                         Matrix grad_up) {
  const auto kernel = isa.activation.backward;
  for_each_run(rows, columns, 2 * isa.activation.element_time(activation),
               [&](int64_t r, int64_t c, int64_t count) {
                 kernel(activation, gate.dtype, count, gate.from(r, c).data, up.from(r, c).data,
                        grad_out.from(r, c).data, grad_gate.from(r, c).data,
                        grad_up.from(r, c).data);
               });
}

void sum_rows(const Isa& isa, Matrix from, int64_t rows, int64_t columns, Matrix to) {
  constexpr int64_t kWidth = 256;
  const TileKernels& tile = isa.tile;
  parallel(ceil_div(columns, kWidth), 50.0 * (rows + 1), [&](Work& work) {
    work.for_each([&](int64_t item) {
      const int64_t first = item * kWidth, count = std::min(kWidth, columns - first);
      float sums[kWidth] = {}, row[kWidth] = {};
      for (int64_t r = 0; r < rows; ++r) {
        tile.load(from.from(r, first), 1, count, row, 0);
        for (int64_t c = 0; c < kWidth; ++c) sums[c] += row[c];
      }
      tile.store(sums, 0, 1, count, to.from(0, first));
    });
  });
}

}  // namespace cpuops
