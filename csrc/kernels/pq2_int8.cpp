// 2-bit weights times int8 activations. See Note [Packed layout].
//
// Every path computes a block as d·Σ_groups scale·(exact integer sum), in that order, so a row's
// bits do not depend on the rows around it.
#include "kernels/pq2.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace pq2;

constexpr int kGroupSteps = kGroup / 4;  // dot4 steps in a group
constexpr int kLineSteps = 4;
constexpr int kPrefetchBlocks = 4;

// A register tile holds an integer and a float sum for each of its rows × vectors, in three
// quarters of the registers. Tall tiles share the unpacking, and two vectors share a broadcast.
constexpr int kWidth = kLanes == 4 ? kRegisters / 8 : 2;
constexpr int kHeight = kRegisters * 3 / 8 / kWidth;
// One more row of two vectors costs less than a second tile would.
constexpr int kLoneHeight = kWidth == 2 ? kHeight + 1 : kHeight;

// Where an output's part of a tile starts, if each output has `bytes` side by side.
CPUOPS_INLINE int64_t offset_of(int output, int bytes, int64_t tile_stride) {
  return output / kTile * tile_stride + output % kTile * bytes;
}

// Codes unpacked in registers as they are used. With `Keep` they are also left in `panel`.
template <bool Keep>
struct PackedCodes {
  const uint8_t* lines;
  int64_t tile_stride, prefetch_bytes;
  VecU* panel;

  CPUOPS_INLINE_MEMBER VecU at(int step, int v) const {
    const uint8_t* const line =
        lines + offset_of(v * kLanes, 4, tile_stride) + step / kLineSteps * kLineBytes;
    if (step % kLineSteps == 0 && v * kLanes % kTile == 0) prefetch(line, prefetch_bytes);
    const VecU codes = (load_as<VecU>(line) >> (step % kLineSteps * 2)) & 0x03030303u;
    if constexpr (Keep) panel[step * kWidth + v] = codes;
    return codes;
  }
  CPUOPS_INLINE_MEMBER void next_group() {
    lines += kGroupSteps / kLineSteps * kLineBytes;
    panel += kGroupSteps * kWidth;
  }
};

// What an earlier tile kept: a byte for each code.
struct UnpackedCodes {
  const VecU* panel;

  CPUOPS_INLINE_MEMBER VecU at(int step, int v) const { return panel[step * kWidth + v]; }
  CPUOPS_INLINE_MEMBER void next_group() { panel += kGroupSteps * kWidth; }
};

// sums[Height, Width vectors] += one block of `rows` times one block of weights.
template <int Height, int Width, class Codes>
CPUOPS_INLINE void multiply_block(const QuantizedBlock* rows, Codes codes, const Vec* weight_scales,
                                  float* sums) {
  Vec block_sums[Height][Width] = {};
  _Pragma("GCC unroll 1") for (int group = 0; group < kGroups; ++group) {
    VecU dots[Height][Width];
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) dots[r][v] = splat_bits(rows[r].seeds[group]);
    }
    CPUOPS_UNROLL
    for (int step = 0; step < kGroupSteps; ++step) {
      VecU weights[Width];
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) weights[v] = in_register(codes.at(step, v));
      CPUOPS_UNROLL
      for (int r = 0; r < Height; ++r) {
        const VecU inputs =
            splat_bits(load_as<uint32_t>(rows[r].values + group * kGroup + step * 4));
        CPUOPS_UNROLL
        for (int v = 0; v < Width; ++v) dots[r][v] = dot4(dots[r][v], weights[v], inputs);
      }
    }
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      const Vec scale = splat(rows[r].scales[group]);
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        block_sums[r][v] = fma(to_float(dot_total(dots[r][v])), scale, block_sums[r][v]);
      }
    }
    codes.next_group();
  }
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      float* const sum = sums + r * kStrip + v * kLanes;
      store(sum, fma(block_sums[r][v], weight_scales[v], load(sum)));
    }
  }
}

// Width vectors of outputs, through all the blocks. The first tile of rows unpacks a block behind
// its own arithmetic, and any others, of Height rows or one fewer, find it in L1.
template <int Height, int Width, bool HasMoreRows>
__attribute__((noinline)) void multiply_columns(Inputs<QuantizedBlock> inputs, Weights weights,
                                                int64_t first_output, float* sums, VecU* panel) {
  const uint8_t* codes = weights.codes_at(first_output, 0);
  const uint8_t* scales = weights.scales_at(first_output, 0);
  const int64_t short_tiles = round_up(inputs.rows, Height) - inputs.rows;
  const int64_t tall_rows = inputs.rows - short_tiles * (Height - 1);
  for (int64_t block = 0; block < weights.blocks; ++block) {
    // Past the end of a tile, the prefetch goes on in the tile that the next call has in its place.
    const bool wraps = Width * kLanes > kTile && block + kPrefetchBlocks >= weights.blocks;
    const int64_t ahead = kPrefetchBlocks + (wraps ? weights.blocks : 0);
    Vec weight_scales[Width];
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const uint8_t* const halves = scales + offset_of(v * kLanes, 2, weights.blocks * kScaleBytes);
      if (v * kLanes % kTile == 0) prefetch(halves, ahead * kScaleBytes);
      weight_scales[v] = load_float16(halves);
    }
    const QuantizedBlock* const rows = inputs.data + block * inputs.block_stride;
    const PackedCodes<HasMoreRows> packed{codes, weights.blocks * kCodeBytes, ahead * kCodeBytes,
                                          panel};
    multiply_block<Height, Width>(rows, packed, weight_scales, sums);
    if constexpr (HasMoreRows) {
      const UnpackedCodes kept{panel};
      int64_t r = Height;
      for (; r < tall_rows; r += Height)
        multiply_block<Height, Width>(rows + r, kept, weight_scales, sums + r * kStrip);
      for (; r < inputs.rows; r += Height - 1)
        multiply_block<Height - 1, Width>(rows + r, kept, weight_scales, sums + r * kStrip);
    }
    codes += kCodeBytes;
    scales += kScaleBytes;
  }
}

// Rows are cut into the fewest tiles of nearly equal height: a low tile waits on its own sums.
template <int Width, int Height = kLoneHeight>
CPUOPS_INLINE auto columns_kernel(int64_t rows) {
  const int64_t tiles = rows <= kLoneHeight ? 1 : ceil_div(rows, kHeight);
  if constexpr (Height > 1) {
    if (ceil_div(rows, tiles) < Height) return columns_kernel<Width, Height - 1>(rows);
  }
  if constexpr (2 * Height > kLoneHeight && Height <= kHeight) {
    if (rows > Height) return multiply_columns<Height, Width, true>;
  }
  return multiply_columns<Height, Width, false>;
}

void multiply(Inputs<QuantizedBlock> inputs, Weights weights, int64_t first_output, int64_t outputs,
              float* sums, float* scratch) {
  VecU* const panel = reinterpret_cast<VecU*>(scratch);
  std::memset(sums, 0, inputs.rows * kStrip * sizeof(float));
  const auto kernel = columns_kernel<kWidth>(inputs.rows);
  int64_t n = 0;
  for (; n + kWidth * kLanes <= round_up(outputs, kTile); n += kWidth * kLanes)
    kernel(inputs, weights, first_output + n, sums + n, panel);
  if constexpr (kWidth * kLanes > kTile) {
    if (n < outputs)
      columns_kernel<1>(inputs.rows)(inputs, weights, first_output + n, sums + n, panel);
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

    Vec total = {};
    CPUOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec shifted = clamp(load(from + v * kLanes) / divisor, -127, 127) + kRoundingShift;
      store_bytes(to->values + group * kGroup + v * kLanes, integer_of(shifted));
      total += shifted - kRoundingShift;
    }
    to->scales[group] = scale;
    to->seeds[group] = dot_seed(integer_of(splat(kRoundingShift - reduce_add(total)))[0]);
  }
}

// Unpacking takes about as long as another row.
double time(int64_t rows, int64_t outputs) {
  return (rows + 1) * outputs * kDotTime / (4 * kLanes);
}

}  // namespace

// The sums of 96 rows and the panel share L1.
extern const pq2::Int8Kernels pq2_int8_kernels = {
    {{kHeight, 96, kTile, kStrip, kBlock / 4 * kWidth * kLanes, time}, multiply}, quantize};

}  // namespace cpuops::CPUOPS_ISA
