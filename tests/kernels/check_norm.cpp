#include "autodiff.h"
#include "checks.h"

namespace cpuops::test {
namespace {

enum class Gate { kNone, kSilu, kSigmoid };

constexpr float kEpsilon = 1e-6f;
constexpr Tolerance kOfGradients{.absolute = 2e-6, .of_largest = 4e-6};

// What the backward pass adds a vector's gradient to.
struct Sums : Tensor {
  explicit Sums(int64_t width) : Tensor({}, 1, round_up(width, kLineFloats)), width(width) {
    fill(zeros);
  }

  void expect(const char* name, Grid& input) const {
    expect_close(name, *this, ignoring_padding(*this, width, input.gradients()), kOfGradients);
  }

  const int64_t width;
};

void check_rows(const Isa& isa, DType dtype, int64_t rows, int64_t width, Gate kind,
                const Elements& inputs) {
  const bool zero_centered = random_below(2), gated = kind != Gate::kNone;
  start_case("norm %ld x %ld, dtype %d, gate %d, zero_centered %d", rows, width, int(dtype),
             int(kind), zero_centered);
  const Tensor x(any(dtype), rows, width, inputs), weight(any(dtype), 1, width, uniform(-2, 2));
  const Tensor gate(any(dtype), rows, width, uniform(-6, 6));
  const Tensor grad_out(any(dtype), rows, width, uniform(-1, 1));

  tape.clear();
  Grid xs(x), weights(weight), gates(gate), result(rows, width);
  for (int64_t r = 0; r < rows; ++r) {
    Number squares;
    for (int64_t c = 0; c < width; ++c) squares = squares + xs(r, c) * xs(r, c);
    const Number inverse = inverse_sqrt(squares * (1.0 / width) + kEpsilon);
    for (int64_t c = 0; c < width; ++c) {
      const Number factor = sigmoid(gates(r, c)) * (kind == Gate::kSilu ? gates(r, c) : 1);
      result(r, c) = xs(r, c) * inverse * (weights(0, c) + zero_centered) * (gated ? factor : 1);
    }
  }
  result.add_gradients(grad_out);
  tape.backpropagate();

  const NormRows call{rows, width,  kEpsilon,           zero_centered, kind == Gate::kSigmoid,
                      x,    weight, gate.only_if(gated)};
  const Tensor out(any(dtype), rows, width);
  isa.norm.forward(call, out, Scratch(norm_scratch_floats(width)));
  expect_close("out", out, result.values(), {.relative = 2e-6});

  const Tensor grad_x(any(dtype), rows, width), grad_gate(any(dtype), rows, width);
  const Sums grad_weight(width);
  isa.norm.backward(call, {grad_out, grad_x, grad_gate.only_if(gated), grad_weight.floats()},
                    Scratch(norm_scratch_floats(width)));
  expect_close("grad_x", grad_x, xs.gradients(), kOfGradients);
  if (gated) expect_close("grad_gate", grad_gate, gates.gradients(), kOfGradients);
  grad_weight.expect("grad_weight", weights);
}

// `full` has every input, and otherwise there is only `x`.
void check_layer_norm(const Isa& isa, DType dtype, int64_t width, bool full) {
  start_case("layer norm of %ld, dtype %d, full %d", width, int(dtype), full);
  constexpr int64_t rows = 2;
  const auto input = [&](int64_t count, double neutral) {
    return Tensor(any(dtype), count, width, full ? uniform(-1, 1) : uniform(neutral, neutral));
  };
  const Tensor x(any(dtype), rows, width, uniform(1, 3)), weight = input(1, 1), bias = input(1, 0);
  const Tensor residual = input(rows, 0), scale = input(rows, 0), shift = input(rows, 0);
  const Tensor grad_out(any(dtype), rows, width, uniform(-1, 1));

  tape.clear();
  Grid xs(x), weights(weight), biases(bias), scales(scale), result(rows, width);
  for (int64_t r = 0; r < rows; ++r) {
    Number mean, variance;
    for (int64_t c = 0; c < width; ++c) mean = mean + (xs(r, c) + residual(r, c)) * (1.0 / width);
    const auto centred = [&](int64_t c) { return xs(r, c) + residual(r, c) - mean; };
    for (int64_t c = 0; c < width; ++c)
      variance = variance + centred(c) * centred(c) * (1.0 / width);
    const Number inverse = inverse_sqrt(variance + kEpsilon);
    for (int64_t c = 0; c < width; ++c) {
      const Number y = centred(c) * inverse * weights(0, c) + biases(0, c);
      result(r, c) = y * (scales(r, c) + 1) + shift(r, c);
    }
  }
  result.add_gradients(grad_out);
  tape.backpropagate();

  NormRows call{rows, width, kEpsilon, false, false, x, weight.only_if(full), {}, true};
  if (full) call.bias = bias, call.residual = residual, call.scale = scale, call.shift = shift;
  const Tensor out(any(dtype), rows, width);
  isa.norm.forward(call, out, Scratch(norm_scratch_floats(width)));
  expect_close("out", out, result.values(), {.absolute = 4e-6});

  const Tensor grad_x(any(dtype), rows, width), grad_residual(any(dtype), rows, width),
      grad_scale(any(dtype), rows, width);
  const Sums grad_weight(width), grad_bias(width);
  isa.norm.backward(
      call,
      {grad_out, grad_x, {}, grad_weight.floats(), grad_bias.floats(), grad_residual, grad_scale},
      Scratch(norm_scratch_floats(width)));
  expect_close("grad_x", grad_x, xs.gradients(), kOfGradients);
  if (!full) return;
  expect_close("grad_residual", grad_residual, xs.gradients(), kOfGradients);
  expect_close("grad_scale", grad_scale, scales.gradients(), kOfGradients);
  grad_weight.expect("grad_weight", weights);
  grad_bias.expect("grad_bias", biases);
}

}  // namespace

void check_norm(const Isa& isa) {
  const auto one_nan = [](int64_t r, int64_t c) {
    return r == 1 && c == 18 ? NAN : random_between(-3, 3);
  };
  for (DType dtype : kDTypes) {
    for (int64_t width : {1, 16, 37, 80}) {
      for (bool full : {false, true}) check_layer_norm(isa, dtype, width, full);
    }
    for (Gate gate : {Gate::kNone, Gate::kSilu, Gate::kSigmoid}) {
      for (int64_t width : {1, 7, 16, 33, 64, 149})
        check_rows(isa, dtype, 3, width, gate, uniform(1, 3));
      check_rows(isa, dtype, 0, 5, gate, zeros);
      check_rows(isa, dtype, 2, 19, gate, zeros);
      check_rows(isa, dtype, 2, 19, gate, uniform(-1e-4, 1e-4));
      check_rows(isa, dtype, 3, 19, gate, one_nan);
    }
  }
}

}  // namespace cpuops::test
