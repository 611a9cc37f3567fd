"""Eager calls into libpace, on arrays that have memory. Nothing here is differentiable."""

from __future__ import annotations

import math
from typing import Any

from pypace._arrays import library_of
from pypace._binding import CPU, check, ffi, lib
from pypace._runtime.recordings import recording_key, remember, run
from pypace._runtime.site import Site
from pypace._runtime.sources import Planned, Source
from pypace._spec.dtypes import CODES, arithmetic_dtype
from pypace._spec.shapes import matrix_shape, row_axis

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
    small_key = key = None
    if not linear_scan:
        library = library_of(x)
        if gate is None and out is None and not order:
            small_key = source.repeat_key(library, x)
            if repeat := source.repeats.get(small_key):
                table, dtype, context = repeat
                result, count, x_pointer, result_pointer = library.start_result(x)
                if count < _SMALL_COUNT:  # else it may want a workspace
                    if status := _evaluate_contiguous(
                        table, dtype, count, x_pointer, result_pointer, context
                    ):
                        check(status)
                    return result
                del result
            elif library.name == "numpy" and (array := library.adopt(x, "x")) is not x:
                result = evaluate(source, array)  # as an array, the call can be repeated
                return result if result.shape else result[()]
        key = recording_key(source, library, (x, gate, out), order)
        if recording := source.recordings.get(key):
            if out is None:
                return recording.result_of(x, gate)
            if library.is_writable(out):
                recording.replay(x, gate, out)
                library.written(out)
                return out

    site = Site(x, lib.PACE_LINEAR_SCAN if linear_scan else 0)
    inputs = site.struct(site.view), site.optional_struct(gate, "gate")
    table = source.bind(site, site.view.dtype)
    table.derivative = order
    result, result_struct = site.result(out)
    if not site.library.is_foreign:
        _reserve_workspace(site, table, lib.PACE_EVALUATE)
    run(source, key, site, (x, gate, result), lib.pace_evaluate, table, *inputs, result_struct)

    if out is not None:
        library_of(out).written(out)
    elif site.array is not x:
        if not site.view.shape and site.library.name == "numpy":
            return result[()]  # a number for a number
    elif small_key is not None and source.may_repeat(site) and not site.context.workspace:
        remember(source.repeats, small_key, (table, CODES[site.view.dtype], site.context))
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
    library = library_of(x)
    key = recording_key(source, library, (x, grad_out), sums_dtype, wants_x, order, deterministic)
    if recording := source.recordings.get(key):
        table = recording.arguments[0]
        grad_x = library.new_result(x) if wants_x else None
        sums = library.empty((table.pieces, table.degree + 1), sums_dtype, x)
        recording.replay(x, grad_out, grad_x, sums)
        return grad_x, sums

    site = Site(x, lib.PACE_DETERMINISTIC if deterministic else 0)
    inputs = site.struct(site.view), site.struct(site.read(grad_out, "grad_out"))
    table = source.bind(site, site.view.dtype)
    table.derivative = order
    grad_x, grad_x_struct = site.result() if wants_x else (None, ffi.NULL)
    sums, sums_view = site.new_array((table.pieces, table.degree + 1), sums_dtype)
    _reserve_workspace(site, table, lib.PACE_GRADIENT_COEFFS)
    arrays, results = (x, grad_out, grad_x, sums), (grad_x_struct, site.struct(sums_view))
    run(source, key, site, arrays, lib.pace_gradient, table, *inputs, *results)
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
    library = library_of(x)
    other = reciprocal.table_key(library)
    key = None if other is None else recording_key(exp, library, (x,), "softmax", other, axis)
    if recording := exp.recordings.get(key):
        return recording.result_of(x)

    site = Site(x)
    axis = row_axis(axis, len(site.view.shape))
    dtype = arithmetic_dtype(site.view.dtype, exp.description.dtype, reciprocal.description.dtype)
    arguments = exp.bind(site, dtype), reciprocal.bind(site, dtype), site.struct(site.view), axis
    result, result_struct = site.result()
    run(exp, key, site, (x, result), lib.pace_softmax, *arguments, result_struct)
    return result


def normalize(rsqrt: Planned, x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    """Layer normalisation if centred, else RMS normalisation, which has no bias."""
    library = library_of(x)
    key = recording_key(rsqrt, library, (x, weight, bias), "normalize", eps, centred)
    if recording := rsqrt.recordings.get(key):
        return recording.result_of(x, weight, bias)

    site = Site(x)
    inputs = [site.struct(site.view), site.optional_struct(weight, "weight")]
    if centred:
        inputs.append(site.optional_struct(bias, "bias"))
    table = rsqrt.bind(site, arithmetic_dtype(site.view.dtype, rsqrt.description.dtype))
    result, result_struct = site.result()
    norm = lib.pace_layer_norm if centred else lib.pace_rms_norm
    run(rsqrt, key, site, (x, weight, bias, result), norm, table, *inputs, eps, result_struct)
    return result
