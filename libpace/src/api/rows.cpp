// Entry points: softmax, the norms, and their gradients.
#include <cinttypes>

#include "api/entry.h"

using namespace pace;

namespace {

// The arrays of a row operation. Going backward there is a grad_out, and `out` is grad_x.
struct RowCall {
  const pace_context context;
  const View x, grad, out;

  RowCall(const pace_array* x_array, const pace_array* out_array, const pace_context* given)
      : context(checked_context(given)), x(x_array, "x"), out(out_array, "out") {
    check_arrays();
  }

  RowCall(const pace_array* x_array, const pace_array* grad_out, const pace_array* grad_x,
          const pace_context* given)
      : context(checked_context(given)),
        x(x_array, "x"),
        grad(grad_out, "grad_out"),
        out(grad_x, "grad_x", View::kOptional) {
    check_arrays();
  }

  void check_arrays() const {
    grad.require_like(x);
    out.require_like(x);
    out.require_distinct_elements();
    out.require_apart_from_or_same_as(x);
    out.require_apart_from_or_same_as(grad);
    if (x.count)
      require_reachable({{x.name, x.data}, {grad.name, grad.data}, {out.name, out.data}}, context);
  }

  pace_table table(const pace_table* given, pace_role role, pace_dtype dtype) const {
    const pace_table table = checked_table(given, dtype);
    require_serves(table, role);
    PACE_REQUIRE(table.derivative == 0, "the table given as %s is a derivative", role_name(role));
    PACE_REQUIRE(table.plan || context.backend == PACE_CPU,
                 "on a GPU, a row operation's tables need plans for %s: see pace_prepare",
                 name_of(dtype));
    require_apart(out, table);
    require_usable(table, context);
    return table;
  }

  // One of a norm's vectors.
  Columns columns(const View& vector) const {
    if (!vector.given) return {};
    PACE_REQUIRE(vector.ndim == 1 && vector.shape[0] == x.shape[x.ndim - 1],
                 "%s has shape %s; expected (%" PRId64 ",), x's last dimension", vector.name,
                 vector.shape_text().c_str(), x.shape[x.ndim - 1]);
    out.require_apart_from(vector);
    if (vector.count) require_reachable({{vector.name, vector.data}}, context);
    return {vector.data, vector.strides[0], vector.dtype};
  }

  Geometry starts(int axis) const { return Geometry({&x, nullptr, &out, &grad}, axis); }

  Line line(int axis) const {
    const auto step = [&](const View& view) { return view.given ? view.strides[axis] : 0; };
    return {x.shape[axis], step(x), step(out), step(grad)};
  }
};

void softmax(const RowCall& call, const pace_table* given_exp, const pace_table* given_reciprocal,
             int axis) {
  const View& x = call.x;
  PACE_REQUIRE(axis >= -x.ndim && axis < x.ndim, "axis %d is out of bounds for x of %d dimensions",
               axis, x.ndim);
  if (axis < 0) axis += x.ndim;
  const pace_dtype dtype =
      softmax_dtype(checked_fields(given_exp), checked_fields(given_reciprocal), x.dtype);
  const pace_table exp = call.table(given_exp, PACE_ROLE_EXP, dtype);
  const pace_table reciprocal = call.table(given_reciprocal, PACE_ROLE_RECIPROCAL, dtype);
  if (call.out.count == 0) return;
  const auto run = call.grad.given ? &Backend::softmax_backward : &Backend::softmax;
  (backend_of(call.context).*run)(exp, reciprocal, call.starts(axis), call.line(axis),
                                  call.context);
}

struct NormArrays {
  const pace_array *weight, *bias, *grad_weight = nullptr, *grad_bias = nullptr;
};

void normalize(const RowCall& call, const pace_table* given, const NormArrays& arrays, double eps,
               bool centred) {
  const View& x = call.x;
  const View weight(arrays.weight, "weight", View::kOptional);
  const View bias(arrays.bias, "bias", View::kOptional);
  PACE_REQUIRE(x.ndim > 0, "x has no dimensions, so it has no last axis to normalise");
  PACE_REQUIRE(eps >= 0 && !is_infinite(eps), "eps is %g; expected a finite number >= 0", eps);
  const pace_dtype dtype = arithmetic_dtype(checked_fields(given).coeffs_dtype, x.dtype);
  const pace_table rsqrt = call.table(given, PACE_ROLE_RSQRT, dtype);
  const Norm norm{call.columns(weight), call.columns(bias), eps, centred};
  const Backend& backend = backend_of(call.context);
  const int axis = x.ndim - 1;
  if (!call.grad.given) {
    if (x.count) backend.normalize(rsqrt, norm, call.starts(axis), call.line(axis), call.context);
    return;
  }
  const View grad_weight(arrays.grad_weight, "grad_weight", View::kOptional);
  const View grad_bias(arrays.grad_bias, "grad_bias", View::kOptional);
  const NormGradients results{call.columns(grad_weight), call.columns(grad_bias)};
  for (const View* result : {&grad_weight, &grad_bias}) {
    result->require_distinct_elements();
    require_apart(*result, rsqrt);
    for (const View* other : {&x, &call.grad, &weight, &bias}) result->require_apart_from(*other);
  }
  grad_weight.require_apart_from(grad_bias);
  if (call.out.count + grad_weight.count + grad_bias.count == 0) return;
  backend.normalize_backward(rsqrt, norm, results, call.starts(axis), call.line(axis),
                             call.context);
}

}  // namespace

pace_status pace_softmax(const pace_table* exp, const pace_table* reciprocal, const pace_array* x,
                         int32_t axis, const pace_array* out, const pace_context* context) {
  return guarded([&] { softmax({x, out, context}, exp, reciprocal, axis); });
}

pace_status pace_layer_norm(const pace_table* rsqrt, const pace_array* x, const pace_array* weight,
                            const pace_array* bias, double eps, const pace_array* out,
                            const pace_context* context) {
  return guarded([&] { normalize({x, out, context}, rsqrt, {weight, bias}, eps, true); });
}

pace_status pace_rms_norm(const pace_table* rsqrt, const pace_array* x, const pace_array* weight,
                          double eps, const pace_array* out, const pace_context* context) {
  return guarded([&] { normalize({x, out, context}, rsqrt, {weight, nullptr}, eps, false); });
}

pace_status pace_softmax_backward(const pace_table* exp, const pace_table* reciprocal,
                                  const pace_array* x, const pace_array* grad_out, int32_t axis,
                                  const pace_array* grad_x, const pace_context* context) {
  return guarded([&] { softmax({x, grad_out, grad_x, context}, exp, reciprocal, axis); });
}

pace_status pace_layer_norm_backward(const pace_table* rsqrt, const pace_array* x,
                                     const pace_array* weight, const pace_array* bias,
                                     const pace_array* grad_out, double eps,
                                     const pace_array* grad_x, const pace_array* grad_weight,
                                     const pace_array* grad_bias, const pace_context* context) {
  return guarded([&] {
    normalize({x, grad_out, grad_x, context}, rsqrt, {weight, bias, grad_weight, grad_bias}, eps,
              true);
  });
}

pace_status pace_rms_norm_backward(const pace_table* rsqrt, const pace_array* x,
                                   const pace_array* weight, const pace_array* grad_out, double eps,
                                   const pace_array* grad_x, const pace_array* grad_weight,
                                   const pace_context* context) {
  return guarded([&] {
    normalize({x, grad_out, grad_x, context}, rsqrt, {weight, nullptr, grad_weight}, eps, false);
  });
}

pace_status pace_row_workspace_bytes(const pace_table* given, pace_operation operation,
                                     pace_dtype x_dtype, int64_t count, int64_t width,
                                     const pace_context* given_context, size_t* bytes) {
  if (operation != PACE_NORM_BACKWARD)
    return pace_workspace_bytes(given, operation, x_dtype, count, given_context, bytes);
  return guarded([&] {
    const pace_context context = checked_context(given_context);
    const pace_dtype coeffs_dtype = checked_fields(given).coeffs_dtype;
    require_dtype(x_dtype, "x");
    PACE_REQUIRE(count >= 0 && width >= 0 && width < int64_t{1} << 56,
                 "the count is %" PRId64 " and the width %" PRId64 "; expected sizes of an array",
                 count, width);
    PACE_REQUIRE(bytes, "bytes is NULL");
    *bytes = backend_of(context).norm_workspace_bytes(arithmetic_dtype(coeffs_dtype, x_dtype),
                                                      width ? count / width : 0, width, context);
  });
}
