#include "plans/memory.h"

#include <sys/mman.h>

namespace cpuops {

void advise_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: may fail
#endif
}

Buffer::Buffer(int64_t floats) {
  memory_.reset(static_cast<float*>(host::allocate(floats * sizeof(float))));
  advise_huge_pages(data(), floats * sizeof(float));
}

float* thread_scratch(int64_t floats) {
  // A buffer above this size is given back as soon as a call needs much less.
  constexpr int64_t kAlwaysKept = 1 << 21;
  thread_local Buffer buffer;
  thread_local int64_t capacity = 0;
  if (floats > capacity || (capacity > kAlwaysKept && floats < capacity / 4)) {
    buffer = {};
    capacity = 0;
    buffer = Buffer(floats);
    capacity = floats;
  }
  return buffer.data();
}

}  // namespace cpuops
