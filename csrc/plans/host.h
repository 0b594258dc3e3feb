// What the plans take from the program around them. ops/host.cpp lends them torch's.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plans/function_ref.h"

namespace cpuops::host {

// The threads that a job started here may use.
int64_t threads();

// Calls run(first, last) in one parallel region, on ranges that cover 0 to `threads`.
void run_on_threads(int64_t threads, FunctionRef<void(int64_t, int64_t)> run);

// Aligned to a cache line. It throws if there is no room.
void* allocate(size_t bytes);
void release(void* memory);

}  // namespace cpuops::host
