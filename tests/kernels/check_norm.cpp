#include "autodiff.h"
#include "checks.h"

namespace cpuops::test {
namespace {

enum class Gate { kNone, kSilu, kSigmoid };

constexpr float kEpsilon = 1e-6f;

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
  const Tensor grad_weight({}, 1, round_up(width, kLineFloats));
  isa.norm.backward(call, {grad_out, grad_x, grad_gate.only_if(gated), grad_weight.floats()},
                    Scratch(norm_scratch_floats(width)));
  const Tolerance of_gradients{.absolute = 2e-6, .of_largest = 4e-6};
  expect_close("grad_x", grad_x, xs.gradients(), of_gradients);
  if (gated) expect_close("grad_gate", grad_gate, gates.gradients(), of_gradients);
  expect_close("grad_weight", grad_weight,
               ignoring_padding(grad_weight, width, weights.gradients()), of_gradients);
}

void check_layer_norm(const Isa& isa, DType dtype, int64_t width, bool has_weight) {
  start_case("layer norm of %ld, dtype %d, weight %d", width, int(dtype), has_weight);
  const Tensor x(any(dtype), 2, width, uniform(1, 3)), weight(any(dtype), 1, width, uniform(-2, 2)),
      bias(any(dtype), 1, width, uniform(-2, 2)), out(any(dtype), 2, width);
  isa.norm.forward(
      {2, width, kEpsilon, false, false, x, weight.only_if(has_weight), {}, true, bias}, out,
      Scratch(norm_scratch_floats(width)));
  const auto expected = [&](int64_t r, int64_t c) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < width; ++i) mean += x(r, i) / width;
    for (int64_t i = 0; i < width; ++i) variance += std::pow(x(r, i) - mean, 2) / width;
    return (x(r, c) - mean) / std::sqrt(variance + kEpsilon) * (has_weight ? weight(0, c) : 1) +
           bias(0, c);
  };
  expect_close("out", out, expected, {.absolute = 4e-6});
}

}  // namespace

void check_norm(const Isa& isa) {
  const auto one_nan = [](int64_t r, int64_t c) {
    return r == 1 && c == 18 ? NAN : random_between(-3, 3);
  };
  for (DType dtype : kDTypes) {
    for (int64_t width : {1, 16, 37}) check_layer_norm(isa, dtype, width, width % 2);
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
