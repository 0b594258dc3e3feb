#include "ops/parallel.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <exception>
#include <set>

#include "ops/huge_pages.h"

namespace cpuops {
namespace {

// OpenMP's threads do not survive a fork, and a parallel region in the child would wait for them
// forever.
std::atomic<bool> is_forked_child = false;
[[maybe_unused]] const int fork_hook =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

std::atomic<bool> fixed_split = false;

// What the calling thread's jobs looked like, for tests and benchmarks.
struct JobLog {
  bool enabled = false;
  std::vector<int64_t> rows;  // for each job: items, threads planned, distinct threads that ran
};
thread_local JobLog job_log;

// at::parallel_for is inline, so it would use the OpenMP runtime of our compiler: with clang, a
// second pool that knows nothing of torch's. This is the copy that was compiled into torch.
void run_on_torch_threads(int64_t threads, c10::function_ref<void(int64_t, int64_t)> run) {
  struct Job {
    c10::function_ref<void(int64_t, int64_t)> run;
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

}  // namespace

int64_t available_threads() {
  return is_forked_child || at::in_parallel_region() ? 1 : at::get_num_threads();
}

void parallel(int64_t items, double item_time, c10::function_ref<void(Work&)> per_thread) {
  if (items == 0) return;
  Partition partition = Partition::of(items, item_time, available_threads());
  if (fixed_split) partition.owned = items;

  // The counter has two cache lines to itself, as some CPUs fetch them in pairs.
  struct alignas(128) {
    std::atomic<int64_t> value;
  } unclaimed{partition.owned};
  std::vector<pthread_t> runners(job_log.enabled ? partition.threads : 0);
  const auto run = [&](int64_t first, int64_t last) {
    for (int64_t thread = first; thread < last; ++thread) {
      if (!runners.empty()) runners[thread] = pthread_self();
      Work work(partition, thread, unclaimed.value);
      per_thread(work);
    }
  };
  partition.threads == 1 ? run(0, 1) : run_on_torch_threads(partition.threads, run);

  if (runners.empty()) return;
  const int64_t distinct = std::set(runners.begin(), runners.end()).size();
  job_log.rows.insert(job_log.rows.end(), {items, partition.threads, distinct});
}

float* thread_scratch(int64_t floats) {
  // A buffer above this size is given back as soon as a call needs much less.
  constexpr int64_t kAlwaysKept = 1 << 21;
  thread_local std::unique_ptr<void, void (*)(void*)> buffer(nullptr, c10::free_cpu);
  thread_local int64_t capacity = 0;
  if (floats > capacity || (capacity > kAlwaysKept && floats < capacity / 4)) {
    buffer.reset();
    capacity = 0;
    buffer.reset(c10::alloc_cpu(floats * sizeof(float)));
    advise_huge_pages(buffer.get(), floats * sizeof(float));
    capacity = floats;
  }
  return static_cast<float*>(buffer.get());
}

TORCH_LIBRARY_FRAGMENT(cpuops, m) {
  m.def("_use_fixed_split(bool fixed) -> ()", [](bool fixed) { fixed_split = fixed; });
  m.def("_log_jobs(bool enabled) -> int[]", [](bool enabled) {
    job_log.enabled = enabled;
    return std::exchange(job_log.rows, {});
  });
  // Returns the claim size, then the boundaries of the threads' own ranges.
  m.def("_partition(int items, float item_time, int threads) -> int[]",
        [](int64_t items, double item_time, int64_t threads) {
          TORCH_CHECK_VALUE(items >= 0 && item_time > 0 && threads > 0 && threads <= 65536,
                            "expected items >= 0, item_time > 0 and 1 to 65536 threads");
          const Partition partition = Partition::of(items, item_time, threads);
          std::vector<int64_t> result = {partition.claim, 0};
          for (int64_t t = 0; t < partition.threads; ++t)
            result.push_back(partition.own_range(t).end);
          return result;
        });
}

}  // namespace cpuops
