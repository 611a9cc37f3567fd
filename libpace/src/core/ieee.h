// Exact operations on the two arithmetic types, float and double.
#pragma once

#include <math.h>

#include <type_traits>

#include "core/portable.h"

namespace pace {

template <class T>
struct Ieee;

template <>
struct Ieee<float> {
  using Int = int32_t;
  static constexpr int kFractionBits = 23;
  static constexpr int kBias = 127;
  static constexpr float kMax = 0x1.fffffep127f;
};

template <>
struct Ieee<double> {
  using Int = int64_t;
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr double kMax = 0x1.fffffffffffffp1023;
};

template <class T>
constexpr T kInfinity = T(INFINITY);
template <class T>
constexpr T kNan = T(NAN);

// Adding this rounds a small number to an integer, which lands in the sum's low bits.
template <class T>
constexpr T kRounder = T(3) * T(int64_t{1} << (Ieee<T>::kFractionBits - 1));

PACE_HD float fused(float a, float b, float c) { return fmaf(a, b, c); }
PACE_HD double fused(double a, double b, double c) { return fma(a, b, c); }
PACE_HD float magnitude(float x) { return fabsf(x); }
PACE_HD double magnitude(double x) { return fabs(x); }
PACE_HD float with_sign(float x, float sign) { return copysignf(x, sign); }
PACE_HD double with_sign(double x, double sign) { return copysign(x, sign); }

template <class T>
PACE_HD typename Ieee<T>::Int bits_of(T x) {
  return bit_cast<typename Ieee<T>::Int>(x);
}

template <class T>
PACE_HD bool is_nan(T x) {
  return x != x;
}

template <class T>
PACE_HD bool is_infinite(T x) {
  return magnitude(x) == kInfinity<T>;
}

// The neighbour of finite x that is farther from zero, or with steps = -1 nearer.
template <class T>
PACE_HD T step_outward(T x, int steps = 1) {
  return bit_cast<T>(std::make_unsigned_t<typename Ieee<T>::Int>(bits_of(x)) + steps);
}

// The least T that is >= value.
template <class T>
PACE_HD T round_upward(double value) {
  const T nearest = T(value);
  return nearest < value ? step_outward(nearest, bits_of(nearest) < 0 ? -1 : 1) : nearest;
}

template <class T>
PACE_HD T round_downward(double value) {
  return -round_upward<T>(-value);
}

// Makes `nearest` the round-to-odd result, given what it lacks of the exact one. Rounding that
// again, to two or more bits fewer, equals rounding the exact value once.
template <class T>
PACE_HD T round_to_odd(T nearest, double lacking) {
  if (!(magnitude(lacking) > 0)) return nearest;
  const bool overshot = (lacking < 0) != (bits_of(nearest) < 0);
  return bit_cast<T>((bits_of(nearest) - overshot) | 1);
}

// 2^exponent, for the exponent of a normal number.
template <class T>
PACE_HD T power_of_two(int exponent) {
  using Bits = std::make_unsigned_t<typename Ieee<T>::Int>;
  return bit_cast<T>((Bits(exponent) + Ieee<T>::kBias) << Ieee<T>::kFractionBits);
}

// x * 2^exponent, rounded once if x is of ordinary size. With kNormal, 2^exponent is a normal
// number.
template <bool kNormal = false, class T>
PACE_HD T scale_by_power_of_two(T x, int exponent) {
  constexpr int kBias = Ieee<T>::kBias;
  if (kNormal) return x * power_of_two<T>(exponent);
  const int normal = clamp(exponent, 1 - kBias, kBias);
  return x * power_of_two<T>(clamp(exponent - normal, 1 - kBias, kBias)) * power_of_two<T>(normal);
}

// `larger` and `smaller` in one GPU instruction each. A NaN value stays, but a zero's sign may not.
template <class T>
PACE_HD T at_least(T value, T low) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(low));
    return value;
  }
#endif
  return larger(value, low);
}

template <class T>
PACE_HD T at_most(T value, T high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(high));
    return value;
  }
#endif
  return smaller(value, high);
}

}  // namespace pace
