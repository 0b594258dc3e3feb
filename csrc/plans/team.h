// One parallel region for a whole program of jobs.
//
// The first thread to arrive leads: it runs the program, and offers each job's shares to the
// others, which spin and then yield. Whoever ends a share runs any that nobody has taken: the
// leader from the first on, the others from the last. So a job waits for its work and never for a
// thread, and with more threads than cores, those that have a core do it all.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <vector>

#include "plans/function_ref.h"

namespace cpuops {

class Team {
 public:
  // Returns how many of the program's jobs were shared, each of which ends in a wait.
  static int64_t run(FunctionRef<void()> program);

  // The team that this thread leads, if any.
  static Team* current();

  int64_t size() const { return seats_.size(); }

  // As host::run_on_threads.
  void share(int64_t shares, FunctionRef<void(int64_t, int64_t)> run);

 private:
  enum State { kIdle, kOffered, kTaken, kDismissed };

  // Two cache lines each, as some CPUs fetch them in pairs.
  struct alignas(128) Seat {
    std::atomic<State> state = kIdle;
    const FunctionRef<void(int64_t, int64_t)>* run = nullptr;
    std::exception_ptr error;
  };

  explicit Team(int64_t size) : seats_(size) {}

  void lead(FunctionRef<void()> program);
  void follow(int64_t seat);
  bool take(int64_t seat);  // unless somebody else has

  std::vector<Seat> seats_;
  std::atomic<int64_t> shares_ = 0;  // of the latest job
  // The leader's own, away from what the others read.
  alignas(128) int64_t shared_jobs_ = 0;
  std::exception_ptr error_;
};

}  // namespace cpuops
