// 2-bit weights times int8 activations. See Note [Packed layout].
//
// Every path computes a block as d·Σ_groups scale·(exact integer sum), in that order, so a row's
// bits do not depend on the rows around it.
#include "kernels/pq2.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace pq2;

constexpr int kSteps = kBlock / 4;  // dot4 steps in a block
constexpr int kGroupSteps = kGroup / 4;
constexpr int kVectorBytes = 4 * kLanes;

// A register tile holds an integer and a float sum for each of its rows × vectors.
constexpr int kPanelRows = 3;
constexpr int kPanelVectors = kRegisters / 8;
constexpr int kPanel = kPanelVectors * kLanes;
constexpr int kTileVectors = kTile / kLanes < kPanelVectors ? kTile / kLanes : kPanelVectors;

// Codes unpacked in registers as they are used: best when few rows share them.
struct PackedCodes {
  const uint8_t* lines;

  CPUOPS_INLINE_MEMBER VecU at(int step, int vector) const {
    const VecU planes = load_as<VecU>(lines + step / 4 * kLineBytes + vector * kVectorBytes);
    return (planes >> (step % 4 * 2)) & 0x03030303u;
  }
  CPUOPS_INLINE_MEMBER void next_group() { lines += kGroupSteps / 4 * kLineBytes; }
};

// One block of a panel, unpacked to a byte for each code.
struct UnpackedCodes {
  const VecU* steps;

  CPUOPS_INLINE_MEMBER VecU at(int step, int vector) const {
    return steps[step * kPanelVectors + vector];
  }
  CPUOPS_INLINE_MEMBER void next_group() { steps += kGroupSteps * kPanelVectors; }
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

// Few rows are bound by memory: each tile's codes are streamed once, straight into registers.
template <int Height>
void stream_tiles(const QuantizedBlock* rows, int64_t block_stride, Weights weights,
                  int64_t first_output, int64_t outputs, float* sums) {
  constexpr int64_t kPrefetchBytes = 2048;
  for (int64_t n = 0; n < outputs; n += kTileVectors * kLanes) {
    const uint8_t* codes = weights.codes_at(first_output + n, 0);
    const uint8_t* scales = weights.scales_at(first_output + n, 0);
    for (int64_t block = 0; block < weights.blocks; ++block) {
      CPUOPS_UNROLL
      for (int line = 0; line < kCodeBytes; line += kLineBytes)
        prefetch(codes, kPrefetchBytes + line);
      prefetch(scales, kPrefetchBytes / 8);
      Vec weight_scales[kTileVectors];
      CPUOPS_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        weight_scales[v] = load_float16(scales + v * kLanes * 2);
      multiply_block<Height, kTileVectors>(rows + block * block_stride, PackedCodes{codes},
                                           weight_scales, sums + n);
      codes += kCodeBytes;
      scales += kScaleBytes;
    }
  }
}

CPUOPS_INLINE void unpack_panel(Weights weights, int64_t first_output, int64_t block, VecU* steps,
                                Vec* weight_scales) {
  CPUOPS_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const PackedCodes codes{weights.codes_at(first_output + v * kLanes, block)};
    const uint8_t* const scales = weights.scales_at(first_output + v * kLanes, block);
    weight_scales[v] = load_float16(scales);
    prefetch(scales, 2 * kScaleBytes);
    CPUOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step % 4 == 0 && v * kLanes % kTile == 0)
        prefetch(codes.lines, 2 * kCodeBytes + step / 4 * kLineBytes);
      steps[step * kPanelVectors + v] = codes.at(step, 0);
    }
  }
}

// Many rows are bound by arithmetic: a block of a panel is unpacked into L1, and every row passes
// it.
void multiply_panels(Inputs<QuantizedBlock> inputs, Weights weights, int64_t first_output,
                     int64_t outputs, float* sums, float* scratch) {
  VecU* const steps = reinterpret_cast<VecU*>(scratch);
  const UnpackedCodes codes{steps};
  for (int64_t block = 0; block < weights.blocks; ++block) {
    const QuantizedBlock* const rows = inputs.data + block * inputs.block_stride;
    for (int64_t n = 0; n < outputs; n += kPanel) {
      Vec scales[kPanelVectors];
      unpack_panel(weights, first_output + n, block, steps, scales);
      int64_t r = 0;
      // Four rows go as 2 + 2: a tile of one row waits on its own sums.
      for (; inputs.rows - r >= kPanelRows && inputs.rows - r != 4; r += kPanelRows) {
        multiply_block<kPanelRows, kPanelVectors>(rows + r, codes, scales, sums + r * kStrip + n);
      }
      for (; r < inputs.rows; r += 2) {
        multiply_block<2, kPanelVectors>(rows + r, codes, scales, sums + r * kStrip + n);
      }
    }
  }
}

void multiply(Inputs<QuantizedBlock> inputs, Weights weights, int64_t first_output, int64_t outputs,
              float* sums, float* scratch) {
  std::memset(sums, 0, inputs.rows * kStrip * sizeof(float));
  if (inputs.rows > kStreamedRows)
    return multiply_panels(inputs, weights, first_output, outputs, sums, scratch);
  const auto stream = [&](auto kernel, int64_t row) {
    kernel(inputs.data + row, inputs.block_stride, weights, first_output, outputs,
           sums + row * kStrip);
  };
  // Five or six rows take two passes, and the second finds the codes in the cache.
  const int64_t last_pass = inputs.rows > 4 ? 3 : 0;
  if (last_pass) stream(stream_tiles<3>, 0);
  switch (inputs.rows - last_pass) {
    case 1: return stream(stream_tiles<1>, last_pass);
    case 2: return stream(stream_tiles<2>, last_pass);
    case 3: return stream(stream_tiles<3>, last_pass);
    case 4: return stream(stream_tiles<4>, last_pass);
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

}  // namespace

extern const pq2::Int8Kernels pq2_int8_kernels = {quantize, multiply};

}  // namespace cpuops::CPUOPS_ISA
