// The two passes over a matrix that make R8's blocks. See Note [R8].
#include "kernels/linear/quantize.h"
#include "kernels/linear/rounding.h"

namespace cpuops::CPUOPS_ISA {
namespace {

float add_sizes(const float* row, int64_t inputs, const float* inverses, float* squares,
                float* peaks) {
  LargestSize largest, evened;
  for (int64_t i = 0; i < inputs; i += kLanes) {
    largest.add(load(row + i));
    evened.add(load(row + i) * load(inverses + i));
  }
  const Vec peak = at_least(splat(evened.value()), splat(__FLT_MIN__));
  for (int64_t i = 0; i < inputs; i += kLanes) {
    const Vec size = abs(load(row + i) * load(inverses + i)) / peak;
    store(squares + i, load(squares + i) + size * size);
    store(peaks + i, at_least(load(peaks + i), size));
  }
  return largest.value();
}

// Each lane's partner in its pair of inputs.
CPUOPS_INLINE Vec partners(Vec x) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof x)));
  return Vec(Pairs(x) << 32 | Pairs(x) >> 32);
}

void round(const float* row, int64_t inputs, uint8_t* to) {
  LargestSize least_scale;  // that keeps the codes and their pairs in bounds
  for (int64_t i = 0; i < inputs; i += kLanes) {
    const Vec x = load(row + i);
    least_scale.add(x / 127.0f);
    least_scale.add((x + partners(x)) / 128.0f);
  }
  const float scale = least_scale.value();
  std::memcpy(to, &scale, sizeof scale);

  VecI is_second = {};
  for (int lane = 1; lane < kLanes; lane += 2) is_second[lane] = -1;
  for (int64_t i = 0; i < inputs; i += kLanes) {
    const Vec codes = rounded(clamp(load(row + i) / (scale > 0 ? scale : 1), -127, 127));
    // Rounding can take a pair just past its bound. Its second code then gives way.
    const Vec sums = codes + partners(codes), excess = sums - clamp(sums, -128, 128);
    int8_t bytes[kLanes];
    store_bytes(bytes, truncated(is_second ? codes - excess : codes));
    uint8_t* const own = to + sizeof scale + i;
    i + kLanes <= inputs ? std::memcpy(own, bytes, kLanes) : std::memcpy(own, bytes, inputs - i);
  }
}

}  // namespace

extern const linear::R8Quantizer r8_quantizer = {add_sizes, round};

}  // namespace cpuops::CPUOPS_ISA
