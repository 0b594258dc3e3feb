#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "checks.h"

namespace cpuops::test {
namespace {

using namespace pq2;

constexpr Tolerance kOfSums{.of_largest = 4e-6};

// A matrix packed as Note [Packed layout] words it.
class Packed {
 public:
  Packed(int64_t blocks, const Elements& codes, int64_t outputs = 2 * kStrip)
      : blocks(blocks),
        inputs(blocks * kBlock),
        codes_(outputs * inputs / 4),
        scales_({DType::kFloat16}, outputs / kTile * blocks, kTile, any_scale) {
    std::memset(codes_.as<void>(), 0, outputs * inputs / 4);
    for (int64_t n = 0; n < outputs; ++n) {
      for (int64_t k = 0; k < inputs; ++k) {
        const int64_t tile_block = n / kTile * blocks + k / kBlock;
        const int64_t line = k % kBlock / 16, plane = k % 16 / 4, byte = k % 4;
        const int code = codes(n, k);
        is_ternary &= code != 3;
        codes_.as<uint8_t>()[(tile_block * 8 + line) * 64 + n % kTile * 4 + byte] |= code
                                                                                     << 2 * plane;
        values_.push_back((code - 1) * scales_(tile_block, n % kTile));
      }
    }
    codes_.make_read_only();
  }

  operator Weights() const {
    return {codes_.as<uint8_t>(), static_cast<const uint8_t*>(scales_.data()), blocks};
  }
  double operator()(int64_t output, int64_t input) const {
    return values_[output * inputs + input];
  }

  const int64_t blocks, inputs;
  bool is_ternary = true;

 private:
  static double any_scale(int64_t, int64_t) {
    const int64_t kind = random_below(16);
    return kind == 0 ? 0 : random_between(-1, 1) * (kind == 1 ? 1e-5 : 1);  // zero, subnormal
  }

  Guarded codes_;
  Tensor scales_;
  std::vector<double> values_;
};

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
        const double term = x[r * weights.inputs + k] * weights(outputs.first + n, k);
        sum += term;
        size += std::abs(term);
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
  start_case("pq2 (%s), %ld rows, %ld blocks, %ld outputs from %ld", name, rows, weights.blocks,
             outputs.count, outputs.first);
  // The rows are the last of a larger batch.
  const int64_t stride = rows + 1, slots = weights.blocks * stride - 1;
  const Guarded quantized(slots * sizeof(QuantizedBlock)), floats(slots * sizeof(FloatBlock));
  std::vector<double> exact, rounded;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t b = 0; b < weights.blocks; ++b) {
      const Tensor x({}, 1, kBlock,
                     [&](int64_t, int64_t k) { return activations(r, b * kBlock + k); });
      std::copy_n(x.floats(), kBlock, floats.as<FloatBlock>()[b * stride + r].values);
      exact.insert(exact.end(), x.floats(), x.floats() + kBlock);

      QuantizedBlock& block = quantized.as<QuantizedBlock>()[b * stride + r];
      const int64_t split = random_below(kGroups);
      isa.pq2_int8.quantize(x.floats() + split * kGroup, split, kGroups - split, &block);
      isa.pq2_int8.quantize(x.floats(), 0, split, &block);
      for (int64_t group = 0; group < kGroups; ++group) {
        for (double value : dequantized(block, group, x.floats() + group * kGroup))
          rounded.push_back(value);
      }
    }
  }

  if (weights.is_ternary && isa.pq2_lookup) {
    const Tensor sums({}, ceil_div(outputs.count, kStrip) * rows, kStrip);
    isa.pq2_lookup->multiply({quantized.as<QuantizedBlock>(), rows, stride}, weights, outputs.first,
                             outputs.count, sums.floats(),
                             Scratch(isa.pq2_lookup->tiles.scratch_floats));
    expect_products(sums, rounded, weights, outputs);
  }
  if (outputs.count > kStrip) return;

  const Tensor int8_sums({}, rows, kStrip), float_sums({}, rows, kStrip);
  isa.pq2_int8.product.multiply({quantized.as<QuantizedBlock>(), rows, stride}, weights,
                                outputs.first, outputs.count, int8_sums.floats(),
                                Scratch(isa.pq2_int8.product.tiles.scratch_floats));
  expect_products(int8_sums, rounded, weights, outputs);
  if (outputs.first % kStrip != 0) return;
  isa.pq2_float.product.multiply({floats.as<FloatBlock>(), rows, stride}, weights, outputs.first,
                                 outputs.count, float_sums.floats(),
                                 Scratch(isa.pq2_float.product.tiles.scratch_floats));
  expect_products(float_sums, exact, weights, outputs);
}

void check_strips(const Isa& isa, const Packed& one_block, const Packed& three_blocks) {
  const Elements random = uniform(-3, 3);
  for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 21, 40})
    check_multiply(isa, "random", rows % 4 == 0 ? one_block : three_blocks, rows, {kStrip, kStrip},
                   random);
  for (int64_t rows : {1, 2, 5}) {
    for (int64_t count : {1, 15, 17, 33})
      check_multiply(isa, "tail", one_block, rows, {0, count}, random);
  }
  for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 11, 13}) {
    for (Outputs tiles : {Outputs{16, 16}, Outputs{80, 33}, Outputs{112, 16}})
      check_multiply(isa, "tiles", three_blocks, rows, tiles, random);
  }

  const Packed threes(1, [](int64_t, int64_t) { return 3; });
  for (int64_t rows : {1, 2, 3}) {
    const auto check = [&](const char* name, const Packed& weights, const Elements& activations) {
      check_multiply(isa, name, weights, rows, {0, kStrip}, activations);
    };
    check("largest sums", threes, uniform(1, 1));
    check("smallest sums", threes, uniform(-1, -1));
    check("zeros", one_block, zeros);
    check("tiny", one_block, uniform(-1e-30, 1e-30));
    check("huge", one_block, uniform(-1e30, 1e30));
    for (double odd : {1e4, double(NAN), double(-INFINITY)}) {
      check("an outlier", one_block,
            [&](int64_t r, int64_t k) { return r == 0 && k == 77 ? odd : random(r, k); });
    }
  }
}

void check_lookup(const Isa& isa) {
  const int64_t span = isa.pq2_lookup->tiles.most_outputs;
  const Packed wide(1, uniform(0, 3), kStrip + span), deep(3, uniform(0, 3));
  const Packed ones(1, [](int64_t, int64_t) { return 2; }), minus_ones(1, zeros);
  const Elements random = uniform(-3, 3);
  check_multiply(isa, "lookup", wide, 16, {kStrip, span}, random);
  check_multiply(isa, "lookup", wide, 17, {4 * kStrip, 4 * kStrip + 1}, random);
  check_multiply(isa, "lookup", wide, isa.pq2_lookup->tiles.most_rows, {span, 15}, random);
  check_multiply(isa, "lookup", deep, 45, {0, 2 * kStrip}, random);
  check_multiply(isa, "lookup, largest sums", ones, 3, {0, kStrip}, uniform(1, 1));
  check_multiply(isa, "lookup, smallest sums", minus_ones, 3, {0, kStrip}, uniform(1, 1));
  check_multiply(isa, "lookup, a NaN", deep, 3, {0, kStrip},
                 [&](int64_t r, int64_t k) { return r == 1 && k == 77 ? NAN : random(r, k); });
}

void check_transposed(const Isa& isa, const Packed& weights, DType dtype, int64_t rows,
                      int64_t outputs) {
  start_case("pq2 transposed, %ld rows, %ld outputs, dtype %d", rows, outputs, int(dtype));
  const int64_t block = random_below(weights.blocks);
  const Tensor grad(any(dtype), rows, outputs, uniform(-1, 1));
  const Tensor before({}, rows, kBlock, uniform(-1, 1));
  Tensor sums({}, rows, kBlock);
  sums.fill(std::cref(before));
  isa.pq2_float.add_transposed(grad, rows, outputs, weights, block, sums.floats(),
                               Scratch(isa.pq2_float.product.tiles.scratch_floats + rows * kStrip));
  const auto expected = [&](int64_t r, int64_t k) {
    double sum = before(r, k);
    for (int64_t n = 0; n < outputs; ++n) sum += grad(r, n) * weights(n, block * kBlock + k);
    return sum;
  };
  expect_close("sums", sums, expected, kOfSums);
}

void check_dequantize(const Isa& isa, const Packed& weights, int64_t output) {
  start_case("pq2 row %ld", output);
  const Tensor row({}, 1, weights.inputs);
  isa.pq2_float.dequantize_row(weights, output, row.floats());
  expect_close("row", row, [&](int64_t, int64_t k) { return weights(output, k); });
}

void check_bias(const Isa& isa, DType dtype, int64_t outputs) {
  start_case("pq2 bias of %ld, dtype %d", outputs, int(dtype));
  const Tensor bias(any(dtype), 1, outputs, uniform(-1, 1)), before({}, 3, kStrip, uniform(-1, 1));
  Tensor sums({}, 3, kStrip);
  sums.fill(std::cref(before));
  isa.pq2_float.add_bias(bias, 3, outputs, sums.floats());
  const auto expected = [&](int64_t r, int64_t n) { return before(r, n) + bias(0, n); };
  expect_close("sums", sums, ignoring_padding(sums, outputs, expected));
}

void check_rotation(const Isa& isa, int64_t count, int64_t size) {
  start_case("pq2 rotation of %ld in runs of %ld", count, size);
  const Guarded signs(count);
  std::vector<double> flipped;
  Tensor x({}, 1, count);
  x.fill(uniform(-1, 1));
  for (int64_t i = 0; i < count; ++i) {
    signs.as<int8_t>()[i] = random_below(2) ? 1 : -1;
    flipped.push_back(x(0, i) * signs.as<int8_t>()[i]);
  }
  isa.pq2_float.apply_signs(x.floats(), count, signs.as<int8_t>());
  expect_close("flipped", x, [&](int64_t, int64_t i) { return flipped[i]; });

  isa.pq2_float.hadamard(x.floats(), count, size);
  const auto expected = [&](int64_t, int64_t i) {
    double sum = 0;
    for (int64_t j = 0; j < size; ++j)
      sum += flipped[i - i % size + j] * (std::popcount(uint64_t(i & j)) % 2 ? -1 : 1);
    return sum / std::sqrt(size);
  };
  expect_close("transformed", x, expected, kOfSums);
}

}  // namespace

void check_pq2(const Isa& isa) {
  const Packed one_block(1, uniform(0, 4)), three_blocks(3, uniform(0, 4));
  check_strips(isa, one_block, three_blocks);
  if (isa.pq2_lookup) check_lookup(isa);
  for (DType dtype : kDTypes) {
    check_transposed(isa, three_blocks, dtype, 1, 2 * kStrip);
    check_transposed(isa, three_blocks, dtype, 17, 17);
    check_transposed(isa, one_block, dtype, 3, 67);
    for (int64_t outputs : {1, 17, 64}) check_bias(isa, dtype, outputs);
  }
  for (int64_t output : {0, 5, 15, 16, 77, 127}) check_dequantize(isa, three_blocks, output);
  for (int64_t size = 1; size <= 512; size *= 2)
    check_rotation(isa, round_up(3 * kBlock, size), size);
}

}  // namespace cpuops::test
