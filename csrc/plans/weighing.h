// Unequal items, seen as as many equal slices of their total time.
//
// The scheduler shares the slices out as it does equal items, and each range of slices stands for
// the items that lie in that stretch of time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace cpuops {

class Weighing {
 public:
  // Appends `count` items that each take `item_time`, in rough nanoseconds.
  void add(int64_t count, double item_time) {
    if (count == 0) return;
    runs_.push_back({items_, count, time_, item_time});
    items_ += count;
    time_ += count * item_time;
  }

  int64_t items() const { return items_; }
  double mean_time() const { return time_ / items_; }

  // The boundary between items that is nearest to the start of `slice`.
  int64_t item_at(int64_t slice) const {
    if (slice >= items_ || runs_.size() == 1) return slice;
    const double time = slice * mean_time();
    const Run& run = *--std::partition_point(runs_.begin(), runs_.end(),
                                             [&](const Run& run) { return run.start <= time; });
    return run.first +
           std::min<int64_t>(std::llround((time - run.start) / run.item_time), run.count);
  }

 private:
  struct Run {
    int64_t first, count;
    double start, item_time;
  };

  std::vector<Run> runs_;
  int64_t items_ = 0;
  double time_ = 0;
};

}  // namespace cpuops
