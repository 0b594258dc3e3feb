// Lends the plans torch's threads and memory, and shows the scheduler to tests and benchmarks.
#include "plans/host.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <exception>

#include "plans/scheduler.h"

namespace cpuops {
namespace {

// OpenMP's threads do not survive a fork, and a parallel region in the child would wait for them
// forever.
std::atomic<bool> is_forked_child = false;
[[maybe_unused]] const int fork_hook =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

Partition checked_partition(int64_t items, double item_time, int64_t threads) {
  TORCH_CHECK_VALUE(items >= 0 && item_time > 0 && threads > 0 && threads <= 65536,
                    "expected items >= 0, item_time > 0 and 1 to 65536 threads");
  return Partition::of(items, item_time, threads);
}

}  // namespace

int64_t host::threads() {
  return is_forked_child || at::in_parallel_region() ? 1 : at::get_num_threads();
}

// at::parallel_for is inline, so it would use the OpenMP runtime of our compiler: with clang, a
// second pool that knows nothing of torch's. This is the copy that was compiled into torch.
void host::run_on_threads(int64_t threads, FunctionRef<void(int64_t, int64_t)> run) {
  struct Job {
    FunctionRef<void(int64_t, int64_t)> run;
    std::atomic<bool> failed = false;
    std::exception_ptr error = nullptr;  // torch's C interface would reduce it to a code
  } job{run};
  const auto guarded = [](int64_t first, int64_t last, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      job.run(first, last);
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  };
  const AOTITorchError status = torch_parallel_for(0, threads, 1, guarded, &job);
  if (job.error) std::rethrow_exception(job.error);
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torch could not start a parallel region");
}

void* host::allocate(size_t bytes) { return c10::alloc_cpu(bytes); }
void host::release(void* memory) { c10::free_cpu(memory); }

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def("_use_fixed_split(bool fixed) -> ()", &use_fixed_split);
  m.def("_rehearse(int threads) -> ()", [](int64_t threads) {
    TORCH_CHECK_VALUE(threads >= 0 && threads <= 65536, "expected 0 to 65536 threads");
    rehearse(threads);
  });
  m.def("_clock_seconds() -> float", &clock_seconds);
  m.def("_log_jobs(bool enabled) -> int[]", &log_jobs);
  // Returns the claim size, then the boundaries of the threads' own ranges.
  m.def("_partition(int items, float item_time, int threads) -> int[]",
        [](int64_t items, double item_time, int64_t threads) {
          const Partition partition = checked_partition(items, item_time, threads);
          std::vector<int64_t> result = {partition.claim, 0};
          for (int64_t t = 0; t < partition.threads; ++t)
            result.push_back(partition.own_range(t).end);
          return result;
        });
  // For runs of unequal items, returns the threads, then the boundaries of their own ranges and
  // of the pieces that are left to claim.
  m.def("_weighed_partition(int[] counts, float[] item_times, int threads) -> int[]",
        [](at::IntArrayRef counts, at::ArrayRef<double> item_times, int64_t threads) {
          Weighing weighing;
          for (size_t i = 0; i < counts.size(); ++i) {
            checked_partition(counts[i], item_times.at(i), threads);
            weighing.add(counts[i], item_times[i]);
          }
          const Partition partition =
              checked_partition(weighing.items(), weighing.mean_time(), threads);
          std::vector<int64_t> result = {partition.threads, 0};
          Range range;
          for (int64_t t = 0; t < partition.threads; ++t) {
            std::atomic<int64_t> all_claimed = partition.items;
            const bool has_own = Work(partition, &weighing, t, all_claimed).next(range);
            result.push_back(has_own ? range.end : result.back());
          }
          std::atomic<int64_t> unclaimed = partition.owned;
          for (Work work(partition, &weighing, 0, unclaimed); work.next(range);) {
            if (range.end > result.back()) result.push_back(range.end);
          }
          return result;
        });
}

}  // namespace cpuops
