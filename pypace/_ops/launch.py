"""Eager calls into libpace, on arrays that have memory. Nothing here is differentiable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pypace._arrays import library_of
from pypace._binding import CPU, check, ffi, lib
from pypace._ops import DEFAULTS, EVALUATE, Operation, Options
from pypace._runtime.cache import CachedCall, call_key, remember
from pypace._runtime.frame import Frame
from pypace._runtime.sources import Source
from pypace._spec.dtypes import CODES
from pypace._spec.shapes import matrix_shape

SMALL_COUNT: int = lib.PACE_SMALL_COUNT
evaluate_contiguous = lib.pace_evaluate_contiguous


def run(
    operation: Operation,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    options: Options,
    out: Any = None,
) -> Any:
    """The operation's result, or a tuple of them. The coefficients' gradient is in AoS order."""
    x, source = arrays[0], tables[0]
    library, contiguous_key = library_of(x), None
    if operation is EVALUATE and options is DEFAULTS and arrays[1] is out is None:
        contiguous_key = source.contiguous_key(library, x)
        if call := source.calls.get(contiguous_key):
            result, count, x_address, result_address = library.start_result(x)
            if count < SMALL_COUNT:
                table, dtype, context, use = call.contiguous
                if status := evaluate_contiguous(
                    table, dtype, count, x_address, result_address, context
                ):
                    check(status)
                if use:
                    use.note()
                return result
            del result
        elif library.name == "numpy" and (array := library.adopt(x, "x")) is not x:
            result = run(operation, tables, (array, None), options)  # An array's call is cached.
            return result if result.shape else result[()]

    key = call_key(library, tables, arrays, out, operation, options)
    call = source.calls.get(key)
    if call and (out is None or library.is_writable(out)):
        result = call.replay(arrays, out)
    else:
        frame = Frame(x)
        call, results = _first_call(frame, operation, tables, arrays, options, out)
        result = results[0] if len(results) == 1 else tuple(results)
        if frame.is_repeatable():
            remember(source.calls, key, call)
            remember(source.calls, contiguous_key if call.contiguous else None, call)
        elif (
            library.name == "numpy"
            and out is None
            and frame.array is not x
            and not results[0].shape
        ):
            result = results[0][()]  # A number gives a number.
    if out is not None:
        library_of(out).written(out)
    return result


def _first_call(
    frame: Frame,
    operation: Operation,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    options: Options,
    out: Any,
) -> tuple[CachedCall, list[Any]]:
    """Checks the arguments, fills libpace's structs and makes the call."""
    others = zip(operation.inputs[1:], arrays[1:], strict=True)
    views = [frame.view, *(None if a is None else frame.read(a, name) for name, a in others)]
    dtype = operation.plan_dtype(frame.view.dtype, tables)
    structs = [source.bind(frame, dtype) for source in tables]
    table = structs[0]
    columns = tables[0].columns
    operation.check(views, options, columns)
    for name, value in operation.table_members(options).items():
        setattr(table, name, value)
    frame.context.flags |= options.deterministic * lib.PACE_DETERMINISTIC
    arguments = [*structs, *map(frame.struct, views)]
    arguments += [getattr(options, name) for name in operation.scalars]

    results, models = [], []
    for like in operation.results:
        model: Any = None
        result = view = None
        if like == "x":
            model, (result, view) = 0, frame.result(out)
        elif like == "coeffs":
            sizes = table.pieces, table.degree + 1, columns
            model = sizes[: 2 if columns is None else 3], tables[0].dtype
            result, view = frame.new_array(*model)
        elif like == "values":
            model = (*frame.view.shape, columns), frame.view.dtype
            result, view = frame.new_array(*model) if out is None else frame.result(out)
        elif like is not None and views[index := operation.inputs.index(like)]:
            model, result = index, frame.library.new_result(arrays[index])
            view = frame.write(result, "the result")
        arguments.append(frame.struct(view))
        if like is not None:
            results.append(result)
            models.append(model)

    if frame.device != CPU and (columns is not None or not frame.library.is_foreign):
        frame.reserve_workspace(workspace_bytes(operation, table, frame.view, frame.context))
    call = CachedCall(frame, getattr(lib, f"pace_{operation.function}"), arguments, models)
    call.launch()
    frame.finish()
    return call, results


def workspace_bytes(operation: Operation, table: Any, x: Any, context: Any) -> int:
    """The scratch that the operation wants, for an x with this shape and dtype name."""
    if operation.workspace is None:
        return 0
    size, kind = ffi.new("size_t*"), getattr(lib, operation.workspace)
    count, width = math.prod(x.shape), math.prod(x.shape[-1:])
    check(lib.pace_row_workspace_bytes(table, kind, CODES[x.dtype], count, width, context, size))
    return int(size[0])


def cast(array: Any, dtype: str) -> Any:
    """A contiguous array of this dtype, where the array's library can make one."""
    array = library_of(array).adopt(array, "an array")
    return array.astype(dtype, order="C", copy=False) if hasattr(array, "astype") else array


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    """Coefficients in the other layout, as a new contiguous array."""
    frame = Frame(coeffs, "coeffs")
    view = frame.view
    rows, columns = matrix_shape(view.shape, degree, from_aos)
    if len(view.shape) == 1:
        step = view.strides[0]
        view = view._replace(shape=(rows, columns), strides=(columns * step, step))
    result, result_view = frame.new_array((columns, rows), view.dtype)
    convert = lib.pace_aos2soa if from_aos else lib.pace_soa2aos
    check(convert(frame.struct(view), frame.struct(result_view), frame.context))
    frame.finish()
    return result
