#include "plans/program/product_steps.h"

#include "plans/mlp.h"
#include "plans/product.h"

namespace cpuops::program {
namespace {

// Other kernels decode or widen their weights for each batch of rows, so they want larger ones.
bool suits_bands(const linear::Layer& layer, linear::Precision precision) {
  return layer.weights.format == linear::kR8 && precision == linear::Precision::kInt8;
}

}  // namespace

void Embed::run(const Run& run) const {
  std::vector<int64_t> tokens;
  for (const int64_t row : run.given_rows) tokens.push_back(run.call.tokens[row]);
  if (!table.dense.data)
    return linear::look_up_rows(run.isa, table.layer, tokens, table.rotation, run[out]);
  parallel(tokens.size(), 0.5 * out.width, [&](Work& work) {
    work.for_each([&](int64_t row) {
      run.isa.tile.load(table.dense.from(tokens[row]), 1, out.width, run.at(out, row), 0);
    });
  });
}

int64_t Projects::band_weights() const {
  int64_t weights = 0;
  for (const auto& [by, out] : results) {
    if (!suits_bands(by.layer, by.precision)) return 0;
    weights += by.inputs() * by.outputs();
  }
  return weights;
}

void Projects::run(const Run& run, Range rows) const {
  std::vector<Projected> all;
  all.reserve(results.size());
  for (const auto& [by, out] : results) all.push_back({by, run[out].from(rows.begin)});
  project(run.isa, run[x].from(rows.begin), rows.size(), all);
}

void AddProducts::run(const Run& run) const {
  const Stopwatch watch(run.call.times.products);
  std::vector<DenseProduct> products;
  products.reserve(terms.size());
  for (const auto& [base, x, weight, factor, out] : terms) {
    products.push_back(DenseProduct::of_floats(
        run.isa, {run.rows(), out.width, x.width, run[x], weight, run[base], run[out], factor}));
  }
  multiply_dense(run.isa, products);
}

int64_t GatedMlp::band_weights() const {
  if (!suits_bands(layers.gate, precision) || !suits_bands(layers.down, precision)) return 0;
  return layers.gate.outputs * (x.width * (layers.has_up ? 2 : 1) + out.width);
}

void GatedMlp::run(const Run& run, Range rows) const {
  linear::Mlp{layers, run.isa, activation, precision, rotation, down_rotation}.forward(
      run[x].from(rows.begin), rows.size(), run[out].from(rows.begin));
}

}  // namespace cpuops::program
