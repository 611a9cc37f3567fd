// The functions that the row operations make of their tables: see pace_role in pace.h.
#pragma once

#include "core/evaluate.h"

namespace pace {

// Whether a role changes more than the dtypes that the table takes.
PACE_HD bool is_row_role(pace_role role) {
  return role != PACE_ROLE_NONE && role != PACE_ROLE_ACTIVATION;
}

// An exp table as softmax uses it: on differences that are <= 0, and exactly 0 below a cutoff.
// That leaves nothing for the general rules to do.
template <class Table, class T>
class SoftmaxExp {
 public:
  PACE_HD explicit SoftmaxExp(const Table& table)
      : pieces_(table),
        reduced_(table.switches.mode == Mode::kExp),
        cutoff_(reduced_ ? ExpConstants<T>::kLeast
                         : larger(ExpConstants<T>::kLeast, table.bounds->lowest)) {
    pieces_.switches.mode = Mode::kExtend;
  }

  // The results must be multiplied by this, which a row does once for all its elements.
  PACE_HD T factor() const { return reduced_ ? power_of_two<T>(-kExpLift<T>) : T(1); }

  // Replaces each value by exp(value - greatest) / factor().
  template <int N>
  PACE_HD void operator()(T greatest, T (&values)[N]) const {
    T difference[N], t[N];
    reduce(greatest, values, difference, t);
    evaluate<Infinities::kIgnored>(pieces_, t, values);
    restore(difference, values);
  }

  // Replaces each value by exp(value - greatest) itself, and gives the derivatives too.
  template <int N>
  PACE_HD void with_slopes(T greatest, T (&values)[N], T (&slopes)[N]) const {
    T difference[N], t[N];
    reduce(greatest, values, difference, t);
    evaluate_with_slope(pieces_, t, values, slopes);
    restore(difference, values);
    restore(difference, slopes);
    PACE_EACH(e, N) {
      values[e] *= factor();
      slopes[e] *= factor();
    }
  }

 private:
  template <int N>
  PACE_HD void reduce(T greatest, const T (&x)[N], T (&difference)[N], T (&t)[N]) const {
    PACE_EACH(e, N) t[e] = difference[e] = x[e] - greatest;
    if (reduced_) PACE_EACH(e, N) t[e] = reduce_exp(difference[e]).argument;
  }

  template <int N>
  PACE_HD void restore(const T (&difference)[N], T (&y)[N]) const {
    if (reduced_)
      PACE_EACH(e, N) y[e] *= power_of_two<T>(reduce_exp(difference[e]).exponent + kExpLift<T>);
    PACE_EACH(e, N) y[e] = difference[e] < cutoff_ ? T(0) : y[e];
  }

  Table pieces_;
  bool reduced_;
  T cutoff_;
};

// y = exp(x), from a SoftmaxExp or anything that is called like one.
template <class Exp, class T, int N>
PACE_HD void evaluate_exp_role(const Exp& exp, T factor, const T (&x)[N], T (&y)[N]) {
  PACE_EACH(e, N) y[e] = smaller(x[e], T(0));
  exp(T(0), y);
  PACE_EACH(e, N) y[e] *= factor;
}

// Sums or variances, each divided by the power of two that brings it into the range of a
// reciprocal table, or of an rsqrt table if `root`.
template <class T, int N>
class ScaledInputs {
 public:
  template <class Table>
  PACE_HD ScaledInputs(const Table& table, bool root, const T (&x)[N]) : root_(root) {
    const pace_dtype format = format_in<T>(table);
    T low = larger(table.bounds->lowest, T(normal_range(format).least));
    T high = smaller(table.bounds->highest, T(normal_range(format).greatest));
    if (table.switches.mode >= Mode::kExp) {
      // The table takes any input. The hardware reduces it to [1, 4] too, but only after rounding.
      low = table.switches.is_unit() ? 1 : 0;
      high = table.switches.is_unit() ? 4 : kInfinity<T>;
    }
    const auto misses = [&](T at) {
      return ((at < low) | (at > high)) & (at > 0) & (at < kInfinity<T>);
    };
    PACE_EACH(e, N) {
      values[e] = x[e];
      shifts_[e] = 0;
      any_shifted_ |= misses(x[e]);
    }
    if (!any_shifted_) return;
    // Inputs land as near 1 as the range allows, where a narrow format has the most room. A root's
    // shift is even, unless the range is too short for that.
    const bool even = root && high >= 4 * low;
    const T start = larger(low, smaller(T(1), high * (even ? T(0.25) : T(0.5))));
    const Reduced<T> to = reduce_binades<false>(start, false);
    PACE_EACH(e, N) {
      const Reduced<T> from = reduce_binades<false>(x[e], false);
      const int shift = from.exponent - to.exponent - (from.argument < to.argument);
      shifts_[e] = misses(x[e]) ? shift & ~int(even) : 0;
      values[e] = scale_by_power_of_two(x[e], -shifts_[e]);
    }
  }

  // Turns the table's derivative of this order at `values` into the function's at x.
  PACE_HD void scale_back(int order, T (&y)[N]) const {
    if (!any_shifted_) return;
    constexpr T kRootOfTwo = T(0x1.6a09e667f3bcdp0);
    PACE_EACH(e, N) {
      const int halves = -shifts_[e] * ((root_ ? 1 : 2) + 2 * order);
      y[e] = scale_by_power_of_two(y[e] * (halves & 1 ? kRootOfTwo : T(1)), halves >> 1);
    }
  }

  T values[N];

 private:
  bool root_;
  int any_shifted_ = 0, shifts_[N];
};

// reciprocal(x), or rsqrt(x) if `root`.
template <class Table, class T>
PACE_HD T evaluate_scaled(const Table& table, bool root, T x) {
  const ScaledInputs<T, 1> inputs(table, root, {x});
  T y[1];
  evaluate(table, inputs.values, y);
  inputs.scale_back(table.order, y);
  return y[0];
}

template <class Table, class T, int N>
PACE_HD void evaluate_scaled_with_slope(const Table& table, bool root, const T (&x)[N], T (&y)[N],
                                        T (&slope)[N]) {
  const ScaledInputs<T, N> inputs(table, root, x);
  evaluate_with_slope(table, inputs.values, y, slope);
  inputs.scale_back(0, y);
  inputs.scale_back(1, slope);
}

// One element in any role, for the paths where speed does not matter.
template <class Table, class T>
PACE_HD T evaluate_in_role(const Table& table, pace_role role, T x) {
  if (!is_row_role(role)) return evaluate_one(table, x);
  if (role != PACE_ROLE_EXP) return evaluate_scaled(table, role == PACE_ROLE_RSQRT, x);
  const SoftmaxExp<Table, T> exp(table);
  T y[1];
  evaluate_exp_role(exp, exp.factor(), {x}, y);
  return y[0];
}

}  // namespace pace
