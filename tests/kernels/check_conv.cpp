#include "autodiff.h"
#include "checks.h"

namespace cpuops::test {
namespace {

struct Shape {
  int64_t tokens, channels, taps, history;
};

constexpr Shape kShapes[] = {{0, 5, 4, 3},   {1, 1, 4, 3},  {1, 48, 4, 4},  {1, 37, 4, 3},
                             {2, 17, 4, 3},  {3, 33, 4, 4}, {5, 7, 1, 0},   {31, 16, 2, 1},
                             {32, 32, 4, 3}, {33, 9, 3, 6}, {70, 35, 4, 3}, {9, 3, 40, 39}};

constexpr Tolerance kTolerance{.absolute = 1e-6, .of_largest = 2e-6};

struct Options {
  bool silu, bias, initial_state, final_state;
};

void check_strip(const Isa& isa, DType dtype, Shape shape, Options has, const Elements& inputs) {
  const auto [tokens, channels, taps, history] = shape;
  start_case("conv %ld x %ld, %ld taps, history %ld, dtype %d, options %d%d%d%d", tokens, channels,
             taps, history, int(dtype), has.silu, has.bias, has.initial_state, has.final_state);
  const auto random_if = [](bool present) { return present ? uniform(-1, 1) : zeros; };
  // Columns are how models store taps and states, and have a path of their own.
  const Format of_state = random_below(2) ? any(dtype) : Format{dtype, Layout::kColumns};
  const Tensor x(any(dtype), tokens, channels, inputs);
  const Tensor weight(of_state, taps, channels, uniform(-1, 1));
  const Tensor bias(any(dtype), 1, channels, random_if(has.bias));
  const Tensor initial(of_state, history, channels, random_if(has.initial_state));
  const Tensor grad_out(any(dtype), tokens, channels, uniform(-1, 1));
  const Tensor grad_final(of_state, history, channels, random_if(has.final_state));

  tape.clear();
  Grid xs(x), weights(weight), biases(bias), before(initial);
  Grid result(tokens, channels), after(history, channels);
  for (int64_t c = 0; c < channels; ++c) {
    const auto input = [&](int64_t t) { return t < 0 ? before(shape.history + t, c) : xs(t, c); };
    for (int64_t t = 0; t < tokens; ++t) {
      Number sum = biases(0, c);
      for (int64_t w = 0; w < taps; ++w) sum = sum + weights(w, c) * input(t - (taps - 1) + w);
      result(t, c) = has.silu ? sum * sigmoid(sum) : sum;
    }
    for (int64_t t = 0; t < history; ++t) after(t, c) = input(tokens - history + t);
  }

  const ConvStrip strip{tokens,
                        channels,
                        taps,
                        history,
                        has.silu,
                        x,
                        weight,
                        bias.only_if(has.bias),
                        initial.only_if(has.initial_state)};
  for (bool in_place : {false, true}) {
    Tensor out(any(dtype), tokens, channels), state(of_state, history, channels);
    ConvStrip call = strip;
    if (in_place) {
      state.fill(std::cref(initial));
      call.initial_state = state;
    }
    isa.conv.forward(call, out, state.only_if(has.final_state),
                     Scratch(isa.conv.scratch_floats(call)));
    expect_close("out", out, result.values(), kTolerance);
    if (has.final_state) expect_close("final_state", state, after.values());
  }
  if (history != taps - 1) return;

  result.add_gradients(grad_out);
  after.add_gradients(grad_final);
  tape.backpropagate();
  const Tensor grad_x(any(dtype), tokens, channels), grad_initial(of_state, history, channels);
  Tensor sums({}, taps + 1, round_up(channels, kLineFloats));
  sums.fill([](int64_t, int64_t) { return 1; });  // to see that they are added to
  isa.conv.backward(strip,
                    {grad_out, grad_final.only_if(has.final_state), grad_x,
                     grad_initial.only_if(has.initial_state), sums.floats()},
                    Scratch(isa.conv.scratch_floats(strip)));
  expect_close("grad_x", grad_x, xs.gradients(), kTolerance);
  if (has.initial_state) expect_close("grad_initial", grad_initial, before.gradients(), kTolerance);
  const auto parameters = [&](int64_t w, int64_t c) {
    return 1 + tape.gradient(w < shape.taps ? weights(w, c) : biases(0, c));
  };
  expect_close("parameters", sums, ignoring_padding(sums, channels, parameters), kTolerance);
}

}  // namespace

void check_conv(const Isa& isa) {
  const auto one_nan = [](int64_t t, int64_t c) {
    return t == 30 && c == 17 ? NAN : random_between(-2, 2);
  };
  for (DType dtype : kDTypes) {
    for (Shape shape : kShapes) {
      check_strip(isa, dtype, shape, {true, true, true, true}, uniform(-2, 2));
      const int64_t bits = random_below(15);
      check_strip(isa, dtype, shape,
                  {bool(bits & 1), bool(bits & 2), bool(bits & 4), bool(bits & 8)}, uniform(-2, 2));
    }
    check_strip(isa, dtype, {40, 19, 4, 3}, {true, false, true, true}, one_nan);
  }
}

}  // namespace cpuops::test
