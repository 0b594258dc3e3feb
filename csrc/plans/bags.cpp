#include "plans/bags.h"

#include "plans/scheduler.h"

namespace cpuops::linear {

void Bags::reduce(const Isa& isa, const Layer& table, Matrix out) const {
  const int64_t count = bounds.size() - 1, width = table.inputs(), room = round_up(width, kGroup);
  if (count == 0) return;
  parallel(count, (1 + double(bounds.back()) / count) * (50 + width), [&](Work& work) {
    float *const total = thread_scratch(2 * room), *const row = total + room;
    work.for_each([&](int64_t bag) {
      std::fill_n(total, room, 0.0f);
      int64_t rows = 0;
      for (int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
        if (indices[i] == padding) continue;
        const int64_t upcoming = indices[std::min(i + kRowsAhead, bounds.back() - 1)];
        isa.linear_float.dequantize_row(table.weights, indices[i], upcoming, row);
        if (mode == Mode::kMax) {
          table.rotate_transposed(isa, row);
          for (int64_t k = 0; k < width; ++k) total[k] = rows ? std::max(total[k], row[k]) : row[k];
        } else {
          const float weight = weights ? weights[i] : 1;
          for (int64_t k = 0; k < width; ++k) total[k] += weight * row[k];
        }
        ++rows;
      }
      if (mode != Mode::kMax) table.rotate_transposed(isa, total);  // once, since it is linear
      for (int64_t k = 0; mode == Mode::kMean && rows > 0 && k < width; ++k) total[k] /= rows;
      isa.tile.store(total, 0, 1, width, out.from(bag));
    });
  });
}

}  // namespace cpuops::linear
