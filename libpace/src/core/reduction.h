// Range reduction: x as a short argument and a power of two.
#pragma once

#include "core/ieee.h"

namespace pace {

template <class T>
struct Reduced {
  T argument;
  int exponent;
};

template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr float kLn2High = 0x1.62e430p-1f;
  static constexpr float kLn2Low = -0x1.05c610p-29f;
  static constexpr float kLeast = -0x1.9fe368p6f;    // below it, exp rounds to 0
  static constexpr float kGreatest = 0x1.62e42ep6f;  // above it, exp rounds to infinity
};

template <>
struct ExpConstants<double> {
  static constexpr double kLn2High = 0x1.62e42fefa39efp-1;
  static constexpr double kLn2Low = 0x1.abc9e3b39803fp-56;
  static constexpr double kLeast = -0x1.74910d52d3051p9;
  static constexpr double kGreatest = 0x1.62e42fefa39efp9;
};

// Softmax keeps its weights this many binades too large. Each weight's power of two is then a
// normal number, which one product applies.
template <class T>
constexpr int kExpLift = Ieee<T>::kBias / 2;

// x = argument + exponent * ln 2, for x within a few units of exp's finite range.
template <class T>
PACE_HD Reduced<T> reduce_exp(T x) {
  const T rounded = fused(x, T(0x1.71547652b82fep0), kRounder<T>);
  const T multiple = kRounder<T> - rounded;
  const T argument =
      fused(multiple, ExpConstants<T>::kLn2Low, fused(multiple, ExpConstants<T>::kLn2High, x));
  return {argument, int16_t(bits_of(rounded))};
}

template <class T>
PACE_HD T clamp_for_exp(T x) {
  return clamp(x, ExpConstants<T>::kLeast - 8, ExpConstants<T>::kGreatest + 8);
}

// Calls visit(ordinary) with a compile-time bool: whether every |x| is so far from zero and
// infinity that even its square is a normal number. That spares most of the work and changes no
// bit.
template <class T, int N, class Visit>
PACE_HD void by_size(bool may_be_ordinary, const T (&x)[N], Visit visit) {
  constexpr int kReach = Ieee<T>::kBias / 2 - 2;
  // Doubling the bits drops the sign. An |x| below the least wraps around to a great distance.
  using Bits = std::make_unsigned_t<typename Ieee<T>::Int>;
  const auto distance = [](T at) {
    return 2 * Bits(bits_of(at)) - 2 * Bits(bits_of(power_of_two<T>(-kReach)));
  };
  Bits furthest = 0;
  PACE_EACH(e, N) furthest = larger(furthest, distance(x[e]));
  const bool ordinary = may_be_ordinary && furthest <= distance(power_of_two<T>(kReach));
  ordinary ? visit(std::true_type{}) : visit(std::false_type{});
}

// |x| = argument * 2^exponent. The argument is in [1, 2), or for a root in [1, 4) with an even
// exponent. Zero and infinity get an argument of 1 and an exponent so far out that scaling by it,
// or by half of it, saturates.
template <bool kOrdinary, class T>
PACE_HD Reduced<T> reduce_binades(T x, bool root) {
  using Int = typename Ieee<T>::Int;
  constexpr int kFraction = Ieee<T>::kFractionBits, kBias = Ieee<T>::kBias;
  constexpr int kLift = kFraction / 2 * 2 + 2;  // even, and enough to make a subnormal normal
  const T size = magnitude(x);
  const bool subnormal = !kOrdinary && size < power_of_two<T>(1 - kBias);
  const Int above_one = bits_of(subnormal ? size * power_of_two<T>(kLift) : size) - bits_of(T(1));
  const Int rest = above_one & ((Int{root ? 2 : 1} << kFraction) - 1);
  const T argument = bit_cast<T>(bits_of(T(1)) + rest);
  const int exponent = int((above_one - rest) >> kFraction) - (subnormal ? kLift : 0);
  if (kOrdinary) return {argument, exponent};
  const bool extreme = (size == 0) | (size == kInfinity<T>);
  return {is_nan(x) ? x : (extreme ? T(1) : argument),
          extreme ? (size == 0 ? -4 * kBias : 4 * kBias) : exponent};
}

// The offset modulo the period, provided that the result is_within_period.
PACE_HD double quick_remainder(double offset, double period) {
  return fused(-floor(offset / period), period, offset);
}

PACE_HD bool is_within_period(double rest, double period) { return (rest >= 0) & (rest < period); }

// x modulo the period, in [start, start + period] and rounded only at the ends of the work.
PACE_OUT_OF_LINE double reduce_period(double x, double start, double period) {
  const double offset = x - start;
  double rest = quick_remainder(offset, period);
  if (!is_within_period(rest, period)) {
    rest = fmod(offset, period);
    if (rest < 0) rest += period;
  }
  return start + rest;
}

}  // namespace pace
