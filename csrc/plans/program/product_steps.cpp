#include "plans/program/product_steps.h"

#include "plans/mlp.h"
#include "plans/product.h"

namespace cpuops::program {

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

void Projects::run(const Run& run) const {
  const Stopwatch watch(run.call.times.products);
  std::vector<Projected> all;
  all.reserve(results.size());
  for (const auto& [by, out] : results) all.push_back({by, run[out]});
  project(run.isa, run[x], run.rows(), all);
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

void GatedMlp::run(const Run& run) const {
  const Stopwatch watch(run.call.times.products);
  linear::Mlp{layers, run.isa, activation, precision, rotation, down_rotation}.forward(
      run[x], run.rows(), run[out]);
}

}  // namespace cpuops::program
