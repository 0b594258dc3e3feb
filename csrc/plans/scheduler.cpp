#include "plans/scheduler.h"

#include <pthread.h>

#include <chrono>
#include <set>
#include <utility>

#include "plans/team.h"

namespace cpuops {
namespace {

std::atomic<bool> fixed_split = false;

struct JobLog {
  bool enabled = false;
  std::vector<int64_t> rows;
};
thread_local JobLog job_log;

struct Rehearsal {
  int64_t threads = 0;
  double overlapped_seconds = 0;

  void share(int64_t shares, FunctionRef<void(int64_t, int64_t)> run) {
    const double start = clock_seconds();
    double longest = 0, last = start;
    for (int64_t i = 0; i < shares; ++i) {
      run(i, i + 1);
      const double before = std::exchange(last, clock_seconds());
      longest = std::max(longest, last - before);
    }
    overlapped_seconds += last - start - longest;
  }
};
thread_local Rehearsal rehearsal;

// While a thread works on a shared job, it runs any other job by itself.
class Busy {
 public:
  Busy() { now = true; }
  ~Busy() { now = false; }

  static inline thread_local bool now = false;
};

void run_job(int64_t items, double item_time, const Weighing* weighing,
             FunctionRef<void(Work&)> per_thread) {
  if (items == 0) return;
  Team* const team = Team::current();
  Partition partition = Partition::of(items, item_time, available_threads(),
                                      team ? Partition::kWorthTeam : Partition::kWorthThreads);
  if (fixed_split || rehearsal.threads) partition.owned = items;

  // The counter has two cache lines to itself, as some CPUs fetch them in pairs.
  struct alignas(128) {
    std::atomic<int64_t> value;
  } unclaimed{partition.owned};
  std::vector<pthread_t> runners(job_log.enabled ? partition.threads : 0);
  const auto run = [&](int64_t first, int64_t last) {
    for (int64_t thread = first; thread < last; ++thread) {
      if (!runners.empty()) runners[thread] = pthread_self();
      Work work(partition, weighing, thread, unclaimed.value);
      per_thread(work);
    }
  };
  if (partition.threads == 1) {
    run(0, 1);
  } else {
    const auto share = [&](int64_t first, int64_t last) {
      const Busy busy;
      run(first, last);
    };
    if (rehearsal.threads) {
      rehearsal.share(partition.threads, share);
    } else {
      team ? team->share(partition.threads, share) : host::run_on_threads(partition.threads, share);
    }
  }

  if (runners.empty()) return;
  const int64_t distinct = std::set(runners.begin(), runners.end()).size();
  job_log.rows.insert(job_log.rows.end(), {items, partition.threads, distinct});
}

}  // namespace

int64_t available_threads() {
  if (Busy::now) return 1;
  if (rehearsal.threads) return rehearsal.threads;
  return Team::current() ? Team::current()->size() : host::threads();
}

void parallel(int64_t items, double item_time, FunctionRef<void(Work&)> per_thread) {
  run_job(items, item_time, nullptr, per_thread);
}

void parallel(const Weighing& weighing, FunctionRef<void(Work&)> per_thread) {
  if (weighing.items() > 0) run_job(weighing.items(), weighing.mean_time(), &weighing, per_thread);
}

void use_fixed_split(bool fixed) { fixed_split = fixed; }

void rehearse(int64_t threads) { rehearsal.threads = threads; }

double clock_seconds() {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  return now.count() - rehearsal.overlapped_seconds;
}

std::vector<int64_t> log_jobs(bool enabled) {
  job_log.enabled = enabled;
  return std::exchange(job_log.rows, {});
}

}  // namespace cpuops
