// The integer datapath of PACE_ARITHMETIC_FIXED. It runs in floating point, which holds all of its
// numbers exactly, so that it shares the other arithmetics' lookup and coefficients.
//
// A "rounder" is a number beside which floats are one last place apart. Adding it and taking it
// away again rounds a small number to that place.
#pragma once

#include "core/horner.h"

namespace pace {

// The last place of the sum that holds the coefficient of this power is 2 to this exponent.
PACE_HD int sum_exponent(const pace_table& table, int power) {
  return (table.x_fraction - table.shift) * power - table.y_fraction - table.guard_bits;
}

template <class T>
struct FixedPoint {
  T x_rounder, y_rounder;
  T first_rounder, ratio;  // the first sum's, and the factor from each sum's to the next
  T tie_breaker;           // a quarter of the last sum's last place, which sends ties up
  T least, most;           // of y

  PACE_HD static FixedPoint of(const pace_table& table) {
    const T y_place = power_of_two<T>(-table.y_fraction);
    return {kRounder<T> * power_of_two<T>(-table.x_fraction),
            kRounder<T> * y_place,
            kRounder<T> * power_of_two<T>(sum_exponent(table, table.degree)),
            power_of_two<T>(table.shift - table.x_fraction),
            power_of_two<T>(sum_exponent(table, 0) - 2),
            T(table.y_least) * y_place,
            T(table.y_most) * y_place};
  }
};

// a * b + c rounded down, where c and the result are positive and within a factor of two.
template <class T>
PACE_HD T fused_downward(T a, T b, T c) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __fmaf_rd(a, b, c);
#endif
  const T nearest = fused(a, b, c);
  return step_outward(nearest, -int(fused(a, b, c - nearest) < 0));
}

// Saturates each x at the outer points, and rounds it to its code.
template <class Table, class T, int N>
PACE_HD void round_to_codes(const Table& table, T (&x)[N]) {
  const T first = table.bounds->first, last = table.bounds->last;
  const T rounder = table.bounds->fixed.x_rounder;
  PACE_EACH(e, N) x[e] = at_most(at_least(x[e], first), last) + rounder - rounder;
}

// Horner's rule with each product truncated, and the last sum rounded and saturated to y's format.
template <class Table, class T, int N>
PACE_HD void fixed_horner(const Table& table, const int (&piece)[N], const T (&t)[N], T (&y)[N]) {
  const FixedPoint<T>& fixed = table.bounds->fixed;
  const int padding = Word<T>::padding_for(table.degree);
  T rounder = fixed.first_rounder;
  PACE_EACH(e, N) y[e] = 0;
  PACE_NO_UNROLL
  for (int index = 0; index < Word<T>::count_for(table.degree); ++index) {
    T rounders[Word<T>::kSlots];
    PACE_EACH(s, Word<T>::kSlots) {
      rounders[s] = rounder;
      rounder *= index == 0 && s < padding ? T(1) : fixed.ratio;
    }
    Slots<T, N> slots;
    table.fetch(piece, index, slots);
    PACE_EACH(e, N) {
      PACE_EACH(s, Word<T>::kSlots)
      y[e] = fused_downward(y[e], t[e], slots[s][e] + rounders[s]) - rounders[s];
    }
  }
  PACE_EACH(e, N) {
    const T rounded = y[e] + fixed.tie_breaker + fixed.y_rounder - fixed.y_rounder;
    y[e] = at_most(at_least(rounded, fixed.least), fixed.most);
  }
}

}  // namespace pace
