// The functions that the row operations make of their tables: see pace_role in pace.h.
#pragma once

#include "core/evaluate.h"

namespace pace {

// The dtype that a table rounds its input and its steps to.
template <class T, class Table>
PACE_HD pace_dtype format_in(const Table& table) {
  if constexpr (Table::kMayBeNarrow) return table.format;
  return kDtypeOf<T>;
}

// A hardware table's derivative is taken at the rounded input. Its value rounds the input itself.
template <class Table, class T, int N>
PACE_HD void round_for_derivative(const Table& table, T (&x)[N]) {
  const pace_dtype format = format_in<T>(table);
  if (format != kDtypeOf<T> && table.order > 0) PACE_EACH(e, N) x[e] = round_to(x[e], format);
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
  PACE_HD T unit() const { return reduced_ ? power_of_two<T>(-kLift) : T(1); }

  // Replaces each value by exp(value - greatest) / unit().
  template <int N>
  PACE_HD void operator()(T greatest, T (&values)[N]) const {
    T difference[N], t[N];
    PACE_EACH(e, N) t[e] = difference[e] = values[e] - greatest;
    if (reduced_) PACE_EACH(e, N) t[e] = reduce_exp(difference[e]).argument;
    round_for_derivative(pieces_, t);
    evaluate<Infinities::kIgnored>(pieces_, t, values);
    if (reduced_)
      PACE_EACH(e, N) values[e] *= power_of_two<T>(reduce_exp(difference[e]).exponent + kLift);
    PACE_EACH(e, N) values[e] = difference[e] < cutoff_ ? T(0) : values[e];
  }

 private:
  // Keeps the power of two a normal number, so that one product applies it.
  static constexpr int kLift = Ieee<T>::kBias / 2;

  Table pieces_;
  bool reduced_;
  T cutoff_;
};

// y = exp(x), from a SoftmaxExp or anything that is called like one.
template <class Exp, class T, int N>
PACE_HD void evaluate_exp_role(const Exp& exp, T unit, const T (&x)[N], T (&y)[N]) {
  PACE_EACH(e, N) y[e] = smaller(x[e], T(0));
  exp(T(0), y);
  PACE_EACH(e, N) y[e] *= unit;
}

// The inputs that a reciprocal or rsqrt table takes as they are.
template <class T>
struct InputRange {
  T low, high;

  template <class Table>
  PACE_HD static InputRange of(const Table& table) {
    const bool reduced = table.switches.mode >= Mode::kExp;
    // The unit reduces any input to this range itself, so scaling only spares its format.
    if (reduced) return table.switches.hardware ? InputRange{1, 4} : InputRange{0, kInfinity<T>};
    const pace_dtype format = format_in<T>(table);
    return {larger(table.bounds->lowest, T(least_normal(format))),
            smaller(table.bounds->highest, T(greatest_finite(format)))};
  }

  PACE_HD bool misses(T x) const { return ((x < low) | (x > high)) & (x > 0) & (x < kInfinity<T>); }

  // The k for which x / 2^k is in the range, and as near 1 as the range allows: that is where a
  // narrow format has the most room. For a root k is even, unless the range is too short for that.
  PACE_HD int shift_for(T x, bool root) const {
    const bool even = root && high >= 4 * low;
    const T start = larger(low, smaller(T(1), high * (even ? T(0.25) : T(0.5))));
    const Reduced<T> from = reduce_binades<false>(x, false);
    const Reduced<T> to = reduce_binades<false>(start, false);
    const int shift = from.exponent - to.exponent - (from.argument < to.argument);
    return misses(x) ? shift & ~int(even) : 0;
  }
};

// y = reciprocal(x), or rsqrt(x) if `root`. evaluate_table(t, y) is the table's plain evaluation.
template <class Table, class T, int N, class Evaluate>
PACE_HD void evaluate_scaled(const Table& table, bool root, const T (&x)[N], T (&y)[N],
                             Evaluate evaluate_table) {
  const auto range = InputRange<T>::of(table);
  T t[N];
  int shift[N], any_missed = 0;
  PACE_EACH(e, N) {
    t[e] = x[e];
    shift[e] = 0;
    any_missed |= range.misses(x[e]);
  }
  if (any_missed) {
    PACE_EACH(e, N) {
      shift[e] = range.shift_for(x[e], root);
      t[e] = scale_by_power_of_two(x[e], -shift[e]);
    }
  }
  round_for_derivative(table, t);
  evaluate_table(t, y);
  if (!any_missed) return;
  PACE_EACH(e, N) {
    const int halves = -shift[e] * ((root ? 1 : 2) + 2 * table.order);
    y[e] = scale_by_power_of_two(y[e] * (halves & 1 ? T(0x1.6a09e667f3bcdp0) : T(1)), halves >> 1);
  }
}

template <class Table, class T>
PACE_HD T evaluate_scaled_one(const Table& table, bool root, T x) {
  const T batch[1] = {x};
  T y[1];
  evaluate_scaled(table, root, batch, y, [&](const auto& t, auto& at) { evaluate(table, t, at); });
  return y[0];
}

// One element in any role, for the paths where speed does not matter.
template <class Table, class T>
PACE_HD T evaluate_in_role(const Table& table, pace_role role, T x) {
  if (role == PACE_ROLE_NONE) return evaluate_one(table, x);
  if (role != PACE_ROLE_EXP) return evaluate_scaled_one(table, role == PACE_ROLE_RSQRT, x);
  const SoftmaxExp<Table, T> exp(table);
  const T batch[1] = {x};
  T y[1];
  evaluate_exp_role(exp, exp.unit(), batch, y);
  return y[0];
}

}  // namespace pace
