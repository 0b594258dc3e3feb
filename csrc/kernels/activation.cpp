#include "kernels/activation.h"

#include "kernels/curves.h"
#include "kernels/elements.h"

namespace cpuops::CPUOPS_ISA {
namespace {

constexpr int kStep = 2 * kLanes;

// Calls body(the gate's curve, up's).
template <class Body>
CPUOPS_INLINE void with_curves(const Activation& activation, Body body) {
  switch (activation.kind) {
    case ActivationKind::kSilu: return body(Silu{}, Identity{});
    case ActivationKind::kSitu: {
      const Situ gate{SoftCap(activation.gate_cap)};
      return activation.up_cap > 0 ? body(gate, SoftCap(activation.up_cap))
                                   : body(gate, Identity{});
    }
    case ActivationKind::kGelu: return body(Gelu{}, Identity{});
    case ActivationKind::kGeluTanh: return body(TanhGelu{}, Identity{});
    case ActivationKind::kGeluQuick: return body(Swish{{1.702f}}, Identity{});
    case ActivationKind::kRelu: return body(Relu{}, Identity{});
    case ActivationKind::kRelu2: return body(SquaredRelu{}, Identity{});
    case ActivationKind::kSigmoid: return body(Sigmoid{}, Identity{});
    case ActivationKind::kTanh: return body(SoftCap(activation.gate_cap), Identity{});
    case ActivationKind::kClampedSilu: {
      const auto [alpha, gate_limit, up_limit, up_offset] = activation.clamps;
      return body(Clamped<Swish>{{{alpha}}, -__builtin_inff(), gate_limit},
                  Clamped<Shifted>{{up_offset}, -up_limit, up_limit});
    }
  }
}

// Runs `loop` over the whole steps of `count` elements, then over a padded copy of the rest. The
// tail thus gets the same instructions, and the same bits, as the body. Null operands are skipped.
template <class T, int Inputs, int Outputs, class Loop>
CPUOPS_INLINE void with_tail(int64_t count, const void* const (&inputs)[Inputs],
                             void* const (&outputs)[Outputs], Loop loop) {
  const int64_t body = count / kStep * kStep, tail_bytes = (count - body) * sizeof(T);
  const T* in[Inputs];
  T* out[Outputs];
  for (int i = 0; i < Inputs; ++i) in[i] = static_cast<const T*>(inputs[i]);
  for (int i = 0; i < Outputs; ++i) out[i] = static_cast<T*>(outputs[i]);
  loop(body, in, out);
  if (tail_bytes == 0) return;

  T padded_in[Inputs][kStep] = {}, padded_out[Outputs][kStep];
  for (int i = 0; i < Inputs; ++i) {
    if (!in[i]) continue;
    std::memcpy(padded_in[i], in[i] + body, tail_bytes);
    in[i] = padded_in[i];
  }
  for (int i = 0; i < Outputs; ++i) out[i] = padded_out[i];
  loop(kStep, in, out);
  for (int i = 0; i < Outputs; ++i) {
    if (outputs[i]) std::memcpy(static_cast<T*>(outputs[i]) + body, padded_out[i], tail_bytes);
  }
}

template <class T, class Gate, class Up>
__attribute__((noinline)) void forward_loop(Gate f, Up g, int64_t count, const T* gate, const T* up,
                                            T* out) {
  for (int64_t i = 0; i < count; i += kStep) {
    const Pair x = load_pair(gate + i);
    Pair result = {f.value(x.first), f.value(x.second)};
    if (up) {
      const Pair y = load_pair(up + i);
      result = {result.first * g.value(y.first), result.second * g.value(y.second)};
    }
    store_pair(out + i, result);
  }
}

template <class T, class Gate, class Up>
__attribute__((noinline)) void backward_loop(Gate f, Up g, int64_t count, const T* gate,
                                             const T* up, const T* grad_out, T* grad_gate,
                                             T* grad_up) {
  for (int64_t i = 0; i < count; i += kStep) {
    const Pair x = load_pair(gate + i);
    Pair grad = load_pair(grad_out + i);
    if (up) {
      const Pair y = load_pair(up + i);
      store_pair(grad_up + i, Pair{grad.first * f.value(x.first) * g.slope(y.first),
                                   grad.second * f.value(x.second) * g.slope(y.second)});
      grad = {grad.first * g.value(y.first), grad.second * g.value(y.second)};
    }
    store_pair(grad_gate + i, Pair{grad.first * f.slope(x.first), grad.second * f.slope(x.second)});
  }
}

void forward(const Activation& activation, DType dtype, int64_t count, const void* gate,
             const void* up, void* out) {
  with_element(dtype, [&]<class T>(T) {
    with_tail<T>(count, {gate, up}, {out}, [&](int64_t n, const T** in, T** to) {
      with_curves(activation, [&](auto f, auto g) { forward_loop(f, g, n, in[0], in[1], to[0]); });
    });
  });
}

void backward(const Activation& activation, DType dtype, int64_t count, const void* gate,
              const void* up, const void* grad_out, void* grad_gate, void* grad_up) {
  with_element(dtype, [&]<class T>(T) {
    with_tail<T>(count, {gate, up, grad_out}, {grad_gate, grad_up},
                 [&](int64_t n, const T** in, T** to) {
                   with_curves(activation, [&](auto f, auto g) {
                     backward_loop(f, g, n, in[0], in[1], in[2], to[0], to[1]);
                   });
                 });
  });
}

// The arithmetic, and moving three elements to and from a shared cache.
double element_time(const Activation& activation) {
  using enum ActivationKind;
  const ActivationKind kind = activation.kind;
  const int steps = kind == kRelu || kind == kRelu2     ? 2
                    : kind == kSilu || kind == kSigmoid ? 16
                                                        : 32;
  return steps * kFmaTime / kLanes + 0.25;
}

}  // namespace

extern const ActivationKernels activation_kernels = {element_time, forward, backward};

}  // namespace cpuops::CPUOPS_ISA
