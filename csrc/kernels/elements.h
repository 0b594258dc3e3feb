// Loads that widen the three element types to float vectors, and stores that round them back.
#pragma once

#include "kernels/matrix.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the element type that `dtype` names.
template <class Body>
CPUOPS_INLINE void with_element(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kBFloat16: return body(BFloat16{});
    case DType::kFloat16: return body(Float16{});
  }
}

// Rounds to nearest even, leaving the bfloat16 in the upper half of each lane.
CPUOPS_INLINE VecU round_to_bfloat16(Vec x) {
  const VecU bits = VecU(x);
  const VecU is_nan = VecU(x != x);  // all ones, itself a NaN; rounding could carry a NaN into zero
  return (bits + 0x7fff + ((bits >> 16) & 1)) | is_nan;
}

CPUOPS_INLINE Vec load(const BFloat16* from) { return Vec(load_words(from) << 16); }
CPUOPS_INLINE Vec load(const Float16* from) { return load_float16(from); }
CPUOPS_INLINE void store(BFloat16* to, Vec x) { store_words(to, round_to_bfloat16(x) >> 16); }
CPUOPS_INLINE void store(Float16* to, Vec x) { store_float16(to, x); }

// Up to kLanes elements, `stride` apart. The other lanes are zero, and no other memory is touched.
template <class T>
CPUOPS_INLINE Vec gather(const T* from, int64_t stride, int64_t count) {
  T lanes[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

template <class T>
CPUOPS_INLINE void scatter(T* to, int64_t stride, int64_t count, Vec x) {
  T lanes[kLanes];
  store(lanes, x);
  for (int64_t i = 0; i < count; ++i) to[i * stride] = lanes[i];
}

// Only a hint, so the row may lie outside the matrix. Scattered elements are not worth fetching.
CPUOPS_INLINE void prefetch_row(Matrix matrix, int64_t row, int64_t columns) {
  if (!matrix.data || matrix.column_stride != 1) return;
  const int64_t size = size_of(matrix.dtype), start = row * matrix.row_stride * size;
  for (int64_t byte = 0; byte < columns * size; byte += 64) prefetch(matrix.data, start + byte);
}

// Two vectors' worth of elements, in a lane order that only `store_pair` knows. That lets
// elementwise kernels split bfloat16 into its even and odd elements, which needs no shuffle.
struct Pair {
  Vec first, second;
};

template <class T>
CPUOPS_INLINE Pair load_pair(const T* from) {
  return {load(from), load(from + kLanes)};
}

template <class T>
CPUOPS_INLINE void store_pair(T* to, Pair pair) {
  store(to, pair.first);
  store(to + kLanes, pair.second);
}

CPUOPS_INLINE Pair load_pair(const BFloat16* from) {
  const VecU bits = load_as<VecU>(from);
  return {Vec(bits << 16), Vec(bits & 0xffff0000u)};
}

// Rounds all the elements at once, in 16-bit lanes. A NaN must have a low half of zero, as those
// that arithmetic makes of bfloat16 inputs do: rounding could carry another into zero.
CPUOPS_INLINE void store_pair(BFloat16* to, Pair pair) {
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
  const VecU even = VecU(pair.first), odd = VecU(pair.second);
  const Halves high = Halves((even >> 16) | (odd & 0xffff0000u));
  const Halves low = Halves((even & 0xffff) | (odd << 16));
  const Halves rounded = (low | (high & 1)) > 0x8000 ? high + 1 : high;
  std::memcpy(to, &rounded, sizeof rounded);
}

}  // namespace cpuops::CPUOPS_ISA
