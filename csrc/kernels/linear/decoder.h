// What a format's file states, and how its codes and scales are read. See Note [Packed layout].
//
// A format derives from `Decoder` and gives:
//   kName, kFile, kCoding
//   low_bit(i), and high_bit(i) if it has a second plane: where a file's block keeps code i
//   scale(fields, span): the scale and minimum of a block's span, for a vector of outputs
//   code(stored), if the stored bits are not the code itself
#pragma once

#include "kernels/linear/linear.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace linear;

constexpr int kGroupSteps = kGroup / 4;
constexpr int kLeastSpan = 16;

struct Run {
  int start = 0, count = 0;
};

// A block as GGUF stores it.
struct FileBlock {
  int weights;
  int low_bits, high_bits = 0;
  Run halves = {}, bytes = {};  // the fp16 and the 8-bit fields that hold its scales

  constexpr int code_bits() const { return low_bits + high_bits; }
  constexpr int scale_bytes() const { return 2 * halves.count + bytes.count; }
  constexpr int size() const { return weights * code_bits() / 8 + scale_bytes(); }
};

// All that the product needs to know. Formats with the same coding share their machine code.
struct Coding {
  int largest;        // code
  int offset = 0;     // zero, or a power of two
  int span = kGroup;  // inputs that share a scale: 16, 32 or a whole kBlock
  bool has_minimum = false;
};

// The scale fields of one block of the file, for a vector of outputs.
struct Fields {
  uint8_t *halves, *bytes;

  CPUOPS_INLINE_MEMBER Vec half(int i) const { return load_float16(halves + i * 2 * kTile); }
  CPUOPS_INLINE_MEMBER VecI byte(int i) const { return load_bytes(bytes + i * kTile); }
};

struct Scale {
  Vec scale, minimum = {};
};

struct Decoder {
  static constexpr int bit(int byte, int shift = 0) { return 8 * byte + shift; }
  // Runs of `width` bytes from `start`. Each holds `width` codes in its lowest `bits`, the next
  // `width` above those, and so on: GGUF's usual order.
  static constexpr int stacked(int start, int width, int bits, int i) {
    const int run = width * 8 / bits;
    return bit(start + i / run * width + i % width, i % run / width * bits);
  }
  CPUOPS_INLINE VecU code(VecU stored) { return stored; }
};

constexpr uint32_t low_bits_of_bytes(int bits) { return ((1u << bits) - 1) * 0x01010101u; }

// One step of a plane, moved up to bit `To` of each byte.
template <int Bits, int To>
CPUOPS_INLINE VecU plane_step(const uint8_t* lines, int step) {
  const VecU line = load_as<VecU>(lines + step * Bits / 8 * kLineBytes);
  const int from = step * Bits % 8;
  return (from >= To ? line >> (from - To) : line << (To - from)) & (low_bits_of_bytes(Bits) << To);
}

// A byte for each code of a step. `lines` are the group's, from the vector's first output on.
template <class F>
CPUOPS_INLINE VecU read_codes(const uint8_t* lines, int step) {
  constexpr int kLow = F::kFile.low_bits, kHigh = F::kFile.high_bits;
  VecU stored = plane_step<kLow, 0>(lines, step);
  if constexpr (kHigh > 0) stored |= plane_step<kHigh, kLow>(lines + kLow * kLineBytes, step);
  return F::code(stored);
}

template <class F>
CPUOPS_INLINE Fields fields_of(const Weights& weights, uint64_t output, uint64_t file_block) {
  uint8_t* const start = weights.scales + output / kTile * weights.tile_scale_bytes +
                         file_block * F::kFile.scale_bytes() * kTile;
  const uint64_t lane = output % kTile;
  return {start + 2 * lane, start + 2 * F::kFile.halves.count * kTile + lane};
}

template <class F>
CPUOPS_INLINE int groups_in(const Weights& weights, int64_t block) {
  if constexpr (F::kFile.weights % kBlock == 0) return kGroups;
  return lesser(kGroups, weights.inputs / kGroup - block * kGroups);
}

// Calls use(span, its Scale) for each span of a block.
template <class F, class Use>
CPUOPS_INLINE void read_scales(const Weights& weights, int64_t output, uint64_t block, Use use) {
  constexpr int kSpan = F::kCoding.span, kFileWeights = F::kFile.weights;
  const int inputs = groups_in<F>(weights, block) * kGroup;
  CPUOPS_UNROLL
  for (int span = 0; span < kBlock / kSpan; ++span) {
    if (span * kSpan >= inputs) break;
    const uint64_t input = block * kBlock + span * kSpan;
    const Fields fields = fields_of<F>(weights, output, input / kFileWeights);
    use(span, F::scale(fields, input % kFileWeights / kSpan));
  }
}

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
