// What happens around the polynomial: outside modes, range reduction, the hardware's exceptions.
#pragma once

#include "core/fixed_point.h"
#include "core/reduction.h"

namespace pace {

// pace_outside's values, then pace_reduction's: a table has at most one of the two.
enum class Mode : int32_t {
  kExtend,
  kClamp,
  kNan,
  kPeriodic,
  kZero,
  kExp,
  kReciprocal,
  kSqrt,
  kRsqrt
};

PACE_HD Mode mode_of(const pace_table& table) {
  return Mode(table.reduction ? int(Mode::kZero) + table.reduction : table.outside);
}

template <class T>
struct Bounds {
  T lowest, highest;  // x between these is inside; for the hardware, its domain
  T first, last;      // where x outside goes: to them if clamped, between them if periodic
  T eps, eps_const;   // the hardware's
  double start, period;
  FixedPoint<T> fixed;
};

// Kept apart from Bounds because every element consults it, so it lives in registers.
struct Switches {
  Mode mode;
  bool has_origins;
  uint8_t arithmetic;  // a pace_arithmetic

  PACE_HD bool is_wide() const { return arithmetic == PACE_ARITHMETIC_WIDE; }
  PACE_HD bool is_unit() const { return arithmetic == PACE_ARITHMETIC_PACE; }
};

// An outer point in x's dtype, unless it overflows there.
template <class T>
PACE_HD T seen_from(double point, pace_dtype x_dtype, T exact_bound) {
  const T rounded = T(round_to(point, x_dtype));
  return is_infinite(rounded) ? exact_bound : rounded;
}

template <class T>
PACE_HD Bounds<T> make_bounds(const pace_table& table, double a, double b, pace_dtype x_dtype) {
  const T above_a = round_upward<T>(a), below_b = round_downward<T>(b);
  Bounds<T> bounds{smaller(above_a, seen_from(a, x_dtype, above_a)),
                   larger(below_b, seen_from(b, x_dtype, below_b)),
                   T(a),
                   T(b),
                   T(table.eps),
                   T(table.eps_const),
                   a,
                   b - a,
                   FixedPoint<T>::of(table)};
  if (table.outside == PACE_OUTSIDE_PERIODIC) {
    bounds.highest = bounds.last = round_downward<T>(nextafter(b, -kInfinity<double>));
  }
  return bounds;
}

template <class T>
PACE_HD bool is_outside(const Bounds<T>& bounds, T x) {
  return (x < bounds.lowest) | (x > bounds.highest);
}

// The argument at which the pieces are looked up and evaluated.
template <class T, int N>
PACE_HD void map_arguments(Mode mode, const Bounds<T>& stored, const T (&x)[N], T (&t)[N]) {
  PACE_EACH(e, N) t[e] = x[e];
  if (mode == Mode::kExtend) return;
  const Bounds<T> bounds = stored;
  if (mode == Mode::kNan) {
    PACE_EACH(e, N) t[e] = is_outside(bounds, x[e]) ? kNan<T> : x[e];
  } else if (mode == Mode::kExp) {
    PACE_EACH(e, N) t[e] = reduce_exp(clamp_for_exp(x[e])).argument;
  } else if (mode == Mode::kClamp || mode == Mode::kZero) {
    PACE_EACH(e, N) {
      t[e] = x[e] < bounds.lowest ? bounds.first : (x[e] > bounds.highest ? bounds.last : x[e]);
    }
  } else if (mode == Mode::kPeriodic) {
#ifndef __CUDA_ARCH__
    // Without branches or calls, which nearly always suffices.
    int unsettled = 0;
    PACE_EACH(e, N) {
      const double rest = quick_remainder(x[e] - bounds.start, bounds.period);
      const T wrapped = smaller(T(bounds.start + rest), bounds.last);
      t[e] = is_outside(bounds, x[e]) ? wrapped : x[e];
      unsettled |= is_outside(bounds, x[e]) & !is_within_period(rest, bounds.period);
    }
    if (!unsettled) return;
#endif
    PACE_EACH(e, N) {
      if (!is_outside(bounds, x[e])) continue;
      t[e] = smaller(T(reduce_period(x[e], bounds.start, bounds.period)), bounds.last);
    }
  } else if (mode > Mode::kExp) {
    by_size(true, x, [&](auto ordinary) {
      PACE_EACH(e, N)
      t[e] = reduce_binades<ordinary.value>(x[e], mode != Mode::kReciprocal).argument;
    });
  }
}

// Turns y, the polynomial's derivative of this order at the mapped argument, into the table's at
// x. It is linear in y, so it also weighs the terms of a coefficient gradient.
template <class T, int N>
PACE_HD void undo_mapping(Switches switches, const Bounds<T>& stored, int order, const T (&x)[N],
                          T (&y)[N]) {
  const Mode mode = switches.mode;
  if (mode == Mode::kZero || (mode == Mode::kClamp && order > 0)) {
    const Bounds<T> bounds = stored;
    PACE_EACH(e, N) y[e] = is_outside(bounds, x[e]) ? T(0) : y[e];
  } else if (mode == Mode::kExp) {
    PACE_EACH(e, N) {
      const T scaled = scale_by_power_of_two(y[e], reduce_exp(clamp_for_exp(x[e])).exponent);
      y[e] = x[e] < ExpConstants<T>::kLeast ? T(0) : scaled;
    }
  } else if (mode > Mode::kExp) {
    // The result goes as |x|^(halves / 2).
    const bool root = mode != Mode::kReciprocal;
    const int halves = (mode == Mode::kSqrt ? 1 : (root ? -1 : -2)) - 2 * order;
    const auto sign_to_copy = bits_of(order % 2 == 0 ? T(-0.0) : T(0));
    const T least_defined = root && !switches.is_unit() ? T(0) : -kInfinity<T>;
    by_size(order <= 1, x, [&](auto ordinary) {
      PACE_EACH(e, N) {
        const int exponent = reduce_binades<ordinary.value>(x[e], root).exponent * halves >> 1;
        const T scaled = scale_by_power_of_two<ordinary.value>(y[e], exponent);
        const T with_its_sign = bit_cast<T>(bits_of(scaled) ^ (bits_of(x[e]) & sign_to_copy));
        y[e] = x[e] < least_defined ? kNan<T> : with_its_sign;
      }
    });
    if (const T eps = stored.eps; eps > 0)
      PACE_EACH(e, N) y[e] = magnitude(x[e]) < eps ? T(0) : y[e];
  }
}

// The values that do not come from the polynomial.
template <class T, int N>
PACE_HD void override_values(Switches switches, const Bounds<T>& bounds, const T (&x)[N],
                             T (&y)[N]) {
  if (switches.mode == Mode::kExp) {
    // The table's own error must not decide where exp overflows.
    PACE_EACH(e, N) {
      y[e] = x[e] > ExpConstants<T>::kGreatest ? kInfinity<T> : smaller(y[e], Ieee<T>::kMax);
    }
  } else if (switches.is_unit() && switches.mode > Mode::kExp) {
    const T eps = bounds.eps, eps_const = bounds.eps_const;
    PACE_EACH(e, N) y[e] = magnitude(x[e]) < eps ? with_sign(eps_const, x[e]) : y[e];
  }
}

}  // namespace pace
