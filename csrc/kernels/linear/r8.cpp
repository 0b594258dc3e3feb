// R8 weights times int8 activations, with one scale for each row of either. See Note [R8].
//
// The integer sums are exact, and they become floats at the same places for any tile. So a row's
// bits do not depend on the rows around it.
#include "kernels/linear/r8_panel.h"
#include "kernels/linear/r8_short_sums.h"
#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// A register tile holds its sums and a broadcast for each row, and the weights pass through. It is
// wide, since a broadcast takes an arithmetic slot on some CPUs.
constexpr int kWidth = 4;
constexpr int kHeight = kDotIsNarrow ? (kRegisters - 4) / 6 : (kRegisters - 1) / (kWidth + 1);

template <int Height, int Width>
CPUOPS_INLINE void multiply_tile(const Band& band, const Panel& panel, Fetcher& fetcher) {
  prefetch_results<Height, Width>(band, panel);
  VecI dots[Height][Width] = {};
  const uint8_t *codes = panel.codes, *values = band.x.values + panel.first_input;
  const int64_t stride = band.x.stride;
  _Pragma("GCC unroll 1") for (int64_t chunk = panel.chunks; chunk > 0; --chunk) {
    fetcher.take_turn<Width>(panel);
    CPUOPS_UNROLL
    for (int step = 0; step < kChunkSteps; ++step, codes += kLineBytes, values += 4) {
      VecU inputs[Height];
      CPUOPS_UNROLL
      for (int r = 0; r < Height; ++r)
        inputs[r] = splat_bits(load_as<uint32_t>(values + r * stride));
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        const VecU weights = in_register(codes_at(codes, 0, v, panel.tile_stride));
        CPUOPS_UNROLL
        for (int r = 0; r < Height; ++r) dots[r][v] = signed_dot4(dots[r][v], weights, inputs[r]);
      }
    }
  }
  finish_tile(dots, band, panel);
}

// Rows are cut into `tiles` of nearly equal height, since a low tile waits on its own sums.
template <int Width, int Height = kHeight>
__attribute__((noinline)) void multiply_tiles(Band band, int64_t rows, int64_t tiles, Panel panel,
                                              Fetcher fetcher) {
  for (; rows > tiles * (Height - 1); rows -= Height, --tiles, band = band.from(Height))
    multiply_tile<Height, Width>(band, panel, fetcher);
  if constexpr (Height > 1) {
    if (rows > 0) multiply_tiles<Width, Height - 1>(band, rows, tiles, panel, fetcher);
  }
}

// Calls body(the first output, the panel) for each panel of Width vectors, and then of fewer.
template <int Width, class Body>
CPUOPS_INLINE void for_each_panel(const Weights& weights, int64_t output, int64_t end, Body body) {
  constexpr int64_t kColumns = Width * kLanes;
  const int64_t chunks = ceil_div(weights.inputs, kChunk), stride = weights.tile_code_bytes;
  const int64_t panels = chunks ? ceil_div(chunks, kMostDepth / kChunk) : 1;
  const int64_t share = ceil_div(chunks, panels);
  for (; output + kColumns <= round_up(end, kTile); output += kColumns) {
    const uint8_t* const codes = weights.codes_of(output);
    for (int64_t i = 0, first = 0; i < panels; ++i, first += share) {
      const bool is_last = i == panels - 1;
      body.template operator()<Width>(
          output,
          {.codes = codes + first * kChunkBytes,
           .tile_stride = stride,
           .first_input = first * kChunk,
           .chunks = lesser(share, chunks - first),
           .scales = weights.r8_scale_of(output),
           .is_first = i == 0,
           .is_last = is_last,
           .next = codes + (is_last ? kColumns / kTile * stride : (first + share) * kChunkBytes)});
    }
  }
  if constexpr (kColumns > kTile) for_each_panel<Width / 2>(weights, output, end, body);
}

void multiply(R8Rows x, int64_t rows, const Weights& weights, int64_t first_output, int64_t outputs,
              float* sums, R8Results results) {
  const Band band = {x, sums, results};
  const int64_t end = first_output + outputs, tiles = ceil_div(rows, kHeight);
#ifdef CPUOPS_SHORT_SUMS
  if (rows >= kLeastShortRows) {
    return for_each_panel<kShortWidth>(
        weights, first_output, end, [&]<int Width>(int64_t output, const Panel& panel) {
          multiply_in_short_sums<Width>(band.from(0, output - first_output), rows, panel);
        });
  }
#endif
  const Fetcher fetcher(1, tiles);  // each tile takes a turn at each chunk
  for_each_panel<kWidth>(
      weights, first_output, end, [&]<int Width>(int64_t output, const Panel& panel) {
        multiply_tiles<Width>(band.from(0, output - first_output), rows, tiles, panel, fetcher);
      });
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
  for (int64_t first = 0; first < count; first += kGroup) {
    uint32_t shifted[kGroup];
    CPUOPS_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      const Vec lanes = fma(load(from + first + i), inverse, shift);
      std::memcpy(shifted + i, &lanes, sizeof lanes);
    }
    // The compiler packs a group in fewer shuffles than its vectors take one by one.
    _Pragma("GCC unroll 1") for (int i = 0; i < kGroup; ++i) to.values[first + i] = shifted[i];
  }
#ifdef CPUOPS_SHORT_SUMS
  write_bounds(to, count);
#endif
}

// Reading takes about as long as four rows.
double time(int64_t rows, int64_t outputs) {
  return (rows + 4) * outputs * kDotTime / (4 * kLanes);
}

}  // namespace

extern const linear::R8Kernels r8_kernels = {
    {kHeight, 96, kTile, kStrip, 0, time}, multiply, quantize};

}  // namespace cpuops::CPUOPS_ISA
