#pragma once

#include <memory>

#include "plans/host.h"

namespace cpuops {

// Faulting in a large fresh buffer 4 KB at a time takes longer than computing what goes in it.
void advise_huge_pages(const void* data, size_t bytes);

// Uninitialized floats, aligned to a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t floats);

  float* data() const { return memory_.get(); }

 private:
  std::unique_ptr<float, void (*)(void*)> memory_{nullptr, host::release};
};

// This thread's reusable buffer, valid until the thread's next call.
float* thread_scratch(int64_t floats);

}  // namespace cpuops
