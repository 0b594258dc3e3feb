// One block of int8 activations times one block of codes, for every format.
//
// The integer sums are exact, and the float steps are the same for any tile and any source of the
// codes. So a row's bits do not depend on the rows around it.
#pragma once

#include "kernels/linear/decoder.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// How the dot products of a span are cut up, so that none overflows.
template <Coding C>
struct Dots {
  // Where sums are int16, two 8-bit products could saturate, so each nibble has its own pass.
  static constexpr int kDigits = kDotIsNarrow && C.largest > 127 ? 2 : 1;
  static constexpr bool kIsSigned = kDotIsSigned && C.largest > 127;
  static constexpr int kOffset = kIsSigned ? 0 : C.offset;
  static constexpr int kSteps = C.span < kGroup ? C.span / 4 : kGroupSteps;
  static constexpr int kSafeSteps = 32767 / (2 * 127 * (kDigits == 2 ? 15 : C.largest));
  static constexpr int kRunSteps = kDotIsNarrow && kSafeSteps < kSteps ? kSafeSteps : kSteps;
  static constexpr int kRuns = kDigits * kSteps / kRunSteps;

  // What `dot4` takes of a step's codes.
  template <class Words>
  CPUOPS_INLINE Words operand(Words codes, int digit) {
    if constexpr (kDigits == 2) return codes >> 4 * digit & 0x0f0f0f0fu;
    return kIsSigned ? codes ^ 0x80808080u : codes;
  }
};

// One block of Width vectors of outputs, decoded.
template <int Width>
struct Panel {
  int groups;
  Vec scales[kBlock / kLeastSpan][Width], minimums[kBlock / kLeastSpan][Width];
  VecU codes[kGroups * kGroupSteps * 2][Width];
};

// Minus the sum of a span's activations, as a `dot_seed`.
template <Coding C>
CPUOPS_INLINE VecU seed_of(const QuantizedBlock& row, int group, int half) {
  // Held as vectors, or the compiler does their arithmetic on scalars and broadcasts from those.
  const auto held = [](uint32_t seed) { return in_register(splat_bits(seed)); };
  if constexpr (C.span >= kGroup) return held(row.seeds[group]);
  const VecU first = held(row.half_seeds[group]);
  return half == 0 ? first : held(row.seeds[group]) - first;
}

// totals = Σ (code − offset)·activation over a span.
template <Coding C, int Height, int Width, class Codes>
CPUOPS_INLINE void dot_span(const QuantizedBlock* rows, int group, int half, const Codes& codes,
                            VecI (&totals)[Height][Width]) {
  using D = Dots<C>;
  CPUOPS_UNROLL
  for (int run = 0; run < D::kRuns; ++run) {
    const int digit = run * D::kRunSteps / D::kSteps;
    const int first_step = half * D::kSteps + run * D::kRunSteps % D::kSteps;
    if (digit > 0) rows = unknown(rows);  // or the first pass spills its broadcasts for this one
    VecU dots[Height][Width];
    CPUOPS_UNROLL
    for (int r = 0; r < Height; ++r) {
      // The offset's share costs nothing as the start of a lone run. Several leave it no room.
      const VecU seed = seed_of<C>(rows[r], group, half);
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) {
        dots[r][v] = D::kRuns == 1 ? seed * D::kOffset : VecU{};
        if (run == 0) totals[r][v] = D::kRuns == 1 ? VecI{} : dot_total(seed) * D::kOffset;
      }
    }
    CPUOPS_UNROLL
    for (int i = 0; i < D::kRunSteps; ++i) {
      const int step = first_step + i;
      VecU weights[Width];
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) weights[v] = in_register(codes.at(digit, step, v));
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
      CPUOPS_UNROLL
      for (int v = 0; v < Width; ++v) totals[r][v] += dot_total(dots[r][v]) * (digit ? 16 : 1);
    }
  }
}

// sums[Height, Width vectors] += one block of `rows` times one block of weights.
template <Coding C, int Height, int Width, class Codes>
CPUOPS_INLINE void multiply_block(const QuantizedBlock* rows, Codes codes,
                                  const Panel<Width>& panel, float* sums) {
  constexpr int kHalves = kGroupSteps / Dots<C>::kSteps;
  // A scale that covers the whole block is applied once, at its end.
  constexpr bool kScalesLast = C.span == kBlock;
  const int groups = kScalesLast ? kGroups : panel.groups;
  Vec block_sums[Height][Width] = {};
  _Pragma("GCC unroll 1") for (int group = 0; group < groups; ++group) {
    CPUOPS_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      VecI totals[Height][Width];
      dot_span<C>(rows, group, half, codes, totals);
      const int span = group * kHalves + half;
      CPUOPS_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Vec row_scale = splat(rows[r].scales[group]);
        const Vec row_sum = kHalves == 1 ? splat(rows[r].sums[group])
                                         : -to_float(dot_total(seed_of<C>(rows[r], group, half)));
        CPUOPS_UNROLL
        for (int v = 0; v < Width; ++v) {
          Vec term = to_float(totals[r][v]);
          if constexpr (C.has_minimum) {
            term = fma(term, panel.scales[span][v], row_sum * panel.minimums[span][v]);
          } else if constexpr (!kScalesLast) {
            term *= panel.scales[span][v];
          }
          block_sums[r][v] = fma(term, row_scale, block_sums[r][v]);
        }
      }
    }
    codes.next_group();
  }
  CPUOPS_UNROLL
  for (int r = 0; r < Height; ++r) {
    CPUOPS_UNROLL
    for (int v = 0; v < Width; ++v) {
      float* const sum = sums + r * kStrip + v * kLanes;
      store(sum, kScalesLast ? fma(block_sums[r][v], panel.scales[0][v], load(sum))
                             : block_sums[r][v] + load(sum));
    }
  }
}

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
