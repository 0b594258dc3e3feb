// The items of a job with several matrices: for each, its batches of rows by its runs of outputs.
#pragma once

#include "plans/operand.h"
#include "plans/scheduler.h"

namespace cpuops::linear {

class Items {
 public:
  struct Item {
    int64_t part;  // in the order of `add`
    const Tiling& tiling;
    Range rows, outputs;  // `rows` count from the part's first
    int64_t count;        // of the job's items that this stands for
  };

  // `time_factor` is how many such products an item takes.
  void add(const Isa& isa, const Tiling& tiling, const Layer& layer, int time_factor = 1) {
    add(isa, tiling, layer.outputs, time_factor * layer.inputs());
  }

  void add(const Isa& isa, const Tiling& tiling, int64_t outputs, int64_t inputs) {
    const int64_t columns = ceil_div(outputs, tiling.outputs);
    const int64_t count = tiling.all_rows ? tiling.row_batches() * columns : 0;
    parts_.push_back({tiling, outputs, columns, {weighing.items(), weighing.items() + count}});
    weighing.add(count, tiling.item_time(inputs));
    room.fit(isa, tiling);
  }

  // The first of `items`, with any neighbours in its strip. Outputs vary fastest, so that a batch
  // of rows stays in the cache while the weights pass it.
  Item first_of(Range items) const {
    const auto part = std::partition_point(
        parts_.begin(), parts_.end(), [&](const Part& p) { return p.items.end <= items.begin; });
    const int64_t item = items.begin - part->items.begin, width = part->tiling.outputs;
    const int64_t first = item % part->columns * width;
    const int64_t last =
        std::min({first + items.size() * width, round_up(first + width, kStrip), part->outputs});
    return {part - parts_.begin(),
            part->tiling,
            part->tiling.row_batch(item / part->columns),
            {first, last},
            ceil_div(last - first, width)};
  }

  template <class Body>
  void for_each(Work& work, Body body) const {
    for (Range range; work.next(range);) {
      while (range.size() > 0) {
        const Item item = first_of(range);
        body(item);
        range.begin += item.count;
      }
    }
  }

  Weighing weighing;
  Room room;

 private:
  struct Part {
    Tiling tiling;
    int64_t outputs, columns;
    Range items;
  };

  std::vector<Part> parts_;
};

}  // namespace cpuops::linear
