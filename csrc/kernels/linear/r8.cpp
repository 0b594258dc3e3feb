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

// Rows on their way through the tiles: their activations, their sums so far and their results.
struct Band {
  R8Rows x;
  float* sums;
  R8Results results;

  CPUOPS_INLINE_MEMBER Band from(int64_t row, int64_t output = 0) const {
    return {x.from(row),
            sums + row * kStrip + output,
            {results.bias + output, results.data + row * results.stride + output, results.stride}};
  }
};

// A stretch of the inputs, for Width vectors of outputs.
struct Panel {
  const uint8_t* codes;
  int64_t tile_stride, first_input, chunks;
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
CPUOPS_INLINE void multiply_tile(const Band& band, Panel& panel) {
  VecI dots[Height][Width] = {};
  const uint8_t *codes = panel.codes, *values = band.x.data + kLineBytes + panel.first_input;
  const int64_t stride = band.x.stride;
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

  // The activations' zero is not 0, so a sum starts from what that adds to it.
  Vec totals[Height][Width];
  CPUOPS_UNROLL
  for (int v = 0; v < Width; ++v) {
    const uint8_t* const code_sums = panel.scales + offset_of(v, kR8TileScaleBytes) + 4 * kTile;
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      totals[r][v] = to_float(dots[r][v]) + (panel.is_first ? load_as<Vec>(code_sums) * -kInputZero
                                                            : load(band.from(r, v * kLanes).sums));
    }
  }
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    const Vec row_scale = splat(load_as<float>(band.x.from(r).data));
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      const auto [_, sums, results] = band.from(r, v * kLanes);
      if (panel.is_last) {
        const Vec scale = load_as<Vec>(panel.scales + offset_of(v, kR8TileScaleBytes));
        store(results.data, fma(totals[r][v] * scale, row_scale, load(results.bias)));
      } else {
        store(sums, totals[r][v]);
      }
    }
  }
}

// Rows are cut into `tiles` of nearly equal height, since a low tile waits on its own sums.
template <int Width, int Height = kHeight>
__attribute__((noinline)) void multiply_panel(Band band, int64_t rows, int64_t tiles, Panel panel) {
  for (; rows > tiles * (Height - 1); rows -= Height, --tiles, band = band.from(Height))
    multiply_tile<Height, Width>(band, panel);
  if constexpr (Height > 1) {
    if (rows > 0) multiply_panel<Width, Height - 1>(band, rows, tiles, panel);
  }
}

template <int Width>
void multiply_columns(const Band& band, int64_t rows, const Weights& weights, int64_t first_output,
                      int64_t outputs) {
  constexpr int64_t kColumns = Width * kLanes, kChunk = 4 * kChunkSteps;
  const int64_t tiles = ceil_div(rows, kHeight), fetches = ceil_div(kChunkSteps, tiles);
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
          .first_input = first * kChunk,
          .chunks = lesser(share, chunks - first),
          .scales = weights.r8_scale_of(first_output + n),
          .is_first = i == 0,
          .is_last = is_last,
          .next = codes + (is_last ? kColumns / kTile * stride : (first + share) * kChunkBytes),
          .fetched = 0,
          .fetch_step = ceil_div(kChunkBytes, tiles * fetches),
          .fetches = fetches};
      multiply_panel<Width>(band.from(0, n), rows, tiles, panel);
    }
  }
  if constexpr (kColumns > kTile) {
    if (n < outputs)
      multiply_columns<Width / 2>(band.from(0, n), rows, weights, first_output + n, outputs - n);
  }
}

void multiply(R8Rows x, int64_t rows, const Weights& weights, int64_t first_output, int64_t outputs,
              float* sums, R8Results results) {
  multiply_columns<kWidth>({x, sums, results}, rows, weights, first_output, outputs);
}

// A NaN or an infinity becomes the scale, and so reaches every output of the row.
void quantize(const float* from, int64_t count, R8Rows to) {
  constexpr float kLeast = 1e-35f;     // whose inverse is still a float
  VecI largest = VecI(splat(kLeast));  // as integers, magnitudes keep their order, with NaN on top
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += kLanes) {
    const VecI magnitude = VecI(abs(load(from + i)));
    largest = magnitude > largest ? magnitude : largest;
  }
  const int32_t largest_bits = reduce_max(largest);
  const float scale = load_as<float>(&largest_bits) / 127;
  std::memcpy(to.data, &scale, sizeof scale);

  const Vec inverse = splat(1 / scale), shift = splat(kRoundingShift + kInputZero);
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += kLanes) {
    const VecU shifted = VecU(fma(load(from + i), inverse, shift));
    store_bytes(to.data + kLineBytes + i, VecI(shifted << 24) >> 24);
  }
}

// Reading takes about as long as four rows.
double time(int64_t rows, int64_t outputs) {
  return (rows + 4) * outputs * kDotTime / (4 * kLanes);
}

}  // namespace

extern const linear::R8Kernels r8_kernels = {
    {kHeight, 96, kTile, kStrip, 0, time}, multiply, quantize};

}  // namespace cpuops::CPUOPS_ISA
