// The dense products: on widened operands, as dot products, and on operands rounded to bfloat16.
#include "checks.h"

namespace cpuops::test {
namespace {

constexpr Tolerance kOfSums{.of_largest = 4e-6};

void check_dense(const DenseKernels& kernels, Format of_x, Format of_weight, int64_t rows,
                 int64_t outputs, int64_t inputs) {
  start_case("dense product, %ld x %ld x %ld, dtype %d", rows, outputs, inputs,
             int(of_weight.dtype));
  const Tensor x(of_x, rows, inputs, uniform(-1, 1)),
      weight(of_weight, outputs, inputs, uniform(-1, 1)),
      base(any(of_weight.dtype), rows, outputs, uniform(-1, 1)),
      out(any(of_weight.dtype), rows, outputs);
  const bool has_base = random_below(2);
  const float factor = random_below(2) ? 1 : -0.75;
  kernels.multiply({rows, outputs, inputs, x, weight, base.only_if(has_base), out, factor},
                   Scratch(kernels.tiles.scratch_floats));
  const auto expected = [&](int64_t r, int64_t n) {
    double sum = has_base ? base(r, n) : 0;
    for (int64_t k = 0; k < inputs; ++k) sum += factor * x(r, k) * weight(n, k);
    return sum;
  };
  expect_close("out", out, expected, kOfSums);
}

void check_widened(const Isa& isa, DType dtype, int64_t rows, int64_t outputs, int64_t inputs) {
  check_dense(isa.widened, any(dtype), any(dtype), rows, outputs, inputs);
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
    for (Layout layout : {Layout::kRows, Layout::kPaddedRows}) {
      for (int64_t rank : {1, 8, 16, 37})
        check_dense(isa.widened, any(dtype), {dtype, layout}, 1 + rank % 4, 48 + rank / 32, rank);
      for (int64_t rows : {1, 11, 24}) check_dense(isa.dots, {}, {dtype, layout}, rows, 19, 300);
    }
  }
  if (!isa.bfloat16_product) return;
  constexpr int64_t kShapes[][3] = {{1, 16, 1}, {32, 128, 128}, {7, 112, 33}, {40, 48, 15}};
  for (auto [rows, columns, depth] : kShapes) {
    for (int form = 0; form < 4; ++form)
      check_rounded(*isa.bfloat16_product, rows, columns, depth, form & 1, form & 2);
  }
}

}  // namespace cpuops::test
