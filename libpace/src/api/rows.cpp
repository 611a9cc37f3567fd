// Entry points: softmax and the norms.
#include <cinttypes>

#include "api/entry.h"
#include "api/table_checks.h"

using namespace pace;

namespace {

pace_table checked_row_table(const pace_table* given, pace_role role, const char* name,
                             pace_dtype dtype, const View& out, const pace_context& context) {
  const pace_table table = checked_table(given, dtype);
  require_serves(table, role);
  PACE_REQUIRE(table.derivative == 0, "the table given as %s is a derivative", name);
  require_apart(out, table);
  require_usable(table, context);
  return table;
}

Line checked_line(const View& x, const View& out, int axis, const pace_context& context) {
  out.require_like(x);
  out.require_distinct_elements();
  out.require_apart_from_or_same_as(x);
  if (x.count) require_reachable({{x.name, x.data}, {out.name, out.data}}, context);
  return {x.shape[axis], x.strides[axis], out.strides[axis]};
}

Columns checked_columns(const View& vector, const Line& line, const View& out,
                        const pace_context& context) {
  if (!vector.given) return {};
  PACE_REQUIRE(vector.ndim == 1 && vector.shape[0] == line.width,
               "%s has shape %s; expected (%" PRId64 ",), x's last dimension", vector.name,
               vector.shape_text().c_str(), line.width);
  out.require_apart_from(vector);
  if (out.count) require_reachable({{vector.name, vector.data}}, context);
  return {vector.data, vector.strides[0], vector.dtype};
}

pace_status normalize(const pace_table* given, const pace_array* x_array,
                      const pace_array* weight_array, const pace_array* bias_array, double eps,
                      bool centred, const pace_array* out_array,
                      const pace_context* given_context) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const View x(x_array, "x"), out(out_array, "out"), no_gate(nullptr, "", View::kOptional);
    const View weight(weight_array, "weight", View::kOptional),
        bias(bias_array, "bias", View::kOptional);
    PACE_REQUIRE(x.ndim > 0, "x has no dimensions, so it has no last axis to normalise");
    PACE_REQUIRE(eps >= 0 && !is_infinite(eps), "eps is %g; expected a finite number >= 0", eps);
    const pace_dtype dtype = arithmetic_dtype(checked_fields(given).coeffs_dtype, x.dtype);
    const pace_table rsqrt =
        checked_row_table(given, PACE_ROLE_RSQRT, "rsqrt", dtype, out, context);
    const Line line = checked_line(x, out, x.ndim - 1, context);
    const Norm norm{checked_columns(weight, line, out, context),
                    checked_columns(bias, line, out, context), eps, centred};
    if (x.count == 0) return;
    backend_of(context).normalize(rsqrt, norm, Geometry(x, no_gate, out, x.ndim - 1), line,
                                  context);
  });
}

}  // namespace

pace_status pace_softmax(const pace_table* given_exp, const pace_table* given_reciprocal,
                         const pace_array* x_array, int32_t axis, const pace_array* out_array,
                         const pace_context* given_context) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const View x(x_array, "x"), out(out_array, "out"), no_gate(nullptr, "", View::kOptional);
    PACE_REQUIRE(axis >= -x.ndim && axis < x.ndim,
                 "axis %d is out of bounds for x of %d dimensions", axis, x.ndim);
    if (axis < 0) axis += x.ndim;
    const pace_dtype dtype =
        softmax_dtype(checked_fields(given_exp), checked_fields(given_reciprocal), x.dtype);
    const pace_table exp = checked_row_table(given_exp, PACE_ROLE_EXP, "exp", dtype, out, context);
    const pace_table reciprocal = checked_row_table(given_reciprocal, PACE_ROLE_RECIPROCAL,
                                                    "reciprocal", dtype, out, context);
    const Line line = checked_line(x, out, axis, context);
    if (x.count == 0) return;
    backend_of(context).softmax(exp, reciprocal, Geometry(x, no_gate, out, axis), line, context);
  });
}

pace_status pace_layer_norm(const pace_table* rsqrt, const pace_array* x, const pace_array* weight,
                            const pace_array* bias, double eps, const pace_array* out,
                            const pace_context* context) {
  return normalize(rsqrt, x, weight, bias, eps, true, out, context);
}

pace_status pace_rms_norm(const pace_table* rsqrt, const pace_array* x, const pace_array* weight,
                          double eps, const pace_array* out, const pace_context* context) {
  return normalize(rsqrt, x, weight, nullptr, eps, false, out, context);
}
