// exp, tanh and the normal distribution on float vectors. Each polynomial is a minimax fit of the
// relative error, lowest power first; the error quoted is the fit's, before float rounding.
#pragma once

#include "simd/vec.h"

namespace cpuops::CPUOPS_ISA {

template <int Terms>
CPUOPS_INLINE Vec polynomial(Vec x, const float (&coefficients)[Terms], float factor = 1) {
  Vec sum = splat(factor * coefficients[Terms - 1]);
  CPUOPS_UNROLL
  for (int i = Terms - 2; i >= 0; --i) sum = fma(sum, x, splat(factor * coefficients[i]));
  return sum;
}

// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
constexpr float kRoundingShift = 0x1.8p23f;
constexpr float kBiasedShift = kRoundingShift + 127;  // a float's exponent bias
constexpr float kLog2E = 1.44269504f;

CPUOPS_INLINE VecI integer_of(Vec shifted) {
  return VecI(VecU(shifted) - VecU(splat(kRoundingShift)));
}

// e^x as mantissa·power, so that a caller can fuse the product into its next step.
struct Exponential {
  Vec mantissa, power;
};

// Error 9e-8. The power is exactly 0 below -87.7 and infinite above 88.4.
CPUOPS_INLINE Exponential exp_parts(Vec x) {
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n·kLn2High is exact
  constexpr float kFit[] = {
      1, 0.999999702f, 0.499991477f, 0.166676372f, 0.0418980978f, 0.00829028338f};
  x = clamp(x, -88, 89);
  const Vec shifted = fma(x, splat(kLog2E), splat(kBiasedShift));
  const Vec n = shifted - kBiasedShift;
  const Vec remainder = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  return {polynomial(remainder, kFit), Vec(VecU(shifted) << 23)};
}

CPUOPS_INLINE Vec exp(Vec x) {
  const Exponential e = exp_parts(x);
  return e.mantissa * e.power;
}

// 2^x for x <= 0, in two thirds of `exp`'s multiplies. Error 9e-8; exactly 0 below -126.5.
CPUOPS_INLINE Vec exp2_of_negative(Vec x) {
  constexpr float kFit[] = {
      1, 0.693146974f, 0.240222412f, 0.0555073408f, 0.00967155154f, 0.00132646771f};
  x = at_least(x, splat(-127));
  const Vec shifted = x + kBiasedShift;
  return polynomial(x - (shifted - kBiasedShift), kFit) * Vec(VecU(shifted) << 23);
}

// 1 + e^-x, which callers fold into a division of their own.
CPUOPS_INLINE Vec inverse_sigmoid(Vec x) {
  const Exponential e = exp_parts(-x);
  return fma(e.mantissa, e.power, splat(1));
}

CPUOPS_INLINE Vec sigmoid(Vec x) { return 1.0f / inverse_sigmoid(x); }

struct Fraction {
  Vec numerator, denominator;
};

// Beyond this, tanh is 1 to within a float's precision.
constexpr float kTanhSaturation = 8.5f;

// tanh(x)/x for |x| <= kTanhSaturation, error 1e-8. Unlike forms built on exp, it loses nothing
// near zero. The denominator stays under 20, so it can multiply e^85 without overflow.
CPUOPS_INLINE Fraction tanh_over_x(Vec x) {
  constexpr float kAbove[] = {1, 0.134158596f, 0.00353707909f, 2.12993946e-05f, 1.43330396e-08f};
  constexpr float kBelow[] = {1, 0.467491865f, 0.026034493f, 0.00033537735f, 8.17189459e-07f};
  const Vec square = x * x;
  return {polynomial(square, kAbove, 1.0f / 16), polynomial(square, kBelow, 1.0f / 16)};
}

struct Normal {
  Vec cdf, density;
};

// The standard normal distribution; its cdf is (1 + erf(x/√2))/2. The tail is e^(-x²/2)·t·P(t - 1)
// with t = 1/(1 + 0.3|x|), error 1.3e-7, so negative x suffers no cancellation.
CPUOPS_INLINE Normal standard_normal(Vec x) {
  constexpr float kInverseRootTwoPi = 0.398942280f;
  constexpr float kFit[] = {0.5f,          0.829806566f,  0.618192434f, 0.0821347907f,
                            -0.130675882f, 0.0134197092f, 0.093469657f, 0.0359990448f};
  const Vec t = 1.0f / fma(abs(x), splat(0.3f), splat(1));
  const Vec bell = exp(-0.5f * x * x);
  const Vec tail = bell * t * polynomial(t - 1.0f, kFit);
  return {x > 0.0f ? 1.0f - tail : tail, bell * kInverseRootTwoPi};
}

}  // namespace cpuops::CPUOPS_ISA
