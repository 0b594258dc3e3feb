#include <algorithm>
#include <iterator>

#include "autodiff.h"
#include "checks.h"

namespace cpuops::test {
namespace {

using enum ActivationKind;

constexpr Activation kActivations[] = {{kSilu, 0, 0},
                                       {kSitu, 4, 0},
                                       {kSitu, 4, 2.5},
                                       {kGelu, 0, 0},
                                       {kGeluTanh, 0, 0},
                                       {kGeluQuick, 0, 0},
                                       {kRelu, 0, 0},
                                       {kRelu2, 0, 0},
                                       {kSigmoid, 0, 0},
                                       {kTanh, 3, 0},
                                       {kClampedSilu, 0, 0, {1.5, 7, 4, 1}}};

Number soft_cap(Number x, double cap) { return cap * tanh(x * (1 / cap)); }

Number relu(Number x) { return x.value <= 0 ? 0 : x; }

// A NaN passes, and its gradient does not, as in PyTorch.
Number clamp(Number x, double low, double high) {
  return x.value >= low && x.value <= high ? x : Number(std::clamp(x.value, low, high));
}

Number gate_curve(const Activation& activation, Number x) {
  switch (activation.kind) {
    case kSilu: return x * sigmoid(x);
    case kSitu: return soft_cap(x, activation.gate_cap) * sigmoid(x);
    case kGelu: return x * normal_cdf(x);
    case kGeluQuick: return x * sigmoid(1.702 * x);
    case kRelu: return relu(x);
    case kRelu2: return relu(x) * relu(x);
    case kSigmoid: return sigmoid(x);
    case kTanh: return soft_cap(x, activation.gate_cap);
    case kClampedSilu:
      x = clamp(x, -INFINITY, activation.clamps.gate_limit);
      return x * sigmoid(activation.clamps.alpha * x);
    default:
      return 0.5 * x * (1 + tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  }
}

Number up_curve(const Activation& activation, Number y) {
  const Clamps& clamps = activation.clamps;
  if (activation.kind == kClampedSilu)
    return clamp(y, -clamps.up_limit, clamps.up_limit) + clamps.up_offset;
  return activation.up_cap > 0 ? soft_cap(y, activation.up_cap) : y;
}

void check_run(const Isa& isa, const Activation& activation, bool gated, DType dtype, int64_t count,
               const Elements& gates, const Elements& ups) {
  start_case("activation %d of %ld, dtype %d, gated %d, up_cap %g", int(activation.kind), count,
             int(dtype), gated, activation.up_cap);
  const Tensor gate({dtype}, 1, count, gates), up({dtype}, 1, count, ups);
  const Tensor grad_out({dtype}, 1, count, uniform(-1, 1));

  tape.clear();
  Grid x(gate), y(up), result(1, count);
  for (int64_t i = 0; i < count; ++i)
    result(0, i) = gate_curve(activation, x(0, i)) * (gated ? up_curve(activation, y(0, i)) : 1);
  result.add_gradients(grad_out);
  tape.backpropagate();

  // GELU's far negative tail is accurate absolutely, not relatively. Slopes pass through zero.
  const bool is_gelu =
      activation.kind == kGelu || activation.kind == kGeluTanh || activation.kind == kGeluQuick;
  const Tolerance of_values{.relative = 2e-6, .absolute = is_gelu ? 1e-8 : 1e-35};
  const Tolerance of_gradients{.relative = 4e-6, .absolute = 2e-5};
  const auto if_gated = [&](const Tensor& tensor) { return tensor.only_if(gated).data; };

  for (bool in_place : {false, true}) {
    Tensor out({dtype}, 1, count), grad_gate({dtype}, 1, count), grad_up({dtype}, 1, count);
    if (in_place) {
      out.fill(std::cref(gate));
      grad_gate.fill(std::cref(gate));
      grad_up.fill(std::cref(up));
    }
    isa.activation.forward(activation, dtype, count, (in_place ? out : gate).data(), if_gated(up),
                           out.data());
    expect_close("out", out, result.values(), of_values);

    isa.activation.backward(activation, dtype, count, (in_place ? grad_gate : gate).data(),
                            if_gated(in_place ? grad_up : up), grad_out.data(), grad_gate.data(),
                            if_gated(grad_up));
    expect_close("grad_gate", grad_gate, x.gradients(), of_gradients);
    if (gated) expect_close("grad_up", grad_up, y.gradients(), of_gradients);
  }
}

}  // namespace

void check_activation(const Isa& isa) {
  constexpr double kExtremes[] = {0, 40, -40, 100, -100, 1e30, -1e30, INFINITY, -INFINITY, NAN};
  const auto extremes = [&](int64_t, int64_t i) { return kExtremes[i % std::size(kExtremes)]; };
  for (const Activation& activation : kActivations) {
    for (bool gated : {true, false}) {
      for (DType dtype : kDTypes) {
        for (int64_t count : {0, 1, 7, 8, 17, 31, 32, 33, 130})
          check_run(isa, activation, gated, dtype, count, uniform(-12, 12), uniform(-6, 6));
        check_run(isa, activation, gated, dtype, 37, uniform(-1e-4, 1e-4), uniform(-1e-4, 1e-4));
        check_run(isa, activation, gated, dtype, 43, extremes, uniform(1, 2));
        check_run(isa, activation, gated, dtype, 43, uniform(1, 2), extremes);
      }
    }
  }
}

}  // namespace cpuops::test
