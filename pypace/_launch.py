"""Eager calls into libpace, on arrays that have memory. Nothing here is differentiable."""

from __future__ import annotations

import math
from typing import Any

from pypace._arrays import Library, library_of
from pypace._binding import CPU, check, ffi, lib
from pypace._dtypes import CODES, arithmetic_dtype
from pypace._form import matrix_shape, row_axis
from pypace._site import Site
from pypace._sources import Planned, Source

_MOST_REPEATS = 256
_SMALL_COUNT: int = lib.PACE_SMALL_COUNT
_evaluate_contiguous = lib.pace_evaluate_contiguous


def _reserve_workspace(site: Site, table: Any, operation: int) -> None:
    if site.device == CPU:
        return
    size, count = ffi.new("size_t*"), math.prod(site.view.shape)
    dtype = CODES[site.view.dtype]
    check(lib.pace_workspace_bytes(table, operation, dtype, count, site.context, size))
    site.reserve_workspace(size[0])


def evaluate(
    source: Source,
    x: Any,
    gate: Any = None,
    out: Any = None,
    linear_scan: bool = False,
    order: int = 0,
) -> Any:
    """The table's derivative of this order at x, times the gate if there is one."""
    key = full_key = None
    if out is None and not linear_scan:
        library = library_of(x)
        key = source.repeat_key(library, x)
    if key is not None:
        if gate is None and not order and (repeat := source.repeats.get(key)):
            table, dtype, context = repeat
            result, count, x_pointer, result_pointer = library.start_result(x)
            if count < _SMALL_COUNT:  # else it may want a workspace
                status = _evaluate_contiguous(
                    table, dtype, count, x_pointer, result_pointer, context
                )
                if status:
                    check(status)
                return result
            del result
        if gate is None or _is_laid_out_like(library, gate, x):
            full_key = key, order, gate is None, x.shape
            if repeat := source.repeats.get(full_key):
                return _repeat_in_full(repeat, library, x, gate)

    site = Site(x, lib.PACE_LINEAR_SCAN if linear_scan else 0)
    gate_struct = site.optional_struct(gate, "gate")
    table = source.bind(site, site.view.dtype)
    table.derivative = order
    result, result_struct = site.result(out)
    if site.library.frees_in_stream_order:
        _reserve_workspace(site, table, lib.PACE_EVALUATE)
    check(
        lib.pace_evaluate(table, site.struct(site.view), gate_struct, result_struct, site.context)
    )
    source.release(site)

    if out is not None:
        library_of(out).written(out)
    elif site.array is not x and not site.view.shape and site.library.name == "numpy":
        return result[()]  # a number for a number
    if full_key is not None and site.array is x and source.may_repeat(site):
        if len(source.repeats) >= _MOST_REPEATS:
            source.repeats.clear()
        is_plain = gate is None and not order and not site.context.workspace
        is_small = is_plain and math.prod(x.shape) < _SMALL_COUNT
        source.repeats[key if is_small else full_key] = table, CODES[site.view.dtype], site.context
    return result


def _is_laid_out_like(library: Library, gate: Any, x: Any) -> bool:
    return (
        type(gate) is type(x)
        and gate.shape == x.shape
        and library.call_key(gate) == library.call_key(x)
    )


def _repeat_in_full(repeat: tuple[Any, int, Any], library: Library, x: Any, gate: Any) -> Any:
    """A call on contiguous arrays again, which has a gate, an order or a workspace.

    A training step makes two of these, and the host has to stay ahead of the GPU.
    """
    table, dtype, context = repeat
    result, count, x_pointer, result_pointer = library.start_result(x)
    if context.workspace_bytes:
        workspace = library.empty((context.workspace_bytes,), "uint8", x)
        context = ffi.new("pace_context*", context[0])
        context.workspace = library.address(workspace)
    shape = ffi.new("int64_t*", count)
    pointers = x_pointer, 0 if gate is None else library.address(gate), result_pointer
    arrays = ffi.new("pace_array[3]", [(pointer, dtype, 1, shape) for pointer in pointers])
    gate_struct = ffi.NULL if gate is None else arrays + 1
    check(lib.pace_evaluate(table, arrays, gate_struct, arrays + 2, context))
    return result


def differentiate(
    source: Source,
    x: Any,
    grad_out: Any,
    sums_dtype: str,
    *,
    wants_x: bool,
    order: int = 0,
    deterministic: bool = False,
) -> tuple[Any, Any]:
    """The gradients of sum(grad_out * derivative of this order at x), in one pass.

    They are for x (None unless wanted) and for the coefficients, as (P, D+1) of `sums_dtype`.
    For x's alone, `evaluate` the next derivative with `grad_out` as the gate.
    """
    site = Site(x, lib.PACE_DETERMINISTIC if deterministic else 0)
    weights = site.struct(site.read(grad_out, "grad_out"))
    table = source.bind(site, site.view.dtype)
    table.derivative = order
    grad_x, grad_x_struct = site.result() if wants_x else (None, ffi.NULL)
    sums, sums_view = site.new_array((table.pieces, table.degree + 1), sums_dtype)
    _reserve_workspace(site, table, lib.PACE_GRADIENT_COEFFS)
    x_struct, sums_struct = site.struct(site.view), site.struct(sums_view)
    check(lib.pace_gradient(table, x_struct, weights, grad_x_struct, sums_struct, site.context))
    source.release(site)
    return grad_x, sums


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    """Coefficients in the other layout, as a new contiguous array."""
    site = Site(coeffs, name="coeffs")
    view = site.view
    rows, columns = matrix_shape(view.shape, degree, from_aos)
    if len(view.shape) == 1:
        step = view.strides[0]
        view = view._replace(shape=(rows, columns), strides=(columns * step, step))
    result, result_view = site.new_array((columns, rows), view.dtype)
    convert = lib.pace_aos2soa if from_aos else lib.pace_soa2aos
    check(convert(site.struct(view), site.struct(result_view), site.context))
    return result


def softmax(exp: Planned, reciprocal: Planned, x: Any, axis: int) -> Any:
    """Like `normalize`, it binds its tables for the arithmetic dtype rather than for x's."""
    site = Site(x)
    axis = row_axis(axis, len(site.view.shape))
    dtype = arithmetic_dtype(site.view.dtype, exp.form.dtype, reciprocal.form.dtype)
    tables = exp.bind(site, dtype), reciprocal.bind(site, dtype)
    result, result_struct = site.result()
    check(lib.pace_softmax(*tables, site.struct(site.view), axis, result_struct, site.context))
    return result


def normalize(rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    """Layer normalisation if centred, else RMS normalisation, which has no bias."""
    site = Site(x)
    given = {"weight": weight, "bias": bias} if centred else {"weight": weight}
    vectors = [site.optional_struct(array, name) for name, array in given.items()]
    table = rsqrt.bind(site, arithmetic_dtype(site.view.dtype, rsqrt.form.dtype))
    result, result_struct = site.result()
    norm = lib.pace_layer_norm if centred else lib.pace_rms_norm
    check(norm(table, site.struct(site.view), *vectors, eps, result_struct, site.context))
    return result
