#include <algorithm>
#include <bit>
#include <vector>

#include "packed.h"
#include "plans/packing.h"

namespace cpuops::test {
namespace {

using namespace linear;

constexpr Tolerance kOfSums{.of_largest = 4e-6};

struct Outputs {
  int64_t first, count;
};

// `x` holds the activations row by row. Each output is judged by the size of its own terms.
// `sums` has a [rows, kStrip] for each strip of the outputs.
void expect_products(const Tensor& sums, const std::vector<double>& x, const Packed& weights,
                     Outputs outputs) {
  const int64_t rows = x.size() / weights.inputs;
  bool close = true;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t n = 0; n < outputs.count; ++n, ++tally.values) {
      double sum = 0, size = 0;
      for (int64_t k = 0; k < weights.inputs; ++k) {
        sum += x[r * weights.inputs + k] * weights(outputs.first + n, k);
        size += std::abs(x[r * weights.inputs + k]) * weights.size(outputs.first + n, k);
      }
      const double actual = sums(n / kStrip * rows + r, n % kStrip);
      close &= std::isfinite(sum) ? std::abs(actual - sum) <= 2e-6 * size + 1e-36
                                  : !std::isfinite(actual);
    }
  }
  expect(close, "the sums equal the products in double");
}

// Returns what the group now stands for, having checked that it is the nearest such thing to `x`.
std::vector<double> dequantized(const QuantizedBlock& block, int64_t group, const float* x) {
  const double scale = block.scales[group];
  double largest = 0;
  bool finite = true, nearest = true;
  std::vector<double> values;
  for (int64_t i = 0; i < kGroup; ++i, ++tally.values) {
    values.push_back(block.values[group * kGroup + i] * scale);
    largest = std::max<double>(largest, std::abs(x[i]));
    finite &= std::isfinite(x[i]);
    nearest &= std::abs(values[i] - x[i]) <= 0.5001 * scale;
  }
  if (finite) {
    expect(std::abs(scale * 127 - largest) <= 2e-7 * largest, "the scale is the largest / 127");
    expect(nearest, "each activation is rounded to the nearest step");
  } else {
    expect(!std::isfinite(scale), "a group that is not finite has a scale that is not");
  }
  return values;
}

void check_multiply(const Isa& isa, const char* name, const Packed& weights, int64_t rows,
                    Outputs outputs, const Elements& activations) {
  start_case("%s (%s), %ld rows, %ld inputs, %ld outputs from %ld", weights.name, name, rows,
             weights.inputs, outputs.count, outputs.first);
  const auto& product = isa.linear_int8.products[weights.weights.format];
  // The rows are the last of a larger batch.
  const int64_t stride = rows + 1, slots = weights.weights.blocks() * stride - 1;
  const Guarded quantized(slots * sizeof(QuantizedBlock)), floats(slots * sizeof(FloatBlock));
  std::vector<double> exact, rounded;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t b = 0; b < weights.weights.blocks(); ++b) {
      const int64_t count = std::min(kBlock, weights.inputs - b * kBlock), groups = count / kGroup;
      const Tensor x({}, 1, count,
                     [&](int64_t, int64_t k) { return activations(r, b * kBlock + k); });
      std::copy_n(x.floats(), count, floats.as<FloatBlock>()[b * stride + r].values);
      exact.insert(exact.end(), x.floats(), x.floats() + count);

      QuantizedBlock& block = quantized.as<QuantizedBlock>()[b * stride + r];
      const int64_t split = random_below(groups);
      isa.linear_int8.quantize(x.floats() + split * kGroup, split, groups - split, &block);
      isa.linear_int8.quantize(x.floats(), 0, split, &block);
      for (int64_t group = 0; group < groups; ++group) {
        for (double value : dequantized(block, group, x.floats() + group * kGroup))
          rounded.push_back(value);
      }
    }
  }

  if (isa.lookup && is_ternary(weights, weights.outputs)) {
    const Tensor sums({}, ceil_div(outputs.count, kStrip) * rows, kStrip);
    isa.lookup->multiply({quantized.as<QuantizedBlock>(), rows, stride}, weights, outputs.first,
                         outputs.count, sums.floats(), Scratch(isa.lookup->tiles.scratch_floats));
    expect_products(sums, rounded, weights, outputs);
  }
  if (outputs.count > kStrip) return;

  const Tensor int8_sums({}, rows, kStrip), float_sums({}, rows, kStrip);
  product.multiply({quantized.as<QuantizedBlock>(), rows, stride}, weights, outputs.first,
                   outputs.count, int8_sums.floats(), Scratch(product.tiles.scratch_floats));
  expect_products(int8_sums, rounded, weights, outputs);
  if (outputs.first % kStrip != 0) return;
  isa.linear_float.product.multiply({floats.as<FloatBlock>(), rows, stride}, weights, outputs.first,
                                    outputs.count, float_sums.floats(),
                                    Scratch(isa.linear_float.product.tiles.scratch_floats));
  expect_products(float_sums, exact, weights, outputs);
}

// `shallow` is one block of the file, and `deep` ends in part of a block where the format allows.
void check_strips(const Isa& isa, const Packed& shallow, const Packed& deep) {
  const Elements random = uniform(-3, 3);
  for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 21}) {
    const Outputs tiles[] = {{16, 16}, {80, 33}, {112, 16}};
    check_multiply(isa, "random", rows % 4 == 1 ? deep : shallow, rows, {kStrip, 33}, random);
    if (rows <= 13) check_multiply(isa, "tiles", shallow, rows, tiles[rows % 3], random);
  }
  for (int64_t count : {1, 15, 17, 64}) check_multiply(isa, "tail", deep, 2, {0, count}, random);
  for (int64_t rows : {1, 3}) {
    const auto check = [&](const char* name, const Elements& activations) {
      check_multiply(isa, name, shallow, rows, {0, kTile}, activations);
    };
    check("zeros", zeros);
    check("tiny", uniform(-1e-30, 1e-30));
    check("huge", uniform(-1e30, 1e30));
    for (double odd : {1e4, double(NAN), double(-INFINITY)})
      check("an outlier",
            [&](int64_t r, int64_t k) { return r == 0 && k == 7 ? odd : random(r, k); });
  }
}

// Each output repeats a byte that stands for some format's extreme codes. They start inside a
// strip, so only the integer sums are checked.
void check_largest_sums(const Isa& isa, int format, int64_t inputs) {
  constexpr uint8_t kBytes[] = {0x00, 0xff, 0x80, 0x7f, 0x77, 0x88, 0xaa, 0x55};
  const Packed weights(isa, format, 2 * kTile, inputs,
                       [&](int64_t n, int64_t) { return kBytes[n % 8]; });
  for (int64_t rows : {2, 10}) {
    check_multiply(isa, "largest sums", weights, rows, {kTile, 8},
                   [](int64_t r, int64_t k) { return (r + (r > 5 ? k / 2 : 0)) % 2 ? 1 : -1; });
  }
}

void check_lookup(const Isa& isa) {
  const int64_t span = isa.lookup->tiles.most_outputs;
  const auto ternary = [](int64_t, int64_t) {
    const int byte = random_below(256);
    return byte & ~((byte & 0x55) << 1);
  };
  const Packed wide(isa, kTernary, kStrip + span, kBlock, ternary);
  const Packed deep(isa, kTernary, 2 * kStrip, 3 * kBlock, ternary);
  const Packed extreme(isa, kTernary, kStrip, kBlock,
                       [](int64_t n, int64_t) { return n % 2 * 0xaa; });
  expect(is_ternary(wide, wide.outputs) && is_ternary(extreme, kStrip), "these can be looked up");
  const Elements random = uniform(-3, 3);
  check_multiply(isa, "lookup", wide, 16, {kStrip, span}, random);
  check_multiply(isa, "lookup", wide, 17, {4 * kStrip, 4 * kStrip + 1}, random);
  check_multiply(isa, "lookup", wide, isa.lookup->tiles.most_rows, {span, 15}, random);
  check_multiply(isa, "lookup", deep, 45, {0, 2 * kStrip}, random);
  check_multiply(isa, "lookup, largest sums", extreme, 3, {0, kStrip}, uniform(1, 1));
  check_multiply(isa, "lookup, a NaN", deep, 3, {0, kStrip},
                 [&](int64_t r, int64_t k) { return r == 1 && k == 77 ? NAN : random(r, k); });
}

void check_transposed(const Isa& isa, const Packed& weights, DType dtype, int64_t rows,
                      int64_t outputs) {
  start_case("%s transposed, %ld rows, %ld outputs, dtype %d", weights.name, rows, outputs,
             int(dtype));
  const int64_t block = weights.weights.blocks() - 1, first = block * kBlock;
  const Tensor grad(any(dtype), rows, outputs, uniform(-1, 1));
  const Tensor before({}, rows, kBlock, uniform(-1, 1));
  Tensor sums({}, rows, kBlock);
  sums.fill(std::cref(before));
  const Scratch scratch(2 * isa.linear_float.product.tiles.scratch_floats + rows * kStrip);
  isa.linear_float.add_transposed(grad, rows, outputs, weights, block, sums.floats(), scratch);
  const auto expected = [&](int64_t r, int64_t k) {
    double sum = before(r, k);
    for (int64_t n = 0; n < outputs && first + k < weights.inputs; ++n)
      sum += grad(r, n) * weights(n, first + k);
    return sum;
  };
  expect_close("sums", sums, expected, kOfSums);
}

void check_dequantize(const Isa& isa, const Packed& weights, int64_t output) {
  start_case("%s row %ld", weights.name, output);
  const Tensor row({}, 1, weights.inputs);
  isa.linear_float.dequantize_row(weights, output, 0, row.floats());
  expect_close("row", row, [&](int64_t, int64_t k) { return weights(output, k); });
}

void check_bias(const Isa& isa, DType dtype, int64_t outputs) {
  start_case("bias of %ld, dtype %d", outputs, int(dtype));
  const Tensor bias(any(dtype), 1, outputs, uniform(-1, 1)), before({}, 3, kStrip, uniform(-1, 1));
  Tensor sums({}, 3, kStrip);
  sums.fill(std::cref(before));
  isa.linear_float.add_bias(bias, 3, outputs, sums.floats());
  const auto expected = [&](int64_t r, int64_t n) { return before(r, n) + bias(0, n); };
  expect_close("sums", sums, ignoring_padding(sums, outputs, expected));
}

void check_rotation(const Isa& isa, int64_t count, int64_t size) {
  start_case("rotation of %ld in runs of %ld", count, size);
  const Guarded signs(count);
  std::vector<double> flipped;
  Tensor x({}, 1, count);
  x.fill(uniform(-1, 1));
  for (int64_t i = 0; i < count; ++i) {
    signs.as<int8_t>()[i] = random_below(2) ? 1 : -1;
    flipped.push_back(x(0, i) * signs.as<int8_t>()[i]);
  }
  isa.rotation.apply_signs(x.floats(), count, signs.as<int8_t>());
  expect_close("flipped", x, [&](int64_t, int64_t i) { return flipped[i]; });

  isa.rotation.hadamard(x.floats(), count, size);
  const auto expected = [&](int64_t, int64_t i) {
    double sum = 0;
    for (int64_t j = 0; j < size; ++j)
      sum += flipped[i - i % size + j] * (std::popcount(uint64_t(i & j)) % 2 ? -1 : 1);
    return sum / std::sqrt(size);
  };
  expect_close("transformed", x, expected, kOfSums);
}

}  // namespace

void check_linear(const Isa& isa) {
  for (int format = 0; format < isa.formats.count; ++format) {
    const int64_t step = isa.formats.rows[format].block_weights;
    const Packed shallow(isa, format, 2 * kStrip, step);
    const Packed deep(isa, format, 2 * kStrip, step == kGroup ? 7 * step : 2 * step);
    check_strips(isa, shallow, deep);
    check_largest_sums(isa, format, step);
    check_transposed(isa, deep, kDTypes[format % 3], 1, 2 * kStrip);
    check_transposed(isa, shallow, kDTypes[format % 3], 17, 17);
    check_transposed(isa, deep, kDTypes[format % 3], 3, 67);
    for (int64_t output : {0, 5, 15, 16, 77, 127}) check_dequantize(isa, deep, output);
  }
  if (isa.lookup) check_lookup(isa);
  for (DType dtype : kDTypes) {
    for (int64_t outputs : {1, 17, 64}) check_bias(isa, dtype, outputs);
  }
  for (int64_t size = 1; size <= 512; size *= 2)
    check_rotation(isa, round_up(3 * kBlock, size), size);
}

}  // namespace cpuops::test
