// Moves a row between GGUF's blocks and the kernels' layout. See Note [Packed layout].
#include "kernels/linear/formats.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A step of one plane in a file's block: four fields of `Bits`, `Stride` bits apart. They lie in
// four adjacent bytes or, where the stride is under 8, in one.
template <int Bits, int Stride>
struct FileStep {
  static constexpr uint32_t kMask = low_bits_of_bytes(Bits);

  CPUOPS_INLINE uint32_t read(const uint8_t* block, unsigned bit) {
    if constexpr (Stride == 8) return load_as<uint32_t>(block + bit / 8) >> bit % 8 & kMask;
    const uint32_t four = block[bit / 8] >> bit % 8 & ((uint64_t(1) << 4 * Stride) - 1);
    const uint32_t pairs = four | four << (16 - 2 * Stride);
    return (pairs | pairs << (8 - Stride)) & kMask;
  }

  CPUOPS_INLINE void add(uint8_t* block, unsigned bit, uint32_t fields) {
    CPUOPS_UNROLL
    for (int i = 0; i < 4; ++i, bit += Stride)
      block[bit / 8] |= (fields >> 8 * i & 0xff) << bit % 8;
  }
};

// One plane of one group, whose first code is number `first` of its block.
template <bool Packs, int Bits, int (*bit_of)(int)>
CPUOPS_INLINE void move_plane(uint8_t* block, int first, uint8_t* lines) {
  using Step = FileStep<Bits, bit_of(1) - bit_of(0)>;
  constexpr int kLineSteps = 8 / Bits;
  CPUOPS_UNROLL
  for (int line = 0; line < Bits; ++line) {
    uint32_t word = Packs ? 0 : load_as<uint32_t>(lines + line * kLineBytes);
    CPUOPS_UNROLL
    for (int step = 0; step < kLineSteps; ++step) {
      const int bit = bit_of(first + 4 * (line * kLineSteps + step));
      if constexpr (Packs) word |= Step::read(block, bit) << step * Bits;
      if constexpr (!Packs) Step::add(block, bit, word >> step * Bits & Step::kMask);
    }
    if constexpr (Packs) std::memcpy(lines + line * kLineBytes, &word, 4);
  }
}

template <bool Packs, int Bytes>
CPUOPS_INLINE void move_fields(uint8_t* block, Run run, uint8_t* packed) {
  for (int i = 0; i < run.count; ++i) {
    uint8_t *const theirs = block + run.start + i * Bytes, *const ours = packed + i * Bytes * kTile;
    std::memcpy(Packs ? ours : theirs, Packs ? theirs : ours, Bytes);
  }
}

template <class F, bool Packs>
CPUOPS_INLINE void move_row(uint8_t* block, const Weights weights, int64_t output) {
  constexpr FileBlock kFile = F::kFile;
  uint8_t* lines = weights.codes_of(output);
  for (int64_t i = 0; i < weights.inputs / kFile.weights; ++i, block += kFile.size()) {
    if constexpr (!Packs) std::memset(block, 0, kFile.size());
    const Fields fields = fields_of<F>(weights, output, i);
    move_fields<Packs, 2>(block, kFile.halves, fields.halves);
    move_fields<Packs, 1>(block, kFile.bytes, fields.bytes);
    for (unsigned first = 0; first < kFile.weights; first += kGroup) {
      move_plane<Packs, kFile.low_bits, F::low_bit>(block, first, lines);
      lines += kFile.low_bits * kLineBytes;
      if constexpr (kFile.high_bits > 0)
        move_plane<Packs, kFile.high_bits, F::high_bit>(block, first, lines);
      lines += kFile.high_bits * kLineBytes;
    }
  }
}

template <class F>
void pack_row(const uint8_t* blocks, const Weights& weights, int64_t output) {
  move_row<F, true>(const_cast<uint8_t*>(blocks), weights, output);
}

template <class F>
void unpack_row(const Weights& weights, int64_t output, uint8_t* blocks) {
  move_row<F, false>(blocks, weights, output);
}

template <class... F>
struct Table {
  static constexpr Format kRows[] = {{F::kName, F::kFile.weights, F::kFile.size(),
                                      F::kFile.code_bits(), pack_row<F>, unpack_row<F>}...};
  static constexpr FormatTable kTable = {kRows, sizeof...(F)};
};

}  // namespace

extern const linear::FormatTable format_table = ForAllFormats<Table>::kTable;

}  // namespace cpuops::CPUOPS_ISA
