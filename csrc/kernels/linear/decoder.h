// What a format's file states, and how its codes and scales are read. See Note [Packed layout].
//
// A format derives from `Decoder` and gives:
//   kName, kFile, kCoding
//   low_bit(i), and high_bit(i) if it has a second plane: where a file's block keeps code i
//   scale(fields, span): the scale and minimum of a block's span, for a vector of outputs
//   code(stored), or the table kCodes, if the stored bits are not the code itself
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
// `change` treats each byte of any vector alike, so a table can take it once for all.
template <class F, class Change>
CPUOPS_INLINE VecU read_codes(const uint8_t* lines, int step, Change change) {
  constexpr int kLow = F::kFile.low_bits, kHigh = F::kFile.high_bits;
  VecU stored = plane_step<kLow, 0>(lines, step);
  if constexpr (kHigh > 0) stored |= plane_step<kHigh, kLow>(lines + kLow * kLineBytes, step);
  if constexpr (requires { F::kCodes; }) {
    using Words = uint32_t __attribute__((vector_size(sizeof(ByteTable))));
    return look_up_bytes(ByteTable(change(Words(F::kCodes))), stored);
  } else {
    return change(F::code(stored));
  }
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
template <class F, int Part = 0, class Use>
CPUOPS_INLINE void read_scales(const Weights& weights, int64_t output, uint64_t block, Use use) {
  constexpr int kSpan = F::kCoding.span, kSpans = kBlock / kSpan, kFileWeights = F::kFile.weights;
  if constexpr (kFileWeights <= kBlock) {
    const int inputs = groups_in<F>(weights, block) * kGroup;
    CPUOPS_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      if (span * kSpan >= inputs) break;
      const uint64_t file_block = block * (kBlock / kFileWeights) + span * kSpan / kFileWeights;
      use(span, F::scale(fields_of<F>(weights, output, file_block), 0));
    }
  } else {
    // Each part of a file's block has its own code, in which the fields' shifts are constants.
    constexpr int kParts = kFileWeights / kBlock;
    if constexpr (Part + 1 < kParts) {
      if (block % kParts != Part) return read_scales<F, Part + 1>(weights, output, block, use);
    }
    // All are read before one is stored, or each would load the fields that they share again.
    const Fields fields = fields_of<F>(weights, output, block / kParts);
    Scale scales[kSpans];
    CPUOPS_UNROLL
    for (int span = 0; span < kSpans; ++span) scales[span] = F::scale(fields, Part * kSpans + span);
    CPUOPS_UNROLL
    for (int span = 0; span < kSpans; ++span) use(span, scales[span]);
  }
}

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
