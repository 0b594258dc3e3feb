#include "plans/quantizing.h"

#include <cmath>
#include <vector>

#include "plans/packing.h"
#include "plans/scheduler.h"

namespace cpuops::linear {
namespace {

constexpr int64_t kMostParts = 64;  // of the columns' sums, each of which takes memory

float larger(float a, float b) { return a > b || std::isnan(a) ? a : b; }

float largest_of(const std::vector<float>& sizes) {
  float largest = 0;
  for (const float size : sizes) largest = larger(size, largest);
  return largest;
}

// Calls use(output, its row as floats) for a range of outputs. The row is padded with zeros.
template <class Use>
void for_each_row(const Isa& isa, const DenseMatrix& matrix, Range outputs, Use use) {
  const int64_t stride = round_up(matrix.inputs, kLineFloats);
  float* const rows = thread_scratch(kTile * stride);  // so that a transposed matrix is read well
  for (int64_t first = outputs.begin; first < outputs.end; first += kTile) {
    const int64_t count = std::min(kTile, outputs.end - first);
    isa.tile.load(matrix.weights.from(first), count, matrix.inputs, rows, stride);
    for (int64_t i = 0; i < count; ++i) use(first + i, rows + i * stride);
  }
}

std::vector<float> padded_floats(const Isa& isa, Matrix row, int64_t count) {
  std::vector<float> floats(round_up(count, kLineFloats));
  isa.tile.load(row, 1, count, floats.data(), 0);
  return floats;
}

}  // namespace

float quantize(const Quantizer& quantizer, const DenseMatrix& matrix, uint8_t* blocks) {
  const int64_t stride = matrix.inputs / quantizer.block_weights * quantizer.block_bytes;
  std::vector<float> sizes(ceil_div(matrix.outputs, kTile));
  parallel(sizes.size(), quantizer.time * kTile * matrix.inputs, [&](Work& work) {
    work.for_each([&](int64_t tile) {
      const int64_t first = tile * kTile, count = std::min(kTile, matrix.outputs - first);
      sizes[tile] = quantizer.quantize(matrix.weights.from(first), count, matrix.inputs,
                                       blocks + first * stride);
    });
  });
  return largest_of(sizes);
}

float r8_column_sizes(const Isa& isa, const DenseMatrix& matrix, Matrix inverses, float* squares,
                      float* peaks) {
  const std::vector<float> multipliers = padded_floats(isa, inverses, matrix.inputs);
  const int64_t stride = multipliers.size(), inputs = matrix.inputs;
  const int64_t part_rows = round_up(matrix.outputs / kMostParts + 1, 4 * kTile);
  const int64_t parts = ceil_div(matrix.outputs, part_rows);
  std::vector<float> sizes(parts), own_squares(parts * stride), own_peaks(parts * stride);
  parallel(parts, 0.3 * part_rows * inputs, [&](Work& work) {
    work.for_each([&](int64_t part) {
      const Range outputs = {part * part_rows, std::min((part + 1) * part_rows, matrix.outputs)};
      float largest = 0;
      for_each_row(isa, matrix, outputs, [&](int64_t, const float* row) {
        const float size = isa.r8_quantizer.add_sizes(row, inputs, multipliers.data(),
                                                      own_squares.data() + part * stride,
                                                      own_peaks.data() + part * stride);
        largest = larger(size, largest);
      });
      sizes[part] = largest;
    });
  });
  std::fill_n(squares, inputs, 0);
  std::fill_n(peaks, inputs, 0);
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t k = 0; k < inputs; ++k) {
      squares[k] += own_squares[part * stride + k];
      peaks[k] = std::max(peaks[k], own_peaks[part * stride + k]);
    }
  }
  return largest_of(sizes);
}

void quantize_r8(const Isa& isa, const DenseMatrix& matrix, Matrix inverses, uint8_t* blocks) {
  const std::vector<float> multipliers = padded_floats(isa, inverses, matrix.inputs);
  const auto* const factors = reinterpret_cast<const uint8_t*>(multipliers.data());
  parallel(ceil_div(matrix.outputs, kTile), 0.5 * kTile * matrix.inputs, [&](Work& work) {
    work.for_each([&](int64_t tile) {
      const Range outputs = {tile * kTile, std::min((tile + 1) * kTile, matrix.outputs)};
      for_each_row(isa, matrix, outputs, [&](int64_t n, float* row) {
        isa.rotation.rotate(row, row, matrix.inputs, factors);
        isa.r8_quantizer.round(row, matrix.inputs, blocks + n * (kR8ScaleBytes + matrix.inputs));
      });
    });
  });
}

}  // namespace cpuops::linear
