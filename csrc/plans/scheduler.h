// The scheduler that every op uses. A job is one parallel region on the host's pool, or one turn of
// this thread's team (team.h). Items never share a sum, so which thread runs one does not show in
// the result.
#pragma once

#include <atomic>
#include <vector>

#include "plans/memory.h"
#include "plans/partition.h"
#include "plans/weighing.h"

namespace cpuops {

// One thread's share of a job.
class Work {
 public:
  // Without a `weighing` the items are equal.
  Work(const Partition& partition, const Weighing* weighing, int64_t thread,
       std::atomic<int64_t>& unclaimed)
      : partition_(partition),
        weighing_(weighing),
        own_(partition.own_range(thread)),
        unclaimed_(unclaimed) {}

  bool next(Range& range) {
    while (next_slices(range)) {
      if (weighing_) range = {weighing_->item_at(range.begin), weighing_->item_at(range.end)};
      if (range.size() > 0) return true;
    }
    return false;
  }

  template <class Body>
  void for_each(Body body) {
    for (Range range; next(range);) {
      for (int64_t item = range.begin; item < range.end; ++item) body(item);
    }
  }

 private:
  bool next_slices(Range& range) {
    if (own_.size() > 0) {
      range = own_;
      own_ = {};
      return true;
    }
    if (partition_.owned == partition_.items) return false;
    range.begin = unclaimed_.fetch_add(partition_.claim, std::memory_order_relaxed);
    range.end = std::min(range.begin + partition_.claim, partition_.items);
    return range.size() > 0;
  }

  const Partition& partition_;
  const Weighing* const weighing_;
  Range own_;
  std::atomic<int64_t>& unclaimed_;
};

// The most that a job started here can have.
int64_t available_threads();

// Calls `per_thread` once on each thread that takes part. `item_time` is in rough nanoseconds.
void parallel(int64_t items, double item_time, FunctionRef<void(Work&)> per_thread);
void parallel(const Weighing& weighing, FunctionRef<void(Work&)> per_thread);

// For benchmarks: never share work through the counter.
void use_fixed_split(bool fixed);

// For benchmarks: this thread plans its jobs for so many threads, or stops that with 0, and runs
// their shares one after another. `clock_seconds` then counts only the longest share of each.
void rehearse(int64_t threads);
double clock_seconds();

// For tests: returns the items, the threads planned and the threads that ran, for each job of this
// thread since the last call, and starts or stops that log.
std::vector<int64_t> log_jobs(bool enabled);

}  // namespace cpuops
