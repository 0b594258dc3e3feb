// What the register tiles of R8's product work on, and how their sums become results.
#pragma once

#include "kernels/linear/linear.h"
#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {
namespace {

using namespace linear;

constexpr int64_t kMostDepth = 512;  // inputs whose weights stay in L1 while the rows pass
constexpr int kChunkSteps = 4;       // between prefetches
constexpr int64_t kChunk = 4 * kChunkSteps, kChunkBytes = kChunkSteps * kLineBytes;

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
  const uint8_t* next;
};

// Prefetches the next panel bit by bit, behind the arithmetic of this one.
struct Fetcher {
  int64_t fetches, step, fetched = 0;  // in a turn, bytes for each, and bytes so far

  // It gets through so many `chunks` in so many `turns`.
  CPUOPS_INLINE_MEMBER Fetcher(int64_t chunks, int64_t turns) {
    const int64_t lines = chunks * kChunkSteps;
    fetches = turns ? ceil_div(lines, turns) : 0;
    step = fetches ? ceil_div(lines * kLineBytes, turns * fetches) : 0;
  }

  template <int Width>
  CPUOPS_INLINE_MEMBER void take_turn(const Panel& panel) {
    _Pragma("GCC unroll 1") for (int64_t fetch = fetches; fetch > 0; --fetch, fetched += step) {
      CPUOPS_UNROLL
      for (int tile = 0; tile < Width * kLanes / kTile; ++tile)
        prefetch(panel.next, tile * panel.tile_stride + fetched);
    }
  }
};

// Where a vector of outputs lies among tiles that are `stride` bytes apart.
CPUOPS_INLINE int64_t offset_of(int v, int64_t stride) {
  return v * kLanes / kTile * stride + v * kLanes % kTile * 4;
}

CPUOPS_INLINE VecU codes_at(const uint8_t* chunk, int step, int v, int64_t tile_stride) {
  return load_as<VecU>(chunk + step * kLineBytes + offset_of(v, tile_stride));
}

// A store that misses the cache holds up all that follows it.
template <int Height, int Width>
CPUOPS_INLINE void prefetch_results(const Band& band, const Panel& panel) {
  if (!panel.is_last) return;
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int n = 0; n < Width * kLanes; n += kLineFloats) prefetch(band.from(r, n).results.data, 0);
  }
}

template <int Height, int Width>
CPUOPS_INLINE void finish_tile(const VecI (&dots)[Height][Width], const Band& band,
                               const Panel& panel) {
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

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
