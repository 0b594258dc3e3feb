#include "kernels/conv.h"

#include "kernels/curves.h"
#include "kernels/matmul.h"
#include "kernels/tile.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// Tokens staged at a time: a cache line of bfloat16 when time is the unit-stride axis.
constexpr int64_t kBatch = 32;

// A sliding window of inputs in float, channels along the lanes: the history, then a batch.
struct Window {
  Window(const ConvStrip& strip, Arena& arena)
      : strip(strip),
        stride(round_up(strip.channels, kLineFloats)),
        weight{arena.take((strip.taps + 1) * stride), stride},
        inputs{arena.take((strip.history + kBatch) * stride), stride},
        results{arena.take(kBatch * stride), stride},
        grad_inputs{arena.take((strip.history + kBatch) * stride), stride} {}

  void load_or_zero(Matrix from, int64_t rows, float* to) const {
    if (from.data) return load_tile(from, rows, strip.channels, to, stride);
    std::memset(to, 0, rows * stride * sizeof(float));
  }

  void start() const {
    load_tile(strip.weight, strip.taps, strip.channels, weight.data, stride);
    load_or_zero(strip.bias, 1, weight[strip.taps]);
    load_or_zero(strip.initial_state, strip.history, inputs.data);
  }

  int64_t read(int64_t first) const {
    const int64_t count = lesser(kBatch, strip.tokens - first);
    load_tile(strip.x.from(first), count, strip.channels, inputs[strip.history], stride);
    return count;
  }

  void slide(Rows rows, int64_t count) const {
    std::memmove(rows.data, rows[count], strip.history * stride * sizeof(float));
  }

  // Calls finish(result's address, sum) for each vector of a batch. Taps is 0 for any number.
  template <int Taps, class Finish>
  CPUOPS_INLINE_MEMBER void convolve_taps(int64_t count, Finish finish) const {
    const int64_t taps = Taps ? Taps : strip.taps;
    const Rows first_tap = inputs.from(strip.history - (taps - 1));
    for (int64_t t = 0; t < count; ++t) {
      for (int64_t c = 0; c < strip.channels; c += kLanes) {
        Vec sum = load(weight[taps] + c);
        for (int64_t w = 0; w < taps; ++w)
          sum = fma(load(weight[w] + c), load(first_tap[t + w] + c), sum);
        finish(results[t] + c, sum);
      }
    }
  }

  template <class Finish>
  CPUOPS_INLINE_MEMBER void convolve(int64_t count, Finish finish) const {
    strip.taps == 4 ? convolve_taps<4>(count, finish) : convolve_taps<0>(count, finish);
  }

  const ConvStrip& strip;
  const int64_t stride;
  const Rows weight;  // the taps, then the bias
  const Rows inputs, results, grad_inputs;
};

int64_t scratch_floats(const ConvStrip& strip) {
  Arena arena{};
  const Window window(strip, arena);
  return arena.used;
}

void forward(const ConvStrip& strip, Matrix out, Matrix final_state, float* scratch) {
  Arena arena{scratch, 0};
  const Window window(strip, arena);
  window.start();
  for (int64_t first = 0; first < strip.tokens; first += kBatch) {
    const int64_t count = window.read(first);
    if (strip.silu) {
      window.convolve(count, [](float* to, Vec sum) { store(to, Silu{}.value(sum)); });
    } else {
      window.convolve(count, [](float* to, Vec sum) { store(to, sum); });
    }
    store_tile(window.results.data, window.stride, count, strip.channels, out.from(first));
    window.slide(window.inputs, count);
  }
  if (final_state.data)
    store_tile(window.inputs.data, window.stride, strip.history, strip.channels, final_state);
}

// Spreads the gradients of a batch's sums, in `results`, over its inputs and the parameters.
void spread(const Window& window, int64_t count, Rows grad_parameters) {
  const int64_t taps = window.strip.taps;
  for (int64_t c = 0; c < window.strip.channels; c += kLanes) {
    Vec grad_bias = {};
    for (int64_t t = 0; t < count; ++t) grad_bias += load(window.results[t] + c);
    store(grad_parameters[taps] + c, load(grad_parameters[taps] + c) + grad_bias);
    for (int64_t w = 0; w < taps; ++w) {
      const Vec weight = load(window.weight[w] + c);
      Vec grad_weight = {};
      for (int64_t t = 0; t < count; ++t) {
        const Vec grad = load(window.results[t] + c);
        float* const grad_input = window.grad_inputs[t + w] + c;
        grad_weight = fma(grad, load(window.inputs[t + w] + c), grad_weight);
        store(grad_input, fma(grad, weight, load(grad_input)));
      }
      store(grad_parameters[w] + c, load(grad_parameters[w] + c) + grad_weight);
    }
  }
}

// Stores finished gradients from position `first` of the sequence [initial state, x].
void emit(const Window& window, const ConvGradients& grads, int64_t first, int64_t count) {
  const ConvStrip& strip = window.strip;
  const int64_t in_state = first < strip.history ? lesser(count, strip.history - first) : 0;
  if (in_state > 0 && grads.initial_state.data) {
    store_tile(window.grad_inputs.data, window.stride, in_state, strip.channels,
               grads.initial_state.from(first));
  }
  if (count > in_state) {
    store_tile(window.grad_inputs[in_state], window.stride, count - in_state, strip.channels,
               grads.x.from(first + in_state - strip.history));
  }
}

void backward(const ConvStrip& strip, const ConvGradients& grads, float* scratch) {
  Arena arena{scratch, 0};
  const Window window(strip, arena);
  window.start();
  window.load_or_zero({}, strip.history, window.grad_inputs.data);
  for (int64_t first = 0; first < strip.tokens; first += kBatch) {
    const int64_t count = window.read(first);
    load_tile(grads.out.from(first), count, strip.channels, window.results.data, window.stride);
    if (strip.silu) {
      window.convolve(count,
                      [](float* grad, Vec sum) { store(grad, load(grad) * Silu{}.slope(sum)); });
    }
    window.load_or_zero({}, count, window.grad_inputs[strip.history]);
    spread(window, count, {grads.parameters, window.stride});
    emit(window, grads, first, count);
    window.slide(window.inputs, count);
    window.slide(window.grad_inputs, count);
  }

  // The last inputs are also the final state.
  window.load_or_zero(grads.final_state, strip.history, window.inputs.data);
  for (int64_t t = 0; t < strip.history; ++t) {
    for (int64_t c = 0; c < strip.channels; c += kLanes) {
      store(window.grad_inputs[t] + c,
            load(window.grad_inputs[t] + c) + load(window.inputs[t] + c));
    }
  }
  emit(window, grads, strip.tokens, strip.history);
}

}  // namespace

extern const ConvKernels conv_kernels = {scratch_floats, forward, backward};

}  // namespace cpuops::CPUOPS_ISA
