// How a job of equal items is shared among threads.
//
// Each thread starts on a range of its own, then claims the rest in small pieces from one counter.
// A fixed split leaves fast cores waiting for slow ones, while a counter costs more the more cores
// fight over it. So a short job is split outright and never touches the counter, and a long one
// leaves it half of the work.
#pragma once

#include <algorithm>
#include <cstdint>

namespace cpuops {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range after(int64_t offset) const { return {begin + offset, end + offset}; }
  bool operator==(const Range&) const = default;
};

struct Partition {
  // Times are rough nanoseconds on one core.
  static constexpr double kWorthThreads = 4'000;  // saved; waking the pool costs up to that
  static constexpr double kWorthTeam = 1'000;     // likewise, for threads that are awake
  static constexpr double kWorthClaims = 40'000;  // of one thread's share
  static constexpr double kLeastClaim = 10'000;
  static constexpr int64_t kMostClaimsPerThread = 32;

  int64_t items;
  int64_t threads;
  int64_t owned;  // the first items, dealt out evenly beforehand
  int64_t claim;  // how many of the others are claimed at a time

  static Partition of(int64_t items, double item_time, int64_t available_threads,
                      double worth_threads = kWorthThreads) {
    const double total = items * item_time;
    // The whole pool wakes however few threads are asked for, so all of them may as well work.
    const int64_t threads = std::min(items, available_threads);
    if (threads <= 1 || total - total / threads < worth_threads) return {items, 1, items, 1};
    if (total / threads < kWorthClaims) return {items, threads, items, 1};
    const int64_t owned = std::max<int64_t>(items / threads / 2, 1) * threads;
    const int64_t claim = std::max<int64_t>(
        {1, int64_t(kLeastClaim / item_time), (items - owned) / (threads * kMostClaimsPerThread)});
    return {items, threads, owned, claim};
  }

  Range own_range(int64_t thread) const {
    const auto start = [&](int64_t t) {
      return owned / threads * t + std::min(t, owned % threads);
    };
    return {start(thread), start(thread + 1)};
  }
};

}  // namespace cpuops
