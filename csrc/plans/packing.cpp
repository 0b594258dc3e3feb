#include "plans/packing.h"

#include <cstring>
#include <vector>

#include "plans/scheduler.h"

namespace cpuops::linear {
namespace {

// Calls body(output) for every output, a tile to a thread.
template <class Body>
void for_each_output(const Weights& weights, int64_t outputs, Body body) {
  parallel(ceil_div(outputs, kTile), 0.2 * kTile * weights.inputs, [&](Work& work) {
    work.for_each([&](int64_t tile) {
      for (int64_t n = tile * kTile; n < std::min((tile + 1) * kTile, outputs); ++n) body(n);
    });
  });
}

constexpr int kExponentShift = 127 - 64;  // from R8's bias to a float's

void pack_r8(const uint8_t* blocks, int64_t stride, int64_t outputs, const Weights& weights) {
  const int64_t inputs = weights.inputs;
  for_each_output(weights, padded_outputs(outputs), [&](int64_t n) {
    const int64_t count = n < outputs ? inputs : 0;
    const uint8_t* const row = n < outputs ? blocks + n * stride : nullptr;
    const auto* const codes = reinterpret_cast<const int8_t*>(row ? row + kR8ScaleBytes : row);
    uint8_t* const steps = weights.codes_of(n);
    int64_t sum = 0, k = 0;
    for (int64_t i = 0; i < count; ++i) sum += codes[i];
    for (; k + 4 <= count; k += 4) std::memcpy(steps + k * kTile, codes + k, 4);
    for (; k < round_up(inputs, kGroup); ++k)
      steps[k / 4 * kLineBytes + k % 4] = k < count ? codes[k] : 0;
    const float zero = 0, total = sum;
    std::memcpy(weights.r8_scale_of(n), row ? static_cast<const void*>(row) : &zero, sizeof zero);
    std::memcpy(weights.r8_scale_of(n) + kTile * sizeof total, &total, sizeof total);
  });
  for (int64_t k = 0; k < inputs; ++k) {
    const uint32_t byte = blocks[outputs * stride + kR8ScaleBytes + k], exponent = byte & 127;
    const uint32_t factor = byte >> 7 << 31 | (exponent ? exponent + kExponentShift : 0) << 23;
    std::memcpy(weights.factors + k * sizeof factor, &factor, sizeof factor);
  }
}

void unpack_r8(const Weights& weights, int64_t outputs, uint8_t* blocks, int64_t stride) {
  for_each_output(weights, outputs, [&](int64_t n) {
    uint8_t *const row = blocks + n * stride, *const codes = weights.codes_of(n);
    std::memcpy(row, weights.r8_scale_of(n), kR8ScaleBytes);
    for (int64_t k = 0; k < weights.inputs; ++k)
      row[kR8ScaleBytes + k] = codes[k / 4 * kLineBytes + k % 4];
  });
  uint8_t* const columns = std::fill_n(blocks + outputs * stride, kR8ScaleBytes, 0);
  for (int64_t k = 0; k < weights.inputs; ++k) {
    uint32_t factor;
    std::memcpy(&factor, weights.factors + k * sizeof factor, sizeof factor);
    const uint32_t exponent = factor >> 23 & 255;
    columns[k] = factor >> 31 << 7 | (exponent ? exponent - kExponentShift : 0);
  }
}

}  // namespace

int64_t packed_bytes(const Isa& isa, int format, int64_t outputs, int64_t inputs) {
  const int64_t rows = padded_outputs(outputs);
  if (format == kR8)
    return rows * (round_up(inputs, kGroup) + kR8TileScaleBytes / kTile) + inputs * sizeof(float);
  const Format& row = isa.formats.rows[format];
  return rows * (inputs / row.block_weights) * row.block_bytes;
}

int64_t first_unbounded(const uint8_t* blocks, int64_t stride, int64_t outputs, int64_t inputs) {
  for (int64_t n = 0; n < outputs; ++n) {
    const auto* const codes = reinterpret_cast<const int8_t*>(blocks + n * stride + kR8ScaleBytes);
    uint16_t largest = 0;  // below −128, a sum wraps around to the top
    for (int64_t k = 0; k + 1 < inputs; k += 2)
      largest = std::max<uint16_t>(largest, codes[k] + codes[k + 1] + 128);
    if (largest > 256) return n;
  }
  return outputs;
}

Weights weights_at(const Isa& isa, uint8_t* data, int format, int64_t outputs, int64_t inputs) {
  if (format == kR8) {
    const int64_t tiles = padded_outputs(outputs) / kTile, bytes = round_up(inputs, kGroup) * kTile;
    uint8_t* const scales = data + tiles * bytes;
    return {
        format, inputs, data, scales, bytes, kR8TileScaleBytes, scales + tiles * kR8TileScaleBytes};
  }
  const Format& row = isa.formats.rows[format];
  const int64_t tile_bytes = kTile * (inputs / row.block_weights) * row.block_bytes;
  const int64_t code_bytes = inputs / kGroup * row.code_bits * kLineBytes;
  uint8_t* const scales = data + padded_outputs(outputs) / kTile * code_bytes;
  return {format, inputs, data, scales, code_bytes, tile_bytes - code_bytes, nullptr};
}

void pack(const Isa& isa, const uint8_t* blocks, int64_t stride, int64_t outputs,
          const Weights& weights) {
  if (weights.format == kR8) return pack_r8(blocks, stride, outputs, weights);
  const Format& format = isa.formats.rows[weights.format];
  // Zero bytes are zero weights in every format.
  const std::vector<uint8_t> padding(weights.inputs / format.block_weights * format.block_bytes);
  for_each_output(weights, padded_outputs(outputs), [&](int64_t n) {
    format.pack_row(n < outputs ? blocks + n * stride : padding.data(), weights, n);
  });
}

void unpack(const Isa& isa, const Weights& weights, int64_t outputs, uint8_t* blocks,
            int64_t stride) {
  if (weights.format == kR8) return unpack_r8(weights, outputs, blocks, stride);
  const auto unpack_row = isa.formats.rows[weights.format].unpack_row;
  for_each_output(weights, outputs,
                  [&](int64_t n) { unpack_row(weights, n, blocks + n * stride); });
}

bool is_ternary(const Weights& weights, int64_t outputs) {
  if (weights.format != kTernary) return false;
  const int64_t bytes = ceil_div(outputs, kTile) * weights.tile_code_bytes;
  uint8_t both_bits = 0;
  for (int64_t i = 0; i < bytes; ++i) both_bits |= weights.codes[i] & weights.codes[i] >> 1;
  return !(both_bits & 0x55);
}

}  // namespace cpuops::linear
