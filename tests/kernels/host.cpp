// The plans' host here: three plain threads, and memory from malloc, which the sanitizers watch.
#include "plans/host.h"

#include <cstdlib>
#include <thread>
#include <vector>

namespace cpuops {

int64_t host::threads() { return 3; }

void host::run_on_threads(int64_t threads, FunctionRef<void(int64_t, int64_t)> run) {
  std::vector<std::thread> others;
  for (int64_t i = 1; i < threads; ++i) others.emplace_back([=] { run(i, i + 1); });
  run(0, 1);
  for (std::thread& other : others) other.join();
}

void* host::allocate(size_t bytes) {
  void* memory = nullptr;
  if (bytes && posix_memalign(&memory, 64, bytes) != 0) throw std::bad_alloc();
  return memory;
}

void host::release(void* memory) { std::free(memory); }

}  // namespace cpuops
