"""pypace's operations on JAX arrays, eager or traced: custom calls on XLA's own stream."""

from __future__ import annotations

from pypace._frameworks.jax import _private  # noqa: F401  It checks JAX's version first.

# isort: split
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from pypace._arrays.numpy import dtype_name
from pypace._frameworks.jax import elementwise, kernel, rows, values  # noqa: F401  They register the derivatives.
from pypace._frameworks.jax.call import Call, Operands
from pypace._frameworks.jax.kernel import bind
from pypace._frameworks.jax.operands import as_array, is_eager, plan_beside, raw_table
from pypace._frameworks.jax.sharding import with_aligned_types
from pypace._ops import Operation, Options
from pypace._ops.operation import ArrayType
from pypace._runtime.sources import Source
from pypace._spec.shapes import matrix_shape, row_axis


def _run(call: Call, operands: Operands) -> Any:
    return with_aligned_types(functools.partial(bind, call), operands)[
        str(call.operation.results[0])
    ]


@functools.lru_cache(maxsize=2048)  # The keys are sizes, modes and marks, so it holds no table.
def _compiled(call: Call) -> Callable[[Operands], Any]:
    def pypace_call(operands: Operands) -> Any:
        return _run(call, operands)

    return jax.jit(pypace_call, inline=True)


# For each `Table`, the compiled function and the plan of each kind of eager call on x alone.
_eager: weakref.WeakKeyDictionary[Source, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def run(
    operation: Operation,
    tables: Sequence[Source],
    arrays: Sequence[Any],
    options: Options,
    out: Any = None,
) -> Any:
    if out is not None:
        raise ValueError("out= cannot be used with JAX, whose arrays are immutable: use the result")
    x, source = as_array(arrays[0], "x"), tables[0]
    operands = {"x": x}
    for name, array in zip(operation.inputs[1:], arrays[1:], strict=True):
        if array is not None:
            operands[name] = as_array(array, name)
    key = None
    if len(operands) == 1 and not (source.arrays or operation.has_axis) and is_eager(x):
        key = operation, options, x.dtype, x.sharding, x.committed
        if known := _eager.get(source, {}).get(key):
            return known[0](operands | known[1])

    description, numbers = raw_table(x, source) if source.arrays else (None, {})
    if len(operands) > 1 or operation.has_axis:
        types = {name: ArrayType(a.shape, dtype_name(a.dtype)) for name, a in operands.items()}
        operation.check(
            list(map(types.get, operation.inputs)), options, (description or source).columns
        )
    if operation.has_axis:  # A negative axis stays right under `vmap`.
        options = options._replace(axis=row_axis(options.axis, x.ndim) - x.ndim)
    if description:
        return _compiled(Call(operation, (description,), options))(operands | numbers)

    dtype = operation.plan_dtype(dtype_name(x.dtype), tables)
    descriptions: tuple[Any, ...] = ()
    marks: tuple[bytes, ...] = ()
    for name, plans in zip(operation.tables, tables, strict=True):
        own, mark, numbers[name] = plan_beside(x, plans, dtype, options.role or operation.on_rows)
        descriptions, marks = (*descriptions, own), (*marks, mark)
    # An eager transformation would compile for each mark. Explicit mesh axes do need the jit.
    is_direct = marks[0] and not any(
        jax.typeof(array).sharding.mesh.explicit_axes for array in operands.values()
    )
    call = Call(operation, descriptions, options, marks)
    if key:
        _eager.setdefault(source, {})[key] = _compiled(call), numbers
    return _run(call, operands | numbers) if is_direct else _compiled(call)(operands | numbers)


def cast(array: Any, dtype: str) -> Any:
    return kernel.cast(array, dtype)


def transpose(coeffs: Any, degree: int | None, from_aos: bool) -> Any:
    coeffs = as_array(coeffs, "coeffs")
    return coeffs.reshape(matrix_shape(coeffs.shape, degree, from_aos)).T
