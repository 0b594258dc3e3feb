#include "plans/packing.h"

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

}  // namespace

Weights weights_at(const Isa& isa, uint8_t* data, int format, int64_t outputs, int64_t inputs) {
  const Format& row = isa.formats.rows[format];
  const int64_t tile_bytes = kTile * (inputs / row.block_weights) * row.block_bytes;
  const int64_t code_bytes = inputs / kGroup * row.code_bits * kLineBytes;
  uint8_t* const scales = data + padded_outputs(outputs) / kTile * code_bytes;
  return {format, inputs, data, scales, code_bytes, tile_bytes - code_bytes};
}

void pack(const Isa& isa, const uint8_t* blocks, int64_t stride, int64_t outputs,
          const Weights& weights) {
  const Format& format = isa.formats.rows[weights.format];
  // Zero bytes are zero weights in every format.
  const std::vector<uint8_t> padding(weights.inputs / format.block_weights * format.block_bytes);
  for_each_output(weights, padded_outputs(outputs), [&](int64_t n) {
    format.pack_row(n < outputs ? blocks + n * stride : padding.data(), weights, n);
  });
}

void unpack(const Isa& isa, const Weights& weights, int64_t outputs, uint8_t* blocks,
            int64_t stride) {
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
