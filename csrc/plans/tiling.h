// How a matrix product is cut into items of work, from the sizes that its kernel asks for.
#pragma once

#include "kernels/matrix.h"
#include "plans/partition.h"

namespace cpuops {

// The size of the fewest nearly equal parts of `total` that are at most `most`, in whole `units`.
inline int64_t even_share(int64_t total, int64_t most, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

struct Tiling {
  const Tiles* tiles;
  int64_t all_rows, rows, outputs;

  // The widest items that keep the threads busy, or else the narrowest.
  static Tiling of(const Tiles& tiles, int64_t all_rows, int64_t all_outputs, int64_t threads) {
    if (all_rows == 0) return {&tiles, 0, 1, tiles.most_outputs};
    const int64_t rows = std::min(all_rows, even_share(all_rows, tiles.most_rows, tiles.row_step));
    Tiling tiling = {&tiles, all_rows, rows, tiles.most_outputs};
    while (tiling.outputs > tiles.least_outputs && !tiling.keeps_busy(threads, all_outputs))
      tiling.outputs /= 2;
    return tiling;
  }

  // With fewer items than this, threads stand idle at the end of a job.
  bool keeps_busy(int64_t threads, int64_t all_outputs) const {
    return row_batches() * (all_outputs / outputs) >= 4 * threads;
  }

  double item_time(int64_t inputs) const { return outputs + inputs * tiles->time(rows, outputs); }

  int64_t row_batches() const { return ceil_div(all_rows, rows); }
  Range row_batch(int64_t index) const {
    return {index * rows, std::min((index + 1) * rows, all_rows)};
  }
};

}  // namespace cpuops
