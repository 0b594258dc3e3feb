// The scalar functions that activations are made of, each with its derivative.
#pragma once

#include "simd/math.h"

namespace cpuops::CPUOPS_ISA {
namespace {

struct Identity {
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return x; }
  CPUOPS_INLINE_MEMBER Vec slope(Vec) const { return splat(1); }
};

struct Sigmoid {
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return sigmoid(x); }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const { return sigmoid(x) * (1.0f - sigmoid(x)); }
};

struct Relu {
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return at_least(x, Vec{}); }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const { return x <= 0.0f ? Vec{} : splat(1); }
};

struct SquaredRelu {
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return Relu{}.value(x) * Relu{}.value(x); }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const { return 2.0f * Relu{}.value(x); }
};

struct Scaled {
  float factor;

  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return factor * x; }
  CPUOPS_INLINE_MEMBER Vec slope(Vec) const { return splat(factor); }
};

struct Shifted {
  float offset;

  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return x + offset; }
  CPUOPS_INLINE_MEMBER Vec slope(Vec) const { return splat(1); }
};

// curve(clamp(x, low, high))
template <class Curve>
struct Clamped {
  Curve curve;
  float low, high;

  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return curve.value(clamp(x, low, high)); }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const {
    return clamp(x, low, high) == x ? curve.slope(x) : Vec{};
  }
};

// x·sigmoid(inner(x))
template <class Inner>
struct SelfGated {
  Inner inner;

  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return x / inverse_sigmoid(inner.value(x)); }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const {
    const Vec gate = sigmoid(inner.value(x));
    return fma(x * (gate * (1.0f - gate)), inner.slope(x), gate);
  }
};

// (1 + tanh(y))/2 is sigmoid(2y), and y = √(2/π)·(x + 0.044715·x³).
struct TanhGeluInner {
  static constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const {
    return x * fma(x * x, splat(kCubic), splat(kLinear));
  }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const {
    x = clamp(x, -100, 100);  // the gate is flat out there, and 0·inf would be NaN
    return fma(x * x, splat(3 * kCubic), splat(kLinear));
  }
};

using Silu = SelfGated<Identity>;
using Swish = SelfGated<Scaled>;

struct TanhGelu : SelfGated<TanhGeluInner> {
  // From the smaller tail: 1 − tail rounds half as coarsely as 1 + e^-y does.
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const {
    const Vec tail = sigmoid(-abs(inner.value(x)));
    return x * (x > 0.0f ? 1.0f - tail : tail);
  }
};

struct Gelu {
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const { return x * standard_normal(x).cdf; }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const {
    const Normal normal = standard_normal(x);
    return fma(x, normal.density, normal.cdf);
  }
};

// cap·tanh(x/cap)
struct SoftCap {
  float saturation, inverse;

  explicit SoftCap(float cap) : saturation(cap * kTanhSaturation), inverse(1 / cap) {}

  CPUOPS_INLINE_MEMBER Fraction fraction(Vec x) const {
    x = clamp(x, -saturation, saturation);
    const Fraction ratio = tanh_over_x(x * inverse);
    return {x * ratio.numerator, ratio.denominator};
  }
  CPUOPS_INLINE_MEMBER Vec value(Vec x) const {
    const Fraction capped = fraction(x);
    return capped.numerator / capped.denominator;
  }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const {
    const Vec tanh = value(x) * inverse;
    return abs(x) >= saturation ? Vec{} : fma(-tanh, tanh, splat(1));
  }
};

// cap·tanh(x/cap)·sigmoid(x)
struct Situ {
  SoftCap cap;

  CPUOPS_INLINE_MEMBER Vec value(Vec x) const {
    const Fraction capped = cap.fraction(x);
    return capped.numerator / (capped.denominator * inverse_sigmoid(x));
  }
  CPUOPS_INLINE_MEMBER Vec slope(Vec x) const {
    const Vec gate = sigmoid(x);
    return gate * fma(cap.value(x), 1.0f - gate, cap.slope(x));
  }
};

}  // namespace
}  // namespace cpuops::CPUOPS_ISA
