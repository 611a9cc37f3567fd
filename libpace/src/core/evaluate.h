// The one evaluator. A Table type says where the numbers are, and provides:
//
//   degree, order          of the stored polynomials, and of the derivative wanted
//   switches, *bounds      see rules.h
//   kMayBeNarrow           whether it can have a 16-bit format, or be fixed-point
//   format                 the dtype that steps are rounded to; read only if kMayBeNarrow
//   find(key, piece)       see lookup.h
//   subtract_origins(piece, t)
//   fetch(piece, index, slots)    a word of the derivative's coefficients
#pragma once

#include "core/horner.h"
#include "core/lookup.h"
#include "core/rules.h"

namespace pace {

template <class Table>
PACE_HD bool is_fixed_point(const Table& table) {
  return Table::kMayBeNarrow && table.switches.arithmetic == PACE_ARITHMETIC_FIXED;
}

// Each element's piece, and the t that its polynomial is in powers of.
template <class Table, class T, int N>
PACE_HD void locate(const Table& table, const T (&x)[N], int (&piece)[N], T (&t)[N]) {
  map_arguments(table.switches.mode, *table.bounds, x, t);
  if (is_fixed_point(table)) round_to_codes(table, t);
  T key[N];
  PACE_EACH(e, N) key[e] = t[e];
  // A reduced argument is positive, and so its own key.
  if (table.switches.is_unit() && table.switches.mode == Mode::kExtend)
    PACE_EACH(e, N) key[e] = hardware_key(t[e]);
  table.find(key, piece);
  if (table.switches.has_origins) table.subtract_origins(piece, t);
}

template <class Table, class T, int N>
PACE_HD void finish(const Table& table, const T (&x)[N], T (&y)[N]) {
  if (table.switches.mode == Mode::kExtend) return;
  undo_mapping(table.switches, *table.bounds, table.order, x, y);
  if (table.order == 0) override_values(table.switches, *table.bounds, x, y);
}

// Whether the caller needs the right result at infinite arguments.
enum class Infinities { kMatter, kIgnored };

template <Infinities kInfinities = Infinities::kMatter, class Table, class T, int N>
PACE_HD void evaluate_located(const Table& table, const T (&x)[N], const int (&piece)[N],
                              const T (&t)[N], T (&y)[N]) {
  horner(table, FusedStep{}, piece, t, y);
  if constexpr (kInfinities == Infinities::kMatter) {
    int any_infinite = 0;
    PACE_EACH(e, N) any_infinite |= is_infinite(t[e]);
    if (any_infinite) {
      PACE_EACH(e, N) {
        if (!is_infinite(t[e])) continue;
        T limit[1];
        horner(table, LimitStep{}, {piece[e]}, {t[e]}, limit);
        y[e] = limit[0];
      }
    }
  }
  finish(table, x, y);
}

// The dtype that a table rounds its input and its steps to.
template <class T, class Table>
PACE_HD pace_dtype format_in(const Table& table) {
  if constexpr (Table::kMayBeNarrow) return table.format;
  return kDtypeOf<T>;
}

// The hardware in a format narrower than T: its input, each step and its result are rounded.
template <class Table, class T, int N>
PACE_HD void evaluate_narrow_located(const Table& table, const T (&x)[N], const int (&piece)[N],
                                     const T (&t)[N], T (&y)[N]) {
  narrow_horner(table, piece, t, y);
  if (table.switches.mode == Mode::kExtend) return;
  finish(table, x, y);
  round_each(y, table.format, y);
}

// The rest of `evaluate`, for x that has been rounded to the table's format and located.
template <Infinities kInfinities = Infinities::kMatter, class Table, class T, int N>
PACE_HD void evaluate_rounded(const Table& table, const T (&x)[N], const int (&piece)[N],
                              const T (&t)[N], T (&y)[N]) {
  if constexpr (Table::kMayBeNarrow) {
    if (table.format != kDtypeOf<T> && table.order == 0)
      return evaluate_narrow_located(table, x, piece, t, y);
    if (is_fixed_point(table) && table.order == 0) {
      fixed_horner(table, piece, t, y);
      return finish(table, x, y);
    }
  }
  evaluate_located<kInfinities>(table, x, piece, t, y);
}

// y = table(x), not yet rounded to x's dtype. The hardware's derivative is that of the unrounded
// polynomial, at the rounded input.
template <Infinities kInfinities = Infinities::kMatter, class Table, class T, int N>
PACE_HD void evaluate(const Table& table, const T (&wide_x)[N], T (&y)[N]) {
  T x[N], t[N];
  int piece[N];
  PACE_EACH(e, N) x[e] = wide_x[e];
  if (format_in<T>(table) != kDtypeOf<T>) round_each(wide_x, format_in<T>(table), x);
  locate(table, x, piece, t);
  evaluate_rounded<kInfinities>(table, x, piece, t, y);
}

// y = table(x) and its derivative, from one lookup. It is for finite x and a table of order 0.
template <class Table, class T, int N>
PACE_HD void evaluate_with_slope(const Table& table, const T (&wide_x)[N], T (&y)[N],
                                 T (&slope)[N]) {
  T x[N], t[N];
  int piece[N];
  round_each(wide_x, format_in<T>(table), x);
  locate(table, x, piece, t);
  horner_with_slope(table, piece, t, y, slope);
  if (table.switches.mode != Mode::kExtend)
    undo_mapping(table.switches, *table.bounds, 1, x, slope);
  if constexpr (Table::kMayBeNarrow) {
    if (table.format != kDtypeOf<T>) return evaluate_narrow_located(table, x, piece, t, y);
    if (is_fixed_point(table)) fixed_horner(table, piece, t, y);
  }
  finish(table, x, y);
}

template <class Table, class T>
PACE_HD T evaluate_one(const Table& table, T x) {
  const T batch[1] = {x};
  T y[1];
  evaluate(table, batch, y);
  return y[0];
}

// y *= gate, where a value (but not a derivative) is first rounded to x's dtype. A product of
// 16-bit numbers is then rounded through float, as the array libraries round it.
template <class T, int N>
PACE_HD void apply_gate(pace_dtype dtype, int order, const T (&gate)[N], T (&y)[N]) {
  if (order == 0 && dtype != kDtypeOf<T>) {
    PACE_EACH(e, N) y[e] = float(round_to(y[e], dtype)) * float(gate[e]);
  } else {
    PACE_EACH(e, N) y[e] *= gate[e];
  }
}

// The gradient for x of table(x) * gate, in place of the table's slope.
template <class T, int N>
PACE_HD void apply_gate_backward(const T (&gate)[N], const T (&grad)[N], T (&slope)[N]) {
  PACE_EACH(e, N) slope[e] = slope[e] * gate[e] * grad[e];
}

// The dtype that a table's Horner steps are rounded to.
template <class T>
PACE_HD pace_dtype format_of(const pace_table& table) {
  return table.arithmetic == PACE_ARITHMETIC_PACE ? table.coeffs_dtype : kDtypeOf<T>;
}

}  // namespace pace
