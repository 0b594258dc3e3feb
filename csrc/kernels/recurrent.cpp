#include "kernels/recurrent.h"

#include "kernels/curves.h"

namespace cpuops::CPUOPS_ISA {
namespace {

CPUOPS_INLINE Vec sum_at(Gates gates, int64_t index) {
  return load(gates.of_input + index) + load(gates.of_hidden + index);
}

// tanh(x)·sigmoid(gate), with one division.
CPUOPS_INLINE Vec gated_tanh(Vec x, Vec gate) {
  const Fraction tanh = SoftCap(1).fraction(x);
  return tanh.numerator / (tanh.denominator * inverse_sigmoid(gate));
}

// Two passes keep each chain of operations short enough to overlap with the next vector's.
void lstm(Gates gates, float* cell, float* hidden) {
  const int64_t width = gates.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec kept = load(cell + i) / inverse_sigmoid(sum_at(gates, width + i));
    store(cell + i, kept + gated_tanh(sum_at(gates, 2 * width + i), sum_at(gates, i)));
  }
  for (int64_t i = 0; i < width; i += kLanes)
    store(hidden + i, gated_tanh(load(cell + i), sum_at(gates, 3 * width + i)));
}

void gru(Gates gates, float* hidden) {
  const int64_t width = gates.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec recalled = load(gates.of_hidden + 2 * width + i) / inverse_sigmoid(sum_at(gates, i));
    const Vec fresh = SoftCap(1).value(load(gates.of_input + 2 * width + i) + recalled);
    const Vec kept = (load(hidden + i) - fresh) / inverse_sigmoid(sum_at(gates, width + i));
    store(hidden + i, fresh + kept);
  }
}

}  // namespace

extern const RecurrentKernels recurrent_kernels = {lstm, gru};

}  // namespace cpuops::CPUOPS_ISA
