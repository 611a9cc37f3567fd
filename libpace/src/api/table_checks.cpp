#include "api/table_checks.h"

#include <cinttypes>

#include "core/plan.h"
#include "core/roles.h"
#include "failure.h"

namespace pace {
namespace {

void require_enum(int32_t value, int32_t last, const char* name) {
  PACE_REQUIRE(value >= 0 && value <= last, "the table's %s is %d; expected a pace_%s value", name,
               value, name);
}

void require_limits(const pace_table& table) {
  PACE_REQUIRE(table.pieces >= 1 && table.pieces <= PACE_MAX_PIECES,
               "the table has %" PRId64 " pieces; the limit is 1 to %d", table.pieces,
               PACE_MAX_PIECES);
  PACE_REQUIRE(table.degree >= 0 && table.degree <= PACE_MAX_DEGREE,
               "the table has degree %d; the limit is 0 to %d", table.degree, PACE_MAX_DEGREE);
  PACE_REQUIRE(table.columns >= 0 && table.columns <= (table.column_use ? PACE_MAX_COEFFS : 0),
               "the table has %" PRId64 " columns; expected 0 to %d, and a column_use for them",
               table.columns, PACE_MAX_COEFFS);
  const int64_t count = int64_t{coeff_count(table)} * column_count(table);
  PACE_REQUIRE(count <= PACE_MAX_COEFFS, "the table has %" PRId64 " coefficients; the limit is %d",
               count, PACE_MAX_COEFFS);
  PACE_REQUIRE(table.derivative >= 0 && table.derivative <= PACE_MAX_DERIVATIVE,
               "a derivative of order %d was asked for; the limit is 0 to %d", table.derivative,
               PACE_MAX_DERIVATIVE);
}

void require_within(int value, int least, int most, const char* name) {
  PACE_REQUIRE(value >= least && value <= most, "the table's %s is %d; expected %d to %d", name,
               value, least, most);
}

void require_good_datapath(const pace_table& table) {
  if (table.arithmetic != PACE_ARITHMETIC_FIXED) {
    PACE_REQUIRE(!(table.x_fraction || table.y_fraction || table.guard_bits || table.shift ||
                   table.y_least || table.y_most),
                 "the table has fixed-point fields, but not PACE_ARITHMETIC_FIXED");
    return;
  }
  require_within(table.x_fraction, -32, 32, "x_fraction");
  require_within(table.y_fraction, -32, 32, "y_fraction");
  require_within(table.guard_bits, 0, 21, "guard_bits");
  require_within(table.shift, 0, 16, "shift");
  require_within(table.y_least, INT16_MIN, INT16_MAX, "y_least");
  require_within(table.y_most, table.y_least, INT16_MAX, "y_most");
  const int exponent = sum_exponent(table, table.degree);
  PACE_REQUIRE(clamp(exponent, -100, 100) == exponent,
               "the leading coefficient's last place is 2^%d; expected 2^-100 to 2^100", exponent);
  PACE_REQUIRE(table.reduction != PACE_REDUCE_EXP, "fixed point has no range reduction for exp");
  PACE_REQUIRE(table.reduction || table.outside == PACE_OUTSIDE_CLAMP,
               "a fixed-point table saturates x, so its outside mode must be clamp");
}

void require_consistent_modes(const pace_table& table) {
  PACE_REQUIRE(!table.reduction || !table.outside,
               "a range-reduced table covers the real line, so its outside mode must be extend");
  PACE_REQUIRE(!table.column_use || !(table.reduction || table.arithmetic || table.role),
               "a table with columns has no range reduction, hardware arithmetic or role");
  const bool has_domain = table.domain_low != 0 || table.domain_high != 0;
  PACE_REQUIRE(!has_domain || table.domain_low < table.domain_high,
               "the table's domain is (%g, %g); expected low < high", table.domain_low,
               table.domain_high);
  if (table.arithmetic != PACE_ARITHMETIC_PACE) {
    PACE_REQUIRE(!has_domain, "only a hardware table has a domain apart from its outer points");
    PACE_REQUIRE(table.eps == 0, "eps is %g, but only the hardware's arithmetic has one",
                 table.eps);
    return;
  }
  PACE_REQUIRE(table.coeffs_dtype != PACE_FLOAT64, "the hardware has no float64 tables");
  PACE_REQUIRE(!table.origins, "the hardware has no origins: it works in powers of x itself");
  PACE_REQUIRE(!table.outside, "the hardware always extends its end pieces");
  PACE_REQUIRE(table.reduction != PACE_REDUCE_EXP, "the hardware has no range reduction for exp");
}

}  // namespace

const char* role_name(pace_role role) {
  static const char* const names[] = {"itself", "exp", "reciprocal", "rsqrt", "an activation"};
  return names[role];
}

void require_serves(const pace_table& table, pace_role role) {
  PACE_REQUIRE(!table.column_use, "the table given as %s has columns", role_name(role));
  const pace_reduction own = role == PACE_ROLE_EXP          ? PACE_REDUCE_EXP
                             : role == PACE_ROLE_RECIPROCAL ? PACE_REDUCE_RECIPROCAL
                                                            : PACE_REDUCE_RSQRT;
  PACE_REQUIRE(!table.reduction || table.reduction == own,
               "the table given as %s is range-reduced for another function", role_name(role));
}

pace_table checked_fields(const pace_table* given) {
  PACE_REQUIRE(given, "the table is NULL");
  pace_table table = *given;
  require_limits(table);
  require_dtype(table.coeffs_dtype, "coeffs");
  require_dtype(table.points_dtype, "points");
  require_enum(table.layout, PACE_STRIDED, "layout");
  require_enum(table.outside, PACE_OUTSIDE_ZERO, "outside");
  require_enum(table.reduction, PACE_REDUCE_RSQRT, "reduction");
  require_enum(table.arithmetic, PACE_ARITHMETIC_FIXED, "arithmetic");
  require_enum(table.role, PACE_ROLE_ACTIVATION, "role");
  require_enum(table.column_use, PACE_ALONG_AXIS, "column_use");
  for (const uint64_t word : table.reserved)
    PACE_REQUIRE(word == 0, "the table's reserved fields are not 0: start from `= {0}`");
  require_consistent_modes(table);
  require_good_datapath(table);
  if (is_row_role(table.role)) require_serves(table, table.role);
  if (table.layout != PACE_STRIDED) {
    table.column_stride = size_of(table.coeffs_dtype);
    const int64_t size = table.column_stride * column_count(table);
    table.piece_stride = table.layout == PACE_AOS ? size * (table.degree + 1) : size;
    table.power_stride = table.layout == PACE_AOS ? size : size * table.pieces;
    table.point_stride = size_of(table.points_dtype);
    table.layout = PACE_STRIDED;
  }
  return table;
}

pace_table checked_table(const pace_table* given, pace_dtype x_dtype) {
  const pace_table table = checked_fields(given);
  require_dtype(x_dtype, "x");
  if (!table.plan) {
    PACE_REQUIRE(table.coeffs || !column_count(table), "the table's coeffs are NULL");
    PACE_REQUIRE(table.points, "the table's points are NULL");
    for (const int64_t stride :
         {table.piece_stride, table.power_stride, table.point_stride, table.column_stride}) {
      PACE_REQUIRE(clamp(stride, -(int64_t{1} << 42), int64_t{1} << 42) == stride,
                   "the table has a stride of %" PRId64 " bytes; the limit is 2^42", stride);
    }
    return table;
  }
  require_dtype(table.plan_dtype, "the plan");
  PACE_REQUIRE(table.plan_dtype == x_dtype,
               "the plan was prepared for %s; this call needs one for %s",
               name_of(table.plan_dtype), name_of(x_dtype));
  PACE_REQUIRE(uintptr_t(table.plan) % 16 == 0, "the plan is not 16-byte aligned");
  return table;
}

void require_accepts(const pace_table& table, pace_dtype x_dtype) {
  if (table.role == PACE_ROLE_ACTIVATION) return;
  if (table.role) {
    PACE_REQUIRE(x_dtype == arithmetic_dtype(x_dtype, table.coeffs_dtype),
                 "x has dtype %s, but a table in the role of %s takes %s", name_of(x_dtype),
                 role_name(table.role), name_of(arithmetic_dtype(x_dtype, table.coeffs_dtype)));
    return;
  }
  PACE_REQUIRE(table.arithmetic != PACE_ARITHMETIC_PACE || x_dtype == table.coeffs_dtype,
               "x has dtype %s, but this table follows the hardware in %s: convert x first",
               name_of(x_dtype), name_of(table.coeffs_dtype));
}

void require_good_points(const pace_table& table) {
  if (table.plan) return;
  for (int i = 0; i <= table.pieces; ++i) {
    const PointFault fault = fault_of_point(table, i);
    PACE_REQUIRE(fault != PointFault::kNan, "the partition point at index %d is NaN", i);
    PACE_REQUIRE(
        fault != PointFault::kDescending,
        "partition points must be non-decreasing, but the one at index %d (%.17g) is below "
        "the one at index %d (%.17g)",
        i, point_of(table, i), i - 1, point_of(table, i - 1));
    PACE_REQUIRE(fault != PointFault::kInfinite,
                 "the partition point at index %d is infinite; only the outer two may be", i);
    PACE_REQUIRE(fault != PointFault::kNoPeriod,
                 "a periodic table needs finite, distinct outer points; found %g and %g",
                 point_of(table, 0), point_of(table, i));
  }
}

void require_apart(const View& result, const pace_table& table) {
  const auto require = [&](const char* name, const void* data, pace_dtype dtype,
                           std::initializer_list<int64_t> shape, const int64_t* strides) {
    const pace_array array{const_cast<void*>(data), dtype, int(shape.size()), shape.begin(),
                           strides};
    if (data) result.require_apart_from(View(&array, name));
  };
  if (table.plan) {
    const int64_t floats = plan_bytes(table, table.plan_dtype) / sizeof(float);
    return require("the plan", table.plan, PACE_FLOAT32, {floats}, nullptr);
  }
  const int64_t strides[] = {table.piece_stride, table.power_stride, table.column_stride};
  require("coeffs", table.coeffs, table.coeffs_dtype,
          {table.pieces, table.degree + 1, column_count(table)}, strides);
  require("the partition points", table.points, table.points_dtype, {table.pieces + 1},
          &table.point_stride);
  require("origins", table.origins, arithmetic_dtype(table.coeffs_dtype, PACE_FLOAT32),
          {table.pieces}, nullptr);
}

}  // namespace pace
