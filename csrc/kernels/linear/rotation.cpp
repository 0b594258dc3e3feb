// The Hadamard rotation that some models apply to a matrix's input.
#include "kernels/linear/linear.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

void hadamard(float* x, int64_t count, int64_t size) {
  // Short distances, within two vectors: each riffle brings the next index bit to the top, where a
  // butterfly pairs whole vectors, and the last one restores the order.
  const float factor = 1 / __builtin_sqrtf(size);
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    Vec pair[2] = {load(x + i) * factor, load(x + i + kLanes) * factor};
    CPUOPS_UNROLL
    for (int distance = kLanes; distance >= 1; distance /= 2) {
      if (distance < size) {
        const Vec sum = pair[0] + pair[1];
        pair[1] = pair[0] - pair[1];
        pair[0] = sum;
      }
      riffle<1>(pair);
    }
    store(x + i, pair[0]);
    store(x + i + kLanes, pair[1]);
  }
  for (int64_t distance = 2 * kLanes; distance < size; distance *= 2) {
    for (float* run = x; run < x + count; run += 2 * distance) {
      for (int64_t i = 0; i < distance; i += kLanes) {
        const Vec a = load(run + i), b = load(run + distance + i);
        store(run + i, a + b);
        store(run + distance + i, a - b);
      }
    }
  }
}

void apply_signs(float* __restrict x, int64_t count, const int8_t* __restrict signs) {
  for (int64_t i = 0; i < count; ++i) x[i] *= signs[i];  // the compiler vectorizes this
}

}  // namespace

extern const linear::RotationKernels rotation_kernels = {hadamard, apply_signs};

}  // namespace cpuops::CPUOPS_ISA
