// The dense products: on widened operands, and on operands rounded to bfloat16.
#include "checks.h"

namespace cpuops::test {
namespace {

constexpr Tolerance kOfSums{.of_largest = 4e-6};

void check_widened(const Isa& isa, DType dtype, int64_t rows, int64_t outputs, int64_t inputs) {
  start_case("widened product, %ld x %ld x %ld, dtype %d", rows, outputs, inputs, int(dtype));
  const Tensor x(any(dtype), rows, inputs, uniform(-1, 1)),
      weight(any(dtype), outputs, inputs, uniform(-1, 1)),
      bias(any(dtype), 1, outputs, uniform(-1, 1)), out(any(dtype), rows, outputs);
  const bool has_bias = random_below(2);
  isa.widened.multiply({rows, outputs, inputs, x, weight, bias.only_if(has_bias), out},
                       Scratch(isa.widened.tiles.scratch_floats));
  const auto expected = [&](int64_t r, int64_t n) {
    double sum = has_bias ? bias(0, n) : 0;
    for (int64_t k = 0; k < inputs; ++k) sum += x(r, k) * weight(n, k);
    return sum;
  };
  expect_close("out", out, expected, kOfSums);
}

void check_rounded(const RoundedProduct& product, int64_t rows, int64_t columns, int64_t depth,
                   bool transposed, bool adds) {
  start_case("rounded product, %ld x %ld x %ld, transposed %d", rows, columns, depth, transposed);
  const int64_t width = transposed ? rows : depth, stride = round_up(width, kLineFloats);
  const Tensor left({}, transposed ? depth : rows, stride,
                    [&](int64_t, int64_t c) { return c < width ? random_between(-1, 1) : 0; });
  const Tensor right({}, depth, columns, uniform(-1, 1)), base({}, rows, columns, uniform(-1, 1)),
      keep({}, 1, rows, uniform(0, 1)), out({}, rows, columns);
  const Rows stored = {left.floats(), stride};
  product.multiply({rows,
                    columns,
                    depth,
                    transposed ? stored.transposed() : stored.scalars(),
                    {right.floats(), columns}},
                   keep.floats(), {adds ? base.floats() : nullptr, columns},
                   {out.floats(), columns}, Scratch(product.scratch_floats(rows, depth)));
  const auto expected = [&](int64_t r, int64_t c) {
    double sum = adds ? keep(0, r) * base(r, c) : 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += round_to(DType::kBFloat16, transposed ? left(k, r) : left(r, k)) *
             round_to(DType::kBFloat16, right(k, c));
    }
    return sum;
  };
  expect_close("out", out, expected, kOfSums);
}

}  // namespace

void check_products(const Isa& isa) {
  const Tiles& tiles = isa.widened.tiles;
  for (DType dtype : kDTypes) {
    check_widened(isa, dtype, 1, 1, 1);
    check_widened(isa, dtype, 3, 17, 0);
    check_widened(isa, dtype, 17, 35, 131);
    check_widened(isa, dtype, tiles.most_rows, 5, 129);
    check_widened(isa, dtype, 8, tiles.most_outputs, 19);
  }
  if (!isa.bfloat16_product) return;
  constexpr int64_t kShapes[][3] = {{1, 16, 1}, {32, 128, 128}, {7, 112, 33}, {40, 48, 15}};
  for (auto [rows, columns, depth] : kShapes) {
    for (int form = 0; form < 4; ++form)
      check_rounded(*isa.bfloat16_product, rows, columns, depth, form & 1, form & 2);
  }
}

}  // namespace cpuops::test
