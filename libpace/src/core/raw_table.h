// A table read straight from the caller's arrays, whose layout has been made PACE_STRIDED.
#pragma once

#include "core/evaluate.h"

namespace pace {

PACE_HD int column_count(const pace_table& table) {
  return table.column_use ? int(table.columns) : 1;
}

// Of one column.
inline int coeff_count(const pace_table& table) { return int(table.pieces) * (table.degree + 1); }

PACE_HD double point_of(const pace_table& table, int index) {
  const char* points = static_cast<const char*>(table.points);
  return load<double>(points + index * table.point_stride, table.points_dtype);
}

enum class PointFault { kNone, kNan, kInfinite, kDescending, kNoPeriod };

PACE_HD PointFault fault_of_point(const pace_table& table, int index) {
  const double point = point_of(table, index);
  if (is_nan(point)) return PointFault::kNan;
  if (index == 0) return PointFault::kNone;
  const double previous = point_of(table, index - 1);
  const bool zeros_descend =
      table.arithmetic == PACE_ARITHMETIC_PACE && bits_of(previous) == 0 && bits_of(point) < 0;
  if (point < previous || zeros_descend) return PointFault::kDescending;
  if (index < table.pieces) return is_infinite(point) ? PointFault::kInfinite : PointFault::kNone;
  const double period = point - point_of(table, 0);
  const bool has_period = period > 0 && !is_infinite(period);
  return table.outside == PACE_OUTSIDE_PERIODIC && !has_period ? PointFault::kNoPeriod
                                                               : PointFault::kNone;
}

template <class T>
struct Rules {
  Switches switches;
  Bounds<T> bounds;
  bool points_are_good;
};

// With bad points everything is outside and so NaN.
template <class T>
PACE_HD Rules<T> make_rules(const pace_table& table, pace_dtype x_dtype, bool points_are_good) {
  const bool has_domain = table.domain_low < table.domain_high;
  const double low = has_domain ? table.domain_low : point_of(table, 0);
  const double high = has_domain ? table.domain_high : point_of(table, int(table.pieces));
  Rules<T> rules{{mode_of(table), table.origins != nullptr, uint8_t(table.arithmetic)},
                 make_bounds<T>(table, low, high, x_dtype),
                 points_are_good};
  if (!points_are_good) {
    rules.switches.mode = Mode::kNan;
    rules.bounds.lowest = kInfinity<T>;
    rules.bounds.highest = -kInfinity<T>;
  }
  return rules;
}

template <class T>
PACE_HD T threshold_at(const pace_table& table, int index) {
  return threshold_of<T>(point_of(table, index + 1), table.arithmetic == PACE_ARITHMETIC_PACE);
}

template <class T>
PACE_HD T origin_of(const pace_table& table, int piece) {
  const pace_dtype dtype = arithmetic_dtype(table.coeffs_dtype, PACE_FLOAT32);
  return load<T>(static_cast<const char*>(table.origins) + piece * size_of(dtype), dtype);
}

template <class T>
PACE_HD Word<T> word_of(const pace_table& table, int order, int piece, int index, int column = 0) {
  const char* row = static_cast<const char*>(table.coeffs) + piece * table.piece_stride +
                    column * table.column_stride;
  return assemble_word<T>(table.degree, order, index, [&](int k) {
    return load<T>(row + k * table.power_stride, table.coeffs_dtype);
  });
}

template <class T>
struct RawTable {
  static constexpr bool kMayBeNarrow = true;
  const pace_table* table;
  int degree, order;
  Switches switches;
  const Bounds<T>* bounds;
  pace_dtype format;
  bool linear_scan;

  PACE_HD RawTable(const pace_table& source, const Rules<T>& rules, bool scan)
      : table(&source),
        degree(source.degree),
        order(source.derivative),
        switches(rules.switches),
        bounds(&rules.bounds),
        format(format_of<T>(source)),
        linear_scan(scan) {}

  template <int N>
  PACE_HD void find(const T (&key)[N], int (&piece)[N]) const {
    const int interior = int(table->pieces) - 1;
    PACE_EACH(e, N) {
      const auto passed = [&](int index) { return threshold_at<T>(*table, index) <= key[e]; };
      piece[e] = linear_scan ? 0 : count_leading(interior, passed);
      PACE_NO_UNROLL
      while (linear_scan && piece[e] < interior && passed(piece[e])) ++piece[e];
    }
  }

  template <int N>
  PACE_HD void subtract_origins(const int (&piece)[N], T (&t)[N]) const {
    PACE_EACH(e, N) t[e] -= origin_of<T>(*table, piece[e]);
  }

  template <int N>
  PACE_HD void fetch(const int (&piece)[N], int index, Slots<T, N>& slots) const {
    PACE_EACH(e, N) put_word<T, N>(word_of<T>(*table, order, piece[e], index), e, slots);
  }
};

}  // namespace pace
