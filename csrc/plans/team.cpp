#include "plans/team.h"

#include <thread>
#include <utility>

#include "plans/host.h"

namespace cpuops {
namespace {

thread_local Team* led_team = nullptr;

// Most waits end within the spin. After it, the core may be needed by the very thread awaited.
template <class Condition>
void wait_until(Condition holds) {
  constexpr int kSpins = 256;
  for (int spins = 0; !holds(); ++spins) {
    if (spins >= kSpins) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

}  // namespace

int64_t Team::run(FunctionRef<void()> program) {
  Team team(host::threads());
  std::atomic<int64_t> arrivals = 0;
  host::run_on_threads(team.size(), [&](int64_t, int64_t) {
    const int64_t seat = arrivals++;
    seat == 0 ? team.lead(program) : team.follow(seat);
  });
  if (team.error_) std::rethrow_exception(team.error_);
  return team.shared_jobs_;
}

Team* Team::current() { return led_team; }

void Team::lead(FunctionRef<void()> program) {
  led_team = this;
  try {
    program();
  } catch (...) {
    error_ = std::current_exception();
  }
  led_team = nullptr;
  for (Seat& seat : seats_) seat.state.store(kDismissed, std::memory_order_release);
}

void Team::follow(int64_t seat) {
  for (State state = kIdle; state != kDismissed;) {
    wait_until([&] {
      state = seats_[seat].state.load(std::memory_order_acquire);
      return state == kOffered || state == kDismissed;
    });
    take(seat);
    for (int64_t other = shares_.load(std::memory_order_relaxed) - 1; other > 0; --other) {
      if (other != seat && !take(other)) break;
    }
  }
}

bool Team::take(int64_t index) {
  Seat& seat = seats_[index];
  State offered = kOffered;
  // Loads overlap, where a row of failing exchanges would fetch each thread's line in turn.
  if (seat.state.load(std::memory_order_relaxed) != kOffered ||
      !seat.state.compare_exchange_strong(offered, kTaken, std::memory_order_acquire))
    return false;
  try {
    (*seat.run)(index, index + 1);
  } catch (...) {
    seat.error = std::current_exception();
  }
  seat.state.store(kIdle, std::memory_order_release);
  return true;
}

void Team::share(int64_t shares, FunctionRef<void(int64_t, int64_t)> run) {
  ++shared_jobs_;
  // A store would take the line from every reader, and most jobs have as many shares as the last.
  if (shares_.load(std::memory_order_relaxed) != shares)
    shares_.store(shares, std::memory_order_relaxed);
  for (int64_t i = shares - 1; i >= 0; --i) {
    seats_[i].run = &run;
    seats_[i].state.store(kOffered, std::memory_order_release);
  }
  for (int64_t i = 0; i < shares; ++i) take(i);
  std::exception_ptr error;
  for (int64_t i = 0; i < shares; ++i) {
    wait_until([&] { return seats_[i].state.load(std::memory_order_acquire) == kIdle; });
    if (seats_[i].error) error = std::exchange(seats_[i].error, nullptr);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace cpuops
