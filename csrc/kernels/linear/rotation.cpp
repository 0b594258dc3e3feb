// The Hadamard rotations of a matrix's input: R8's own, and the one that some models bring.
#include <utility>

#include "kernels/linear/linear.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using linear::kRun;

// Each lane and the one `Distance` from it become their sum and their difference.
template <int Distance, int... Lane>
CPUOPS_INLINE Vec lane_butterflies(Vec x, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Distance > 1) x = lane_butterflies<Distance / 2>(x, lanes);
  return fma(x, Vec{(Lane & Distance ? -1.0f : 1.0f)...}, Vec{x[Lane ^ Distance]...});
}

CPUOPS_INLINE void butterfly(Vec& a, Vec& b) {
  const Vec sum = a + b;
  b = a - b;
  a = sum;
}

// The stages up to Size, in registers. read(i) gives the vector from element i on.
template <int Size, class Read>
CPUOPS_INLINE void transform_runs(Read read, float* to, int64_t count, float factor) {
  constexpr int kVectors = ceil_div(Size, kLanes), kInLanes = Size < kLanes ? Size : kLanes;
  for (int64_t first = 0; first < count; first += kVectors * kLanes) {
    Vec run[kVectors];
    CPUOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      run[v] = lane_butterflies<kInLanes / 2>(read(first + v * kLanes) * factor,
                                              std::make_integer_sequence<int, kLanes>());
    }
    CPUOPS_UNROLL
    for (int distance = 1; distance < kVectors; distance *= 2) {
      CPUOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (!(v & distance)) butterfly(run[v], run[v + distance]);
      }
    }
    CPUOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + first + v * kLanes, run[v]);
  }
}

template <int Size = kRun>
void short_stages(float* x, int64_t count, int64_t size) {
  if constexpr (Size > 2) {
    if (size < Size) return short_stages<Size / 2>(x, count, size);
  }
  transform_runs<Size>([x](int64_t i) { return load(x + i); }, x, count, 1 / __builtin_sqrtf(size));
}

void hadamard(float* x, int64_t count, int64_t size) {
  if (size == 1) return;
  const int64_t whole = count / kLanes * kLanes;
  short_stages(x, whole, size);
  if (whole < count) {
    float padded[kLanes] = {};
    std::memcpy(padded, x + whole, (count - whole) * sizeof(float));
    short_stages(padded, kLanes, size);
    std::memcpy(x + whole, padded, (count - whole) * sizeof(float));
  }
  for (int64_t distance = kRun; distance < size; distance *= 2) {
    for (float* run = x; run < x + count; run += 2 * distance) {
      for (int64_t i = 0; i < distance; i += kLanes) {
        Vec a = load(run + i), b = load(run + distance + i);
        butterfly(a, b);
        store(run + i, a);
        store(run + distance + i, b);
      }
    }
  }
}

// The compiler vectorizes these loops.
void apply_signs(float* __restrict x, int64_t count, const int8_t* __restrict signs) {
  for (int64_t i = 0; i < count; ++i) x[i] *= signs[i];
}

void apply_factors(const float* from, float* to, int64_t count, const uint8_t* factors) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i] * load_as<float>(factors + 4 * i);
}

void apply_their_signs(float* __restrict x, int64_t count, const uint8_t* __restrict factors) {
  for (int64_t i = 0; i < count; ++i)
    x[i] *= __builtin_copysignf(1, load_as<float>(factors + 4 * i));
}

CPUOPS_INLINE int64_t run_size(int64_t count) {
  int64_t size = kRun;
  while (size > count && size > 1) size /= 2;
  return size;
}

void rotate(const float* from, float* x, int64_t count, const uint8_t* factors) {
  const int64_t size = run_size(count), whole = count & -size, last = count - size;
  const int64_t fused = count & -kRun;
  const auto read = [=](int64_t i) { return load(from + i) * load_as<Vec>(factors + 4 * i); };
  transform_runs<kRun>(read, x, fused, 1 / __builtin_sqrtf(kRun));
  apply_factors(from + fused, x + fused, count - fused, factors + 4 * fused);
  if (!fused) hadamard(x, whole, size);
  if (whole == count) return;
  apply_their_signs(x + last, size, factors + 4 * last);
  hadamard(x + last, size, size);
}

void rotate_transposed(float* x, int64_t count, const uint8_t* factors) {
  const int64_t size = run_size(count), whole = count & -size, last = count - size;
  if (whole < count) {
    hadamard(x + last, size, size);
    apply_their_signs(x + last, size, factors + 4 * last);
  }
  hadamard(x, whole, size);
  apply_factors(x, x, count, factors);
}

}  // namespace

extern const linear::RotationKernels rotation_kernels = {hadamard, apply_signs, rotate,
                                                         rotate_transposed};

}  // namespace cpuops::CPUOPS_ISA
