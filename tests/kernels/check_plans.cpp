#include <deque>

#include "packed.h"
#include "plans/mlp.h"
#include "plans/product.h"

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
    product.run(Operand(isa, x, rows, 256, precision, {}));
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

}  // namespace

void check_plans(const Isa& isa) {
  for (Precision precision : {Precision::kInt8, Precision::kFloat}) {
    for (int64_t rows : {3, 21}) {
      check_destinations(isa, precision, rows);
      check_mlp(isa, precision, rows);
    }
  }
}

}  // namespace cpuops::test
