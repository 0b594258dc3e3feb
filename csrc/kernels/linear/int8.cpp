// Packed weights times int8 activations: the tiles around the microkernel, and the quantizer.
#include "kernels/linear/formats.h"
#include "kernels/linear/microkernel.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A register tile holds an integer and a float sum for each of its rows × vectors, in three
// quarters of the registers. Tall tiles share the decoding, and two vectors share a broadcast.
constexpr int kWidth = kLanes == 4 ? kRegisters / 8 : 2;
constexpr int kHeight = kRegisters * 3 / 8 / kWidth;
// One more row of two vectors costs less than a second tile would.
constexpr int kLoneHeight = kWidth == 2 ? kHeight + 1 : kHeight;
constexpr int kFirstHeight = kLoneHeight / 2 + 1;  // of the tile that decodes for others

constexpr int64_t kPrefetchBytes = 4096;

// Codes decoded into registers as they are used. With `Keep` they are also left in the panel.
template <class F, int Width, bool Keep>
struct PackedCodes {
  const uint8_t* lines;
  int64_t tile_stride, prefetch_bytes;
  VecU (*kept)[Width];

  CPUOPS_INLINE_MEMBER VecU at(int digit, int step, int v) const {
    const uint8_t* const own = lines + v * kLanes / kTile * tile_stride + v * kLanes % kTile * 4;
    constexpr int kBits = F::kFile.code_bits();
    const bool starts_line = step * kBits % kGroupSteps < kBits;
    if (digit == 0 && starts_line && v * kLanes % kTile == 0)
      prefetch(own + step * kBits / kGroupSteps * kLineBytes, prefetch_bytes);
    const VecU codes =
        read_codes<F>(own, step, [=](auto all) { return Dots<F::kCoding>::operand(all, digit); });
    if constexpr (Keep) kept[digit * kGroupSteps + step][v] = codes;
    return codes;
  }
  CPUOPS_INLINE_MEMBER void next_group() {
    lines += F::kFile.code_bits() * kLineBytes;
    kept += Dots<F::kCoding>::kDigits * kGroupSteps;
  }
};

// What an earlier tile kept.
template <Coding C, int Width>
struct KeptCodes {
  const VecU (*kept)[Width];

  CPUOPS_INLINE_MEMBER VecU at(int digit, int step, int v) const {
    return kept[digit * kGroupSteps + step][v];
  }
  CPUOPS_INLINE_MEMBER void next_group() { kept += Dots<C>::kDigits * kGroupSteps; }
};

// Rows are cut into `tiles` of nearly equal height, since a low tile waits on its own sums.
template <Coding C, int Width, int Height = kHeight>
__attribute__((noinline)) void multiply_panel(const QuantizedBlock* rows, int64_t count,
                                              int64_t tiles, const Panel<Width>& panel,
                                              float* sums) {
  for (; count > tiles * (Height - 1); count -= Height, --tiles) {
    multiply_block<C, Height>(rows, KeptCodes<C, Width>{panel.codes}, panel, sums);
    rows += Height;
    sums += Height * kStrip;
  }
  if constexpr (Height > 1) {
    if (count > 0) multiply_panel<C, Width, Height - 1>(rows, count, tiles, panel, sums);
  }
}

// Width vectors of outputs, through all the blocks. The first tile of rows decodes a block behind
// its own arithmetic, and any others find it in L1.
template <class F, int Height, int Width, bool HasMoreRows>
__attribute__((noinline)) void multiply_columns(Inputs<QuantizedBlock> inputs,
                                                const Weights& shared, int64_t first_output,
                                                float* sums, float* scratch) {
  constexpr int64_t kCodeBytes = kGroups * F::kFile.code_bits() * kLineBytes;
  constexpr int64_t kScaleBytes = F::kFile.scale_bytes() * kTile * kBlock / F::kFile.weights;
  constexpr int64_t kAhead = ceil_div(kPrefetchBytes, kCodeBytes);  // blocks
  const Weights weights = shared;                                   // a copy can stay in registers
  auto& panel = *reinterpret_cast<Panel<Width>*>(scratch);
  const int64_t blocks = weights.blocks(), more_rows = inputs.rows - Height;
  const uint8_t* codes = weights.codes_of(first_output);
  const uint8_t* scales = weights.scales + first_output / kTile * weights.tile_scale_bytes;
  for (int64_t block = 0; block < blocks; ++block, codes += kCodeBytes, scales += kScaleBytes) {
    // Past the end of a tile, the prefetch goes on in the tile that the next call has in its place.
    const auto skips = [&](int64_t ahead) {
      return Width * kLanes > kTile && block + ahead >= blocks;
    };
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const int64_t tile = v * kLanes / kTile + skips(kAhead + 1);
      for (int64_t i = 0; i < kScaleBytes && v * kLanes % kTile == 0; i += kLineBytes)
        prefetch(scales, tile * weights.tile_scale_bytes + (kAhead + 1) * kScaleBytes + i);
      read_scales<F>(weights, first_output + v * kLanes, block, [&](int span, Scale found) {
        panel.scales[span][v] = found.scale;
        if constexpr (F::kCoding.has_minimum) panel.minimums[span][v] = found.minimum;
      });
    }
    const QuantizedBlock* const rows = inputs.data + block * inputs.block_stride;
    panel.groups = groups_in<F>(weights, block);
    const PackedCodes<F, Width, HasMoreRows> packed{
        codes, weights.tile_code_bytes,
        kAhead * kCodeBytes + skips(kAhead) * weights.tile_code_bytes, panel.codes};
    multiply_block<F::kCoding, Height>(rows, packed, panel, sums);
    if constexpr (HasMoreRows) {
      multiply_panel<F::kCoding, Width>(rows + Height, more_rows, ceil_div(more_rows, kHeight),
                                        panel, sums + Height * kStrip);
    }
  }
}

// Only the simplest decoding leaves enough registers for the tallest tiles.
template <class F, int Width, int Height = F::kCoding.span == kBlock ? kLoneHeight : kFirstHeight>
CPUOPS_INLINE auto columns_kernel(int64_t rows) {
  if (rows > Height) return multiply_columns<F, kFirstHeight, Width, true>;
  if constexpr (Height > 1) {
    if (rows < Height) return columns_kernel<F, Width, Height - 1>(rows);
  }
  return multiply_columns<F, Height, Width, false>;
}

template <class F>
void multiply(Inputs<QuantizedBlock> inputs, const Weights& weights, int64_t first_output,
              int64_t outputs, float* sums, float* scratch) {
  std::memset(sums, 0, inputs.rows * kStrip * sizeof(float));
  const auto kernel = columns_kernel<F, kWidth>(inputs.rows);
  int64_t n = 0;
  for (; n + kWidth * kLanes <= round_up(outputs, kTile); n += kWidth * kLanes)
    kernel(inputs, weights, first_output + n, sums + n, scratch);
  if constexpr (kWidth * kLanes > kTile) {
    if (n < outputs)
      columns_kernel<F, 1>(inputs.rows)(inputs, weights, first_output + n, sums + n, scratch);
  }
}

// A NaN or infinity in a group becomes its scale, and so reaches every output of the row.
void quantize(const float* from, int64_t first_group, int64_t groups, QuantizedBlock* to) {
  constexpr int kVectors = kGroup / kLanes;
  for (int64_t group = first_group; group < first_group + groups; ++group, from += kGroup) {
    VecI largest = {};  // as integers, magnitudes keep their order and NaN is above them all
    CPUOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const VecI magnitude = VecI(abs(load(from + v * kLanes)));
      largest = magnitude > largest ? magnitude : largest;
    }
    const int32_t largest_bits = reduce_max(largest);
    const float scale = load_as<float>(&largest_bits) / 127;
    const Vec divisor = splat(scale > 0 ? scale : 1);

    Vec halves[2] = {};
    CPUOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec shifted = clamp(load(from + v * kLanes) / divisor, -127, 127) + kRoundingShift;
      store_bytes(to->values + group * kGroup + v * kLanes, integer_of(shifted));
      halves[2 * v / kVectors] += shifted - kRoundingShift;
    }
    const auto seed = [](float sum) {
      return dot_seed(integer_of(splat(kRoundingShift - sum))[0]);
    };
    to->scales[group] = scale;
    to->sums[group] = reduce_add(halves[0] + halves[1]);
    to->seeds[group] = seed(to->sums[group]);
    to->half_seeds[group] = seed(reduce_add(halves[0]));
  }
}

// Reading and decoding takes about as long as a row for each two bits.
template <class F>
double time(int64_t rows, int64_t outputs) {
  const double steps = rows * Dots<F::kCoding>::kDigits + F::kFile.code_bits() / 2.0;
  return steps * outputs * kDotTime / (4 * kLanes);
}

// The sums of 96 rows and the panel share L1.
template <class... F>
struct Table {
  static constexpr PackedProduct<QuantizedBlock> kRows[] = {
      {{kHeight, 96, kTile, kStrip, sizeof(Panel<kWidth>) / sizeof(float), time<F>},
       multiply<F>}...};
};

}  // namespace

extern const linear::Int8Kernels int8_kernels = {ForAllFormats<Table>::kRows, quantize};

}  // namespace cpuops::CPUOPS_ISA
