#include "kernels/recurrent.h"

#include "kernels/curves.h"

namespace cpuops::CPUOPS_ISA {
namespace {

CPUOPS_INLINE Vec sum_at(Gates gates, int64_t index) {
  return load(gates.of_input + index) + load(gates.of_hidden + index);
}

CPUOPS_INLINE void store_both(const GateGradients& grads, int gate, int64_t index, Vec value) {
  store(grads.of_input + gate * grads.stride + index, value);
  store(grads.of_hidden + gate * grads.stride + index, value);
}

CPUOPS_INLINE Vec tanh(Vec x) { return SoftCap(1).value(x); }

// tanh(x)·sigmoid(gate), with one division.
CPUOPS_INLINE Vec gated_tanh(Vec x, Vec gate) {
  const Fraction parts = SoftCap(1).fraction(x);
  return parts.numerator / (parts.denominator * inverse_sigmoid(gate));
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

void lstm_backward(Gates gates, const float* cell, const GateGradients& grads) {
  const int64_t width = gates.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec admit = sigmoid(sum_at(gates, i)), keep = sigmoid(sum_at(gates, width + i));
    const Vec fresh = tanh(sum_at(gates, 2 * width + i));
    const Vec emit = sigmoid(sum_at(gates, 3 * width + i));
    const Vec before = load(cell + i), shown = tanh(keep * before + admit * fresh);
    const Vec of_hidden = load(grads.hidden + i) * emit;
    const Vec of_cell = load(grads.carried + i) + of_hidden * (1.0f - shown * shown);
    store(grads.carried + i, of_cell * keep);
    store_both(grads, 0, i, of_cell * fresh * admit * (1.0f - admit));
    store_both(grads, 1, i, of_cell * before * keep * (1.0f - keep));
    store_both(grads, 2, i, of_cell * admit * (1.0f - fresh * fresh));
    store_both(grads, 3, i, of_hidden * shown * (1.0f - emit));
  }
}

void gru(Gates gates, float* hidden, float*) {
  const int64_t width = gates.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec recalled = load(gates.of_hidden + 2 * width + i) / inverse_sigmoid(sum_at(gates, i));
    const Vec fresh = tanh(load(gates.of_input + 2 * width + i) + recalled);
    const Vec kept = (load(hidden + i) - fresh) / inverse_sigmoid(sum_at(gates, width + i));
    store(hidden + i, fresh + kept);
  }
}

void gru_backward(Gates gates, const float* hidden, const GateGradients& grads) {
  const int64_t width = gates.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec recall = sigmoid(sum_at(gates, i)), keep = sigmoid(sum_at(gates, width + i));
    const Vec recalled = recall * load(gates.of_hidden + 2 * width + i);
    const Vec fresh = tanh(load(gates.of_input + 2 * width + i) + recalled);
    const Vec of_state = load(grads.hidden + i) + load(grads.carried + i);
    const Vec of_sum = of_state * (1.0f - keep) * (1.0f - fresh * fresh);
    store(grads.carried + i, of_state * keep);
    store_both(grads, 0, i, of_sum * recalled * (1.0f - recall));
    store_both(grads, 1, i, of_state * (load(hidden + i) - fresh) * keep * (1.0f - keep));
    store(grads.of_input + 2 * grads.stride + i, of_sum);
    store(grads.of_hidden + 2 * grads.stride + i, of_sum * recall);
  }
}

}  // namespace

extern const RecurrentKernels recurrent_kernels = {{lstm, lstm_backward}, {gru, gru_backward}};

}  // namespace cpuops::CPUOPS_ISA
