// The scheduler that every op uses: one parallel region on torch's pool, with no barrier inside.
// Items never share a sum, so which thread runs one does not show in the result.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>

#include "ops/partition.h"

namespace cpuops {

// One thread's share of a job.
class Work {
 public:
  Work(const Partition& partition, int64_t thread, std::atomic<int64_t>& unclaimed)
      : partition_(partition), own_(partition.own_range(thread)), unclaimed_(unclaimed) {}

  bool next(Range& range) {
    if (own_.begin < own_.end) {
      range = own_;
      own_ = {};
      return true;
    }
    if (partition_.owned == partition_.items) return false;
    range.begin = unclaimed_.fetch_add(partition_.claim, std::memory_order_relaxed);
    range.end = std::min(range.begin + partition_.claim, partition_.items);
    return range.begin < range.end;
  }

  template <class Body>
  void for_each(Body body) {
    for (Range range; next(range);) {
      for (int64_t item = range.begin; item < range.end; ++item) body(item);
    }
  }

 private:
  const Partition& partition_;
  Range own_;
  std::atomic<int64_t>& unclaimed_;
};

// The threads that a job started here may use.
int64_t available_threads();

// Calls `per_thread` once on each thread that takes part. `item_time` is in rough nanoseconds.
void parallel(int64_t items, double item_time, c10::function_ref<void(Work&)> per_thread);

// This thread's reusable buffer, aligned to a cache line and valid until the thread's next call.
float* thread_scratch(int64_t floats);

}  // namespace cpuops
