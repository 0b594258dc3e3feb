// R8's product on many rows, where the CPU multiplies bytes only in pairs.
//
// Note [Short sums]
// Widening each step's products to int32 takes as many multiplies as the products themselves. So
// the four steps of a chunk are summed in int16 first, from a seed that takes out the inputs' zero.
// That may wrap on the way, and is exact if the sum of those 8 products fits. It does if the
// lengths of the 8 inputs and the 8 codes multiply to under 2^15 (Cauchy-Schwarz), which holds in
// about 19 of 20 runs of a trained model. The other runs widen each step, so the sums are the same
// either way.
//
// A run's bound is at least a quarter of the largest such length's square.
#pragma once

#include <utility>

#include "kernels/linear/r8_panel.h"

#ifdef CPUOPS_SHORT_SUMS
namespace cpuops::CPUOPS_ISA {
namespace {

using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr int kShortWidth = 2 * kTile / kLanes;  // each row reads the panel, so it must stay in L1
constexpr int64_t kLeastShortRows = 16;          // which repay a panel's survey
constexpr uint32_t kMostBoundProduct = 32767 * 32767 / 16;

// Each half is at least the sum of its two bytes' squares: -128 gives more.
CPUOPS_INLINE VecU squares(VecU bytes) {
  const Octets x = Octets(bytes), negated = -x;
  const VecU magnitudes = VecU(x < negated ? x : negated);
  return dot4(VecU{}, magnitudes, magnitudes);
}

CPUOPS_INLINE VecU add_halves(VecU a, VecU b) { return in_register(VecU(Halves(a) + Halves(b))); }

CPUOPS_INLINE VecU greater_halves(VecU a, VecU b) {
  const Halves x = Halves(a), y = Halves(b);
  return VecU(x > y ? x : y);
}

CPUOPS_INLINE uint16_t greatest_half(VecU x) {
  return reduce_max(VecI(greater_halves(x, x << 16) >> 16));
}

template <int... Lane>
CPUOPS_INLINE VecU mean_of_four_lanes(VecU x, std::integer_sequence<int, Lane...>) {
  x = mean_of_halves(x, VecU{x[Lane ^ 1]...});
  return mean_of_halves(x, VecU{x[Lane ^ 2]...});
}

CPUOPS_INLINE void write_bounds(R8Rows row, int64_t count) {
  if (count % sizeof(VecU)) std::memset(row.values + count, kInputZero, kGroup);
  for (int64_t first = 0; first < count; first += kRun) {
    VecU bounds = {};
    for (int64_t i = first; i < lesser(first + kRun, count); i += sizeof(VecU)) {
      const VecU steps = squares(load_as<VecU>(row.values + i) ^ 0x80808080);
      bounds = greater_halves(bounds,
                              mean_of_four_lanes(steps, std::make_integer_sequence<int, kLanes>()));
    }
    const uint16_t bound = greatest_half(bounds);
    std::memcpy(row.bound_of(first / kRun), &bound, sizeof bound);
  }
}

// What all the rows need to know of a panel's codes in one run.
template <int Width>
struct Survey {
  VecI zero_dots[Width];  // which the seeds take out, and `finish_tile` expects
  int64_t chunks;
  uint32_t bound;

  CPUOPS_INLINE_MEMBER void take(const uint8_t* codes, int64_t tile_stride, VecU (*seeds)[Width]) {
    VecU bounds = {}, totals[Width] = {};
    _Pragma("GCC unroll 1") for (int64_t c = 0; c < chunks; ++c, codes += kChunkBytes) {
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        VecU sums = {}, sizes[kChunkSteps];
        CPUOPS_UNROLL
        for (int step = 0; step < kChunkSteps; ++step) {
          const VecU weights = in_register(codes_at(codes, step, v, tile_stride));
          sums = dot4(sums, splat_bits(0x01010101), weights);
          sizes[step] = squares(weights);
        }
        seeds[c][v] = VecU(Halves(sums) * uint16_t(-128));
        totals[v] = add_halves(totals[v], sums);
        bounds = greater_halves(bounds, mean_of_halves(mean_of_halves(sizes[0], sizes[1]),
                                                       mean_of_halves(sizes[2], sizes[3])));
      }
    }
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) zero_dots[v] = dot_total(totals[v]) * 128;
    bound = greatest_half(bounds);
  }
};

// One row on its way along a panel.
template <int Width>
struct Cursor {
  const uint8_t *values, *codes;
  const VecU (*seeds)[Width];
  int64_t tile_stride;

  template <bool IsShort>
  CPUOPS_INLINE_MEMBER void add(VecI (&dots)[Width], int64_t chunks) {
    _Pragma("GCC unroll 1") for (; chunks > 0; --chunks) {
      VecU x[kChunkSteps];
      CPUOPS_UNROLL
      for (int step = 0; step < kChunkSteps; ++step)
        x[step] = splat_bits(load_as<uint32_t>(values + 4 * step));
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        const auto w = [&](int step) { return codes_at(codes, step, v, tile_stride); };
        if constexpr (IsShort) {
          const VecU first = dot4(dot4((*seeds)[v], x[0], w(0)), x[1], w(1));
          const VecU second = dot4(dot4(VecU{}, x[2], w(2)), x[3], w(3));
          dots[v] = in_register(dots[v] + dot_total(add_halves(first, second)));
        } else {
          CPUOPS_UNROLL
          for (int step = 0; step < kChunkSteps; ++step)
            dots[v] = signed_dot4(dots[v], w(step), x[step]);
        }
      }
      values += kChunk, codes += kChunkBytes, ++seeds;
    }
  }
};

template <int Width>
__attribute__((noinline)) void multiply_in_short_sums(Band band, int64_t rows, Panel panel) {
  VecU seeds[kMostDepth / kChunk][Width];
  Survey<Width> surveys[kMostDepth / kRun + 1];  // a panel may begin inside a run
  int64_t runs = 0;
  for (int64_t c = 0; c < panel.chunks; c += surveys[runs++].chunks) {
    const int64_t passed = (panel.first_input + c * kChunk) % kRun;
    surveys[runs].chunks = lesser((kRun - passed) / kChunk, panel.chunks - c);
    surveys[runs].take(panel.codes + c * kChunkBytes, panel.tile_stride, seeds + c);
  }

  Fetcher fetcher(panel.chunks, rows * runs);
  for (; rows > 0; --rows, band = band.from(1)) {
    prefetch_results<1, Width>(band.from(2), panel);
    VecI dots[1][Width] = {};
    Cursor<Width> cursor = {band.x.values + panel.first_input, panel.codes, seeds,
                            panel.tile_stride};
    _Pragma("GCC unroll 1") for (int64_t run = 0; run < runs; ++run) {
      fetcher.take_turn<Width>(panel);
      const Survey<Width>& survey = surveys[run];
      const uint32_t bound = load_as<uint16_t>(band.x.bound_of(panel.first_input / kRun + run));
      if (bound * survey.bound > kMostBoundProduct) [[unlikely]] {
        cursor.template add<false>(dots[0], survey.chunks);
        continue;
      }
      cursor.template add<true>(dots[0], survey.chunks);
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) dots[0][v] += survey.zero_dots[v];
    }
    finish_tile(dots, band, panel);
  }
}

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
#endif
