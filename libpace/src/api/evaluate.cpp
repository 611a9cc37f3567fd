// Entry points: elementwise evaluation and its gradients.
#include <cinttypes>

#include "api/columns.h"
#include "api/entry.h"
#include "api/table_checks.h"

using namespace pace;

namespace {

// Checks an elementwise call whose gate or result may have been left out.
pace_table checked_call(const pace_table* given, const View& x, const View& gate, const View& out,
                        const pace_context& context) {
  const pace_table table = checked_table(given, x.dtype);
  PACE_REQUIRE(!table.column_use, "pace_evaluate_backward takes no table with columns");
  require_accepts(table, x.dtype);
  gate.require_like(x);
  out.require_like(x);
  out.require_distinct_elements();
  out.require_apart_from_or_same_as(x);
  out.require_apart_from_or_same_as(gate);
  require_apart(out, table);
  require_usable(table, context);
  if (x.count) {
    require_reachable({{x.name, x.data}, {gate.name, gate.data}, {out.name, out.data}}, context);
  }
  return table;
}

CoeffArray checked_sums(const View& sums, const pace_table& table) {
  PACE_REQUIRE(sums.ndim == 2 && sums.shape[0] == table.pieces && sums.shape[1] == table.degree + 1,
               "grad_coeffs has shape %s; expected (%" PRId64 ", %d)", sums.shape_text().c_str(),
               table.pieces, table.degree + 1);
  sums.require_distinct_elements();
  require_apart(sums, table);
  return {sums.data, sums.dtype, sums.strides[0], sums.strides[1]};
}

}  // namespace

pace_status pace_evaluate(const pace_table* given, const pace_array* x_array,
                          const pace_array* gate_array, const pace_array* out_array,
                          const pace_context* given_context) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const View x(x_array, "x"), gate(gate_array, "gate", View::kOptional), out(out_array, "out");
    if (given && given->column_use)
      return run_columns(checked_table(given, x.dtype), false, x, gate, out, {}, context);
    const pace_table table = checked_call(given, x, gate, out, context);
    if (x.count) backend_of(context).evaluate(table, Geometry({&x, &gate, &out}), context);
  });
}

pace_status pace_evaluate_contiguous(const pace_table* table, pace_dtype dtype, int64_t count,
                                     const void* x, void* out, const pace_context* context) {
  const pace_array x_array{const_cast<void*>(x), dtype, 1, &count, nullptr};
  const pace_array out_array{out, dtype, 1, &count, nullptr};
  return pace_evaluate(table, &x_array, nullptr, &out_array, context);
}

pace_status pace_evaluate_backward(const pace_table* given, const pace_array* x_array,
                                   const pace_array* gate_array, const pace_array* grad_out_array,
                                   const pace_array* grad_x_array,
                                   const pace_array* grad_gate_array,
                                   const pace_context* given_context) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const View x(x_array, "x"), gate(gate_array, "gate", View::kOptional);
    const View grad_out(grad_out_array, "grad_out"),
        grad_x(grad_x_array, "grad_x", View::kOptional);
    const View grad_gate(grad_gate_array, "grad_gate", View::kOptional);
    pace_table table = checked_call(given, x, grad_out, grad_x, context);
    PACE_REQUIRE(!gate.given || !is_row_role(table.role),
                 "a table in the role of %s takes no gate going backward", role_name(table.role));
    if (gate.given || grad_gate.given) checked_call(given, x, gate, grad_gate, context);
    for (const View* result : {&grad_x, &grad_gate}) {
      for (const View* input : {&x, &gate, &grad_out}) result->require_apart_from(*input);
    }
    grad_x.require_apart_from(grad_gate);
    const Backend& backend = backend_of(context);
    if (grad_x.count && gate.given) {
      return backend.evaluate_backward(table, Geometry({&x, &gate, &grad_x, &grad_out, &grad_gate}),
                                       context);
    }
    if (grad_gate.count) backend.evaluate(table, Geometry({&x, &grad_out, &grad_gate}), context);
    ++table.derivative;
    if (grad_x.count) backend.evaluate(table, Geometry({&x, &grad_out, &grad_x}), context);
  });
}

pace_status pace_gradient(const pace_table* given, const pace_array* x_array,
                          const pace_array* grad_out_array, const pace_array* grad_x_array,
                          const pace_array* grad_coeffs_array, const pace_context* given_context) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const View x(x_array, "x"), grad_out(grad_out_array, "grad_out");
    const View grad_x(grad_x_array, "grad_x", View::kOptional);
    const View grad_coeffs(grad_coeffs_array, "grad_coeffs", View::kOptional);
    const bool has_columns = given && given->column_use;
    pace_table slope = has_columns ? checked_table(given, x.dtype)
                                   : checked_call(given, x, grad_out, grad_x, context);
    ++slope.derivative;
    if (has_columns) return run_columns(slope, true, x, grad_out, grad_x, grad_coeffs, context);
    const Backend& backend = backend_of(context);
    const Geometry geometry({&x, &grad_out, &grad_x});
    if (!grad_coeffs.given) {
      if (grad_x.count) backend.evaluate(slope, geometry, context);
      return;
    }
    PACE_REQUIRE(!slope.role, "a table in a role has no gradient for its coefficients");
    const CoeffArray sums = checked_sums(grad_coeffs, slope);
    for (const View* other : {&x, &grad_out, &grad_x}) grad_coeffs.require_apart_from(*other);
    require_reachable({{grad_coeffs.name, grad_coeffs.data}}, context);
    backend.differentiate(slope, geometry, sums, context);
  });
}

pace_status pace_workspace_bytes(const pace_table* given, pace_operation operation,
                                 pace_dtype x_dtype, int64_t count,
                                 const pace_context* given_context, size_t* bytes) {
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const pace_table table = checked_fields(given);
    PACE_REQUIRE(operation == PACE_EVALUATE || operation == PACE_GRADIENT_COEFFS,
                 "the operation is %d; expected a pace_operation value", operation);
    require_dtype(x_dtype, "x");
    PACE_REQUIRE(count >= 0, "the count is %" PRId64 "; expected 0 or more", count);
    PACE_REQUIRE(bytes, "bytes is NULL");
    *bytes = table.column_use
                 ? columns_workspace_bytes(table, operation, x_dtype, context)
                 : backend_of(context).workspace_bytes(table, operation, x_dtype, count, context);
  });
}
