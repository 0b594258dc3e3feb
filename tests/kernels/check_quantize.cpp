#include <algorithm>
#include <cstring>
#include <vector>

#include "checks.h"
#include "packed.h"
#include "plans/quantizing.h"

namespace cpuops::test {
namespace {

using namespace linear;

const Isa& portable() { return built_isas().back(); }

// Twice that of rounding to evenly spaced levels, for weights between -1 and 1.
double allowed_error(const Quantizer& quantizer) {
  return 2 * std::exp2(1 - 8 * quantizer.block_bytes / quantizer.block_weights) / std::sqrt(12);
}

void check_blocks(const Isa& isa, int index, DType dtype, int64_t outputs, int64_t count) {
  const Quantizer& quantizer = isa.quantizers.rows[index];
  const int64_t inputs = count * quantizer.block_weights;
  start_case("quantizing %ld x %ld as %s, dtype %d", outputs, inputs, quantizer.name, int(dtype));
  const Tensor weights(any(dtype), outputs, inputs, [](int64_t n, int64_t) {
    return n == 3 ? 0 : n == 4 ? -0.5 : random_between(-1, 1);
  });
  const int64_t size = outputs * count * quantizer.block_bytes;
  const Guarded blocks(size), expected(size);
  const float found = quantize(quantizer, {weights, outputs, inputs}, blocks.as<uint8_t>());
  quantize(portable().quantizers.rows[index], {weights, outputs, inputs}, expected.as<uint8_t>());
  expect(std::memcmp(blocks.as<void>(), expected.as<void>(), size) == 0, "all sets agree");

  double squares = 0, largest = 0;
  for (int64_t i = 0; i < outputs * inputs; ++i) {
    const uint8_t* block =
        blocks.as<uint8_t>() + i / quantizer.block_weights * quantizer.block_bytes;
    const double weight = weights(i / inputs, i % inputs);
    squares += std::pow(weight_in(quantizer.name, block, i % quantizer.block_weights) - weight, 2);
    largest = std::max(largest, std::abs(weight));
  }
  expect(std::sqrt(squares / (outputs * inputs)) < allowed_error(quantizer), "the error is small");
  expect(found == largest, "it finds the largest weight");

  const Tensor bad(any(dtype), 2, inputs,
                   [](int64_t n, int64_t k) { return n * k == 7 ? NAN : 1; });
  const Guarded unused(2 * count * quantizer.block_bytes);
  expect(std::isnan(quantize(quantizer, {bad, 2, inputs}, unused.as<uint8_t>())), "it finds a NaN");
}

void check_r8_blocks(const Isa& isa, DType dtype, int64_t outputs, int64_t inputs) {
  start_case("quantizing %ld x %ld as R8, dtype %d", outputs, inputs, int(dtype));
  const Tensor weights(any(dtype), outputs, inputs, uniform(-1, 1));
  const Tensor inverses({}, 1, inputs, [](int64_t, int64_t) { return random_below(2) ? 1 : -2; });
  const DenseMatrix matrix = {weights, outputs, inputs};
  const auto size = [&](int64_t n, int64_t k) { return std::abs(weights(n, k) * inverses(0, k)); };

  const Tensor sizes({}, 2, inputs);
  r8_column_sizes(isa, matrix, inverses, sizes.floats(), sizes.floats() + inputs);
  std::vector<double> peaks(outputs);
  for (int64_t i = 0; i < outputs * inputs; ++i)
    peaks[i / inputs] = std::max(peaks[i / inputs], size(i / inputs, i % inputs));
  const auto expected_size = [&](int64_t is_peak, int64_t k) {
    double total = 0;
    for (int64_t n = 0; n < outputs; ++n) {
      const double share = size(n, k) / peaks[n];
      total = is_peak ? std::max(total, share) : total + share * share;
    }
    return total;
  };
  expect_close("sizes", sizes, expected_size, {.relative = 1e-5});

  const int64_t stride = 4 + inputs;
  const Guarded blocks(outputs * stride);
  quantize_r8(isa, matrix, inverses, blocks.as<uint8_t>());
  std::vector<float> row(inputs);
  for (int64_t n = 0; n < outputs; ++n) {
    for (int64_t k = 0; k < inputs; ++k) row[k] = weights(n, k);
    isa.rotation.rotate(row.data(), row.data(), inputs, static_cast<uint8_t*>(inverses.data()));
    float scale;
    std::memcpy(&scale, blocks.as<uint8_t>() + n * stride, sizeof scale);
    const int8_t* const codes = blocks.as<int8_t>() + n * stride + sizeof scale;
    bool is_near = true;
    int reach = 0;
    for (int64_t k = 0; k < inputs; ++k) {
      is_near &= std::abs(codes[k] - row[k] / scale) < 0.501;
      reach = std::max({reach, std::abs(codes[k]), k % 2 ? std::abs(codes[k - 1] + codes[k]) : 0});
    }
    expect(is_near, "each code is the nearest");
    expect(reach == 127 || reach == 128, "the scale is the least that keeps the bounds");
  }
}

}  // namespace

void check_quantize(const Isa& isa) {
  for (int index = 0; index < isa.quantizers.count; ++index) {
    check_blocks(isa, index, kDTypes[index % 3], 17, 1);
    check_blocks(isa, index, kDTypes[(index + 1) % 3], 1, 3);
  }
  for (const int64_t inputs : {1, 17, 128, 301})
    check_r8_blocks(isa, kDTypes[inputs % 3], 67, inputs);
}

}  // namespace cpuops::test
