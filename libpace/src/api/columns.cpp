#include "api/columns.h"

#include <algorithm>
#include <cinttypes>

#include "api/entry.h"
#include "column_call.h"

namespace pace {
namespace {

// The axis along which the columns lie, in every array that has them.
int checked_axis(const pace_table& table, const View& x) {
  if (table.column_use == PACE_VALUES) return x.ndim;
  const int axis = table.column_axis < 0 ? table.column_axis + x.ndim : table.column_axis;
  PACE_REQUIRE(axis >= 0 && axis < x.ndim, "the columns' axis is %d, but x has shape %s",
               table.column_axis, x.shape_text().c_str());
  PACE_REQUIRE(x.shape[axis] == table.columns,
               "x has shape %s; expected a length of %" PRId64
               " along axis %d, one for each column",
               x.shape_text().c_str(), table.columns, table.column_axis);
  return axis;
}

void require_like_result(const View& view, const pace_table& table, const View& x) {
  if (table.column_use != PACE_VALUES) return view.require_like(x);
  if (!view.given) return;
  PACE_REQUIRE(view.ndim == x.ndim + 1 && std::equal(x.shape, x.shape + x.ndim, view.shape) &&
                   view.shape[x.ndim] == table.columns,
               "%s has shape %s; expected x's, %s, followed by %" PRId64, view.name,
               view.shape_text().c_str(), x.shape_text().c_str(), table.columns);
  PACE_REQUIRE(view.dtype == x.dtype, "%s has dtype %s; expected x's, %s", view.name,
               name_of(view.dtype), name_of(x.dtype));
}

ColumnCoeffs checked_column_sums(const View& sums, const pace_table& table) {
  if (!sums.given) return {};
  PACE_REQUIRE(sums.ndim == 3 && sums.shape[0] == table.pieces &&
                   sums.shape[1] == table.degree + 1 && sums.shape[2] == table.columns,
               "grad_coeffs has shape %s; expected (%" PRId64 ", %d, %" PRId64 ")",
               sums.shape_text().c_str(), table.pieces, table.degree + 1, table.columns);
  return {{sums.count ? sums.data : nullptr, sums.dtype, sums.strides[0], sums.strides[1]},
          sums.strides[2]};
}

}  // namespace

void run_columns(const pace_table& table, bool is_gradient, const View& x, const View& gate,
                 const View& out, const View& grad_coeffs, const pace_context& context) {
  const int axis = checked_axis(table, x);
  const bool shares_x = table.column_use == PACE_VALUES, sums_out = shares_x && is_gradient;
  require_like_result(gate, table, x);
  sums_out ? out.require_like(x) : require_like_result(out, table, x);
  const ColumnCoeffs sums = checked_column_sums(grad_coeffs, table);
  for (const View* result : {&out, &grad_coeffs}) {
    result->require_distinct_elements();
    require_apart(*result, table);
  }
  shares_x ? out.require_apart_from(x) : out.require_apart_from_or_same_as(x);
  sums_out ? out.require_apart_from(gate) : out.require_apart_from_or_same_as(gate);
  for (const View* other : {&x, &gate, &out}) grad_coeffs.require_apart_from(*other);
  require_usable(table, context);
  if (!out.count && !grad_coeffs.count) return;
  for (const View* view : {&x, &gate, &out, &grad_coeffs}) {
    if (view->count) require_reachable({{view->name, view->data}}, context);
  }

  const auto step = [&](const View& view) { return axis < view.ndim ? view.strides[axis] : 0; };
  const Geometry positions({&x, &gate, &out}, axis);
  const ColumnSteps steps{int(table.columns), step(x), step(gate), step(out), shares_x, sums_out};
  const ColumnCall call{table, positions, steps, sums};
  if (context.backend == PACE_CPU) return cpu::run_columns(call);
  const auto operation = grad_coeffs.given ? PACE_GRADIENT_COEFFS : PACE_EVALUATE;
  const size_t bytes = columns_workspace_bytes(table, operation, x.dtype, context);
  PACE_REQUIRE(context.workspace_bytes >= bytes,
               "this table with columns needs a workspace of %zu bytes; the context has %zu", bytes,
               context.workspace_bytes);
#ifdef PACE_CUDA_ARCHITECTURES
  cuda::run_columns(call, context);
#endif
}

size_t columns_workspace_bytes(const pace_table& table, pace_operation operation,
                               pace_dtype x_dtype, const pace_context& context) {
  if (context.backend == PACE_CPU) return 0;
  const size_t sums = operation == PACE_GRADIENT_COEFFS ? most_column_sums(table) : 0;
  return (table.plan ? 0 : plan_bytes(table, x_dtype)) + sums * sizeof(double);
}

}  // namespace pace
