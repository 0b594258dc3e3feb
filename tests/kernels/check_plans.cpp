#include <deque>

#include "packed.h"
#include "plans/experts.h"
#include "plans/mlp.h"
#include "plans/product.h"
#include "plans/projection.h"
#include "plans/team.h"

namespace cpuops::test {
namespace {

using namespace linear;

Layer layer_of(const Packed& weights) { return {weights, weights.outputs, false}; }

// Whole numbers with 127 in each group, which int8 holds exactly.
double exact_in_int8(int64_t, int64_t k) { return k % kGroup == 5 ? 127 : random_below(255) - 127; }

double dot(const Elements& x, int64_t row, const Packed& weights, int64_t output) {
  double sum = 0;
  for (int64_t k = 0; k < weights.inputs; ++k) sum += x(row, k) * weights(output, k);
  return sum;
}

// A destination for each format, with its own rows: some have none. One binding runs twice.
void check_destinations(const Isa& isa, Precision precision, int64_t rows) {
  std::deque<Packed> matrices;
  std::deque<Layer> layers;
  std::deque<Tensor> results;
  std::vector<Destination> destinations;
  for (int format = 0; format < isa.formats.count; ++format) {
    const Packed& weights = matrices.emplace_back(isa, format, 1 + random_below(80), 256);
    const int64_t first = random_below(rows), last = first + random_below(rows - first + 1);
    results.emplace_back(any(DType::kFloat32), std::max<int64_t>(last - first, 1), weights.outputs);
    destinations.push_back(
        {&layers.emplace_back(layer_of(weights)), {first, last}, results.back()});
  }
  start_case("a product of %ld rows, precision %d", rows, int(precision));
  const linear::Product product(isa, precision, destinations);
  for (int run = 0; run < 2; ++run) {
    const Tensor x(any(DType::kFloat32), rows, 256, exact_in_int8);
    product.run(Operand(isa, x, rows, layers[0], precision, {}));
    for (size_t i = 0; i < destinations.size(); ++i) {
      const Range own = destinations[i].rows;
      const auto expected = [&](int64_t r, int64_t n) {
        return own.size() ? dot(std::cref(x), own.begin + r, matrices[i], n) : NAN;
      };
      expect_close(matrices[i].name, results[i], expected, {.of_largest = 1e-4});
    }
  }
}

// Its rows end in part of a block, and its hidden layer in part of a strip.
void check_mlp(const Isa& isa, Precision precision, int64_t rows) {
  const Packed gate(isa, 1, 96, 160), up(isa, 2, 96, 160), down(isa, 3, 17, 96);
  start_case("an MLP of %ld rows, precision %d", rows, int(precision));
  const Tensor x(any(DType::kFloat32), rows, 160, exact_in_int8), out({}, rows, 17);
  const Tensor hidden({}, rows, 96, [&](int64_t r, int64_t n) {
    const double g = dot(std::cref(x), r, gate, n);
    return g / (1 + std::exp(-g)) * dot(std::cref(x), r, up, n);
  });
  const Activation silu = {ActivationKind::kSilu, 0, 0};
  Mlp{{layer_of(gate), layer_of(up), layer_of(down)}, isa, silu, precision, {}, {}}.forward(x, rows,
                                                                                            out);
  const auto expected = [&](int64_t r, int64_t n) { return dot(std::cref(hidden), r, down, n); };
  expect_close("out", out, expected, {.of_largest = precision == Precision::kInt8 ? 0.03 : 1e-4});
}

// Expert 1 is idle, expert 2 is crowded, and a token may name one twice.
void check_experts(const Isa& isa, Precision precision, int64_t tokens) {
  constexpr int64_t kInputs = 160, kHidden = 96, kOutputs = 17, kTopK = 3;
  std::deque<Packed> matrices;
  std::deque<GatedLayers> layers;
  std::vector<const GatedLayers*> by_number;
  for (int expert = 0; expert < 4; ++expert) {
    const auto next = [&](int format, int64_t outputs, int64_t inputs) {
      return layer_of(matrices.emplace_back(isa, format, outputs, inputs));
    };
    layers.push_back(
        {next(1, kHidden, kInputs), next(4, kHidden, kInputs), next(2, kOutputs, kHidden)});
    by_number.push_back(expert == 1 ? nullptr : &layers.back());
  }
  std::vector<int64_t> chosen;
  for (int64_t pair = 0; pair < tokens * kTopK; ++pair)
    chosen.push_back(pair % kTopK == 0 ? 2 : 3 * random_below(2));

  start_case("experts on %ld tokens, precision %d", tokens, int(precision));
  const Tensor x(any(DType::kFloat32), tokens, kInputs, exact_in_int8), out({}, tokens, kOutputs);
  const Tensor weights({}, tokens, kTopK, uniform(-1, 1));
  const Tensor each({}, tokens * kTopK, kHidden, [&](int64_t pair, int64_t n) {
    const double g = dot(std::cref(x), pair / kTopK, matrices[3 * chosen[pair]], n);
    return g / (1 + std::exp(-g)) *
           dot(std::cref(x), pair / kTopK, matrices[3 * chosen[pair] + 1], n);
  });
  const auto result = [&](int64_t pair, int64_t n) {
    return dot(std::cref(each), pair, matrices[3 * chosen[pair] + 2], n);
  };
  const Tolerance tolerance = {.of_largest = precision == Precision::kInt8 ? 0.03 : 1e-4};
  const Experts experts = {isa,      by_number, kInputs, kOutputs, {ActivationKind::kSilu, 0, 0},
                           precision};
  const Routing routing = {tokens, kTopK, chosen.data(), weights.floats()};
  experts.forward(x, routing, out);
  const auto mixed = [&](int64_t t, int64_t n) {
    double sum = 0;
    for (int64_t j = 0; j < kTopK; ++j) sum += weights(t, j) * result(t * kTopK + j, n);
    return sum;
  };
  expect_close("out", out, mixed, tolerance);

  // With a gradient on one output alone, a weight's gradient is that output of its expert.
  const Tensor grad({}, tokens, kOutputs, [](int64_t, int64_t n) { return n == kOutputs - 1; });
  const Tensor grad_x({}, tokens, kInputs), grad_weights({}, tokens, kTopK);
  experts.backward(x, routing, grad, grad_x, grad_weights.floats());
  expect_close(
      "the weights' gradient", grad_weights,
      [&](int64_t t, int64_t j) { return result(t * kTopK + j, kOutputs - 1); }, tolerance);
}

void check_dense(const Isa& isa, DType dtype, int64_t rows, int64_t outputs, int64_t inputs) {
  start_case("a dense %ld x %ld on %ld rows, dtype %d", outputs, inputs, rows, int(dtype));
  const Tensor x({}, rows, inputs, uniform(-1, 1)), bias(any(dtype), 1, outputs, uniform(-1, 1));
  const Tensor weight({dtype, Layout::kPaddedRows}, outputs, inputs, uniform(-1, 1));
  const Tensor out(any(DType::kFloat32), rows, outputs);
  Projection dense = Projection::of_dense(weight, outputs, inputs);
  dense.layer.bias = bias;
  project(isa, x, rows, {{Projected{dense, out}}});
  const auto expected = [&](int64_t r, int64_t n) {
    double sum = bias(0, n);
    for (int64_t k = 0; k < inputs; ++k) sum += x(r, k) * weight(n, k);
    return sum;
  };
  expect_close("out", out, expected, {.absolute = 1e-5});
}

// Every item of every job runs once, and an item's exception reaches the team's caller.
void check_team() {
  start_case("a team");
  std::vector<int> runs(50);
  const auto job = [&](auto body) {
    parallel(runs.size(), 1e4, [&](Work& work) { work.for_each(body); });
  };
  const int64_t waits = Team::run([&] {
    for (int i = 0; i < 100; ++i) job([&](int64_t item) { ++runs[item]; });
  });
  expect(waits == 100 && std::count(runs.begin(), runs.end(), 100) == 50, "each item ran once");
  int64_t thrown = 0;
  try {
    Team::run([&] { job([](int64_t item) { item == 17 ? throw item : 0; }); });
  } catch (int64_t item) {
    thrown = item;
  }
  expect(thrown == 17 && !Team::current(), "the exception ended the team");
}

}  // namespace

void check_plans(const Isa& isa) {
  check_team();
  for (DType dtype : kDTypes) {
    check_dense(isa, dtype, 1, 1, 3);
    check_dense(isa, dtype, 21, 19, 71);
    check_dense(isa, dtype, 29, 19, 131);
  }
  for (Precision precision : {Precision::kInt8, Precision::kFloat}) {
    for (int64_t rows : {3, 21}) {
      check_destinations(isa, precision, rows);
      check_mlp(isa, precision, rows);
      check_experts(isa, precision, rows);
    }
  }
}

}  // namespace cpuops::test
