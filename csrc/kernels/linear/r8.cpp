// R8 weights times int8 activations, with one scale for each row of either. See Note [R8].
//
// The integer sums are exact, and they become floats at the same places for any tile. So a row's
// bits do not depend on the rows around it.
#include "kernels/linear/linear.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace linear;

// A register tile holds its sums and a broadcast for each row, and the weights pass through. It is
// wide, since a broadcast takes an arithmetic slot on some CPUs.
constexpr int kWidth = 4;
constexpr int kHeight = kDotIsNarrow ? (kRegisters - 4) / 6 : (kRegisters - 1) / (kWidth + 1);

constexpr int64_t kMostDepth = 512;  // inputs whose weights stay in L1 while the rows pass
constexpr int kChunkSteps = 4;       // between prefetches
constexpr int64_t kChunkBytes = kChunkSteps * kLineBytes;

// A stretch of the inputs, for Width vectors of outputs.
struct Panel {
  const uint8_t* codes;
  int64_t tile_stride, chunks;
  const uint8_t* scales;  // of its first output
  bool is_first, is_last;
  // The next panel is fetched bit by bit, behind the arithmetic of all this one's tiles.
  const uint8_t* next;
  int64_t fetched, fetch_step, fetches;  // bytes so far, bytes for each, and how many in a chunk
};

// Where a vector of outputs lies among tiles that are `stride` bytes apart.
CPUOPS_INLINE int64_t offset_of(int v, int64_t stride) {
  return v * kLanes / kTile * stride + v * kLanes % kTile * 4;
}

template <int Height, int Width>
CPUOPS_INLINE void multiply_tile(const uint8_t* rows, int64_t stride, int64_t first_input,
                                 Panel& panel, float* sums) {
  VecI dots[Height][Width] = {};
  const uint8_t *codes = panel.codes, *values = rows + kR8RowHeader + first_input;
  _Pragma("GCC unroll 1") for (int64_t chunk = panel.chunks; chunk > 0; --chunk) {
    _Pragma("GCC unroll 1") for (int64_t fetch = panel.fetches; fetch > 0; --fetch) {
      CPUOPS_UNROLL
      for (int tile = 0; tile < Width * kLanes / kTile; ++tile)
        prefetch(panel.next, tile * panel.tile_stride + panel.fetched);
      panel.fetched += panel.fetch_step;
    }
    CPUOPS_UNROLL
    for (int step = 0; step < kChunkSteps; ++step, codes += kLineBytes, values += 4) {
      VecU inputs[Height];
      CPUOPS_UNROLL
      for (int r = 0; r < Height; ++r)
        inputs[r] = splat_bits(load_as<uint32_t>(values + r * stride));
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        const VecU weights = in_register(load_as<VecU>(codes + offset_of(v, panel.tile_stride)));
        CPUOPS_UNROLL
        for (int r = 0; r < Height; ++r) dots[r][v] = signed_dot4(dots[r][v], weights, inputs[r]);
      }
    }
  }

  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) {
    const uint8_t* const fields = panel.scales + offset_of(v, kR8TileScaleBytes);
    const Vec scale = load_as<Vec>(fields), start = load_as<Vec>(fields + 4 * kTile) * -kInputZero;
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      float* const sum = sums + r * kStrip + v * kLanes;
      const Vec total = (panel.is_first ? start : load(sum)) + to_float(dots[r][v]);
      store(sum, panel.is_last ? total * scale * load_as<float>(rows + r * stride) : total);
    }
  }
}

// Rows are cut into `tiles` of nearly equal height, since a low tile waits on its own sums.
template <int Width, int Height = kHeight>
__attribute__((noinline)) void multiply_panel(Inputs<uint8_t> inputs, int64_t tiles,
                                              int64_t first_input, const Panel& shared,
                                              float* sums) {
  Panel panel = shared;  // a copy can stay in registers
  for (; inputs.rows > tiles * (Height - 1); inputs.rows -= Height, --tiles) {
    multiply_tile<Height, Width>(inputs.data, inputs.stride, first_input, panel, sums);
    inputs.data += Height * inputs.stride;
    sums += Height * kStrip;
  }
  if constexpr (Height > 1) {
    if (inputs.rows > 0) multiply_panel<Width, Height - 1>(inputs, tiles, first_input, panel, sums);
  }
}

template <int Width>
void multiply_columns(Inputs<uint8_t> inputs, const Weights& weights, int64_t first_output,
                      int64_t outputs, float* sums) {
  constexpr int64_t kColumns = Width * kLanes, kChunk = 4 * kChunkSteps;
  const int64_t tiles = ceil_div(inputs.rows, kHeight), fetches = ceil_div(kChunkSteps, tiles);
  const int64_t chunks = ceil_div(weights.inputs, kChunk);
  const int64_t panels = chunks ? ceil_div(chunks, kMostDepth / kChunk) : 1;
  const int64_t share = ceil_div(chunks, panels), stride = weights.tile_code_bytes;
  int64_t n = 0;
  for (; n + kColumns <= round_up(outputs, kTile); n += kColumns) {
    const uint8_t* const codes = weights.codes_of(first_output + n);
    for (int64_t i = 0, first = 0; i < panels; ++i, first += share) {
      const bool is_last = i == panels - 1;
      const Panel panel = {
          .codes = codes + first * kChunkBytes,
          .tile_stride = stride,
          .chunks = lesser(share, chunks - first),
          .scales = weights.scales + (first_output + n) / kTile * kR8TileScaleBytes,
          .is_first = i == 0,
          .is_last = is_last,
          .next = codes + (is_last ? kColumns / kTile * stride : (first + share) * kChunkBytes),
          .fetched = 0,
          .fetch_step = ceil_div(kChunkBytes, tiles * fetches),
          .fetches = fetches};
      multiply_panel<Width>(inputs, tiles, first * kChunk, panel, sums + n);
    }
  }
  if constexpr (kColumns > kTile) {
    if (n < outputs)
      multiply_columns<Width / 2>(inputs, weights, first_output + n, outputs - n, sums + n);
  }
}

void multiply(Inputs<uint8_t> inputs, const Weights& weights, int64_t first_output, int64_t outputs,
              float* sums, float*) {
  multiply_columns<kWidth>(inputs, weights, first_output, outputs, sums);
}

// A NaN or an infinity becomes the scale, and so reaches every output of the row.
void quantize(const float* from, int64_t count, uint8_t* row) {
  constexpr float kLeast = 1e-35f;     // whose inverse is still a float
  VecI largest = VecI(splat(kLeast));  // as integers, magnitudes keep their order, with NaN on top
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += kLanes) {
    const VecI magnitude = VecI(abs(load(from + i)));
    largest = magnitude > largest ? magnitude : largest;
  }
  const int32_t largest_bits = reduce_max(largest);
  const float scale = load_as<float>(&largest_bits) / 127;
  std::memcpy(row, &scale, sizeof scale);

  const Vec inverse = splat(1 / scale);
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += kLanes)
      store_bytes(row + kR8RowHeader + i, integer_of(load(from + i) * inverse + kRoundingShift));
  for (int64_t i = 0; i < count && kInputZero; i += 2 * kChunkSteps) {
    const uint64_t shifted = load_as<uint64_t>(row + kR8RowHeader + i) ^ 0x8080808080808080u;
    std::memcpy(row + kR8RowHeader + i, &shifted, sizeof shifted);
  }
}

// Reading takes about as long as four rows.
double time(int64_t rows, int64_t outputs) {
  return (rows + 4) * outputs * kDotTime / (4 * kLanes);
}

}  // namespace

extern const linear::R8Kernels r8_kernels = {{{kHeight, 96, kTile, kStrip, 0, time}, multiply},
                                             quantize};

}  // namespace cpuops::CPUOPS_ISA
