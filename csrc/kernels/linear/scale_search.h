// The search for the scales of a span: the 16 or 32 weights that share them.
//
// Note [Scale search]
// The obvious scale puts a span's extremes on the outermost levels. One a little off that clips
// them, or wastes a level, but may put the other weights much nearer to theirs. No formula tells
// which, so the scales around the obvious one are tried. Only values that the format can store are
// tried, and each is judged by the squared error that it really leaves, so no later rounding of a
// scale spoils the choice.
//
// Each lane has a span of its own row. So nothing is summed across lanes, and without `fma` every
// instruction set writes the same bytes.
#pragma once

#include "kernels/linear/formats/iq4_nl.h"
#include "kernels/linear/rounding.h"

namespace cpuops::CPUOPS_ISA {
namespace {

// Zero where it would overflow. Such a scale is zero in fp16.
CPUOPS_INLINE Vec inverse_of(Vec scale) {
  const Vec inverse = 1.0f / scale;
  return abs(inverse) < __builtin_inff() ? inverse : Vec{};
}

CPUOPS_INLINE Vec as_half(Vec x) {
  uint16_t halves[kLanes];
  store_float16(halves, x);
  return load_float16(halves);
}

// Every integer between two. A code counts from the lowest.
struct EvenLevels {
  float lowest, highest;

  Vec nearest(Vec steps) const { return rounded(clamp(steps, lowest, highest)); }
  VecI code(Vec steps) const { return truncated(nearest(steps) - lowest); }
};

struct UnevenLevels {
  Vec nearest(Vec steps) const {
    return pick(steps, [](int code) { return IQ4_NL::kLevels[code]; });
  }
  VecI code(Vec steps) const {
    return truncated(pick(steps, [](int code) { return code; }));
  }

  template <class Value>
  CPUOPS_INLINE Vec pick(Vec steps, Value value_of) {
    Vec found = splat(value_of(0));
    CPUOPS_UNROLL
    for (int code = 1; code < 16; ++code) {
      const float border = (IQ4_NL::kLevels[code - 1] + IQ4_NL::kLevels[code]) / 2.0f;
      found = steps > border ? splat(value_of(code)) : found;
    }
    return found;
  }
};

struct Extremes {
  Vec low, high;

  // The one that is farther from zero.
  Vec peak() const { return -low > high ? low : high; }
};

struct Span {
  const Vec* weights;
  int count;

  Extremes extremes() const {
    Extremes found = {weights[0], weights[0]};
    for (int i = 1; i < count; ++i)
      found = {at_most(found.low, weights[i]), at_least(found.high, weights[i])};
    return found;
  }

  template <class Levels>
  __attribute__((noinline)) Vec error(Levels levels, Vec scale, Vec minimum) const {
    const Vec inverse = inverse_of(scale);
    Vec sum = {};
    for (int i = 0; i < count; ++i) {
      const Vec above = weights[i] - minimum;
      const Vec miss = above - scale * levels.nearest(above * inverse);
      sum += miss * miss;
    }
    return sum;
  }

  template <class Levels>
  __attribute__((noinline)) void round(Levels levels, Vec scale, Vec minimum, VecI* codes) const {
    const Vec inverse = inverse_of(scale);
    for (int i = 0; i < count; ++i) codes[i] = levels.code((weights[i] - minimum) * inverse);
  }
};

// The best of the scales and minimums that it is given, which are multiples of `units`.
template <class Levels>
struct Search {
  Span span;
  Levels levels;
  Scale units = {splat(1), splat(1)};
  Scale best = {};
  Vec least_error = splat(__builtin_inff());

  void consider(Vec scale, Vec minimum = Vec{}) {
    const Vec error = span.error(levels, units.scale * scale, units.minimum * minimum);
    const VecI is_better = error < least_error;
    best = {is_better ? scale : best.scale, is_better ? minimum : best.minimum};
    least_error = is_better ? error : least_error;
  }

  void round(VecI* codes) const {
    span.round(levels, units.scale * best.scale, units.minimum * best.minimum, codes);
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
