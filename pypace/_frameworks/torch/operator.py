"""An `Operation` in PyTorch, and its two routes to libpace.

The direct route serves plain tensors while nothing watches. All else takes the dispatcher's, where
the operator behaves like a built-in one. `torch.library`'s own autograd helper knows no forward
mode, and would give silent zeros under `jvp`. So our autograd kernel records one level of
differentiation and passes the call on, as ATen's kernels do.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch import _private, onnx
from pypace._frameworks.torch.autograd import Call, need_grad, recorder
from pypace._frameworks.torch.operands import PlanTensor, flat_numbers_of, may_be_fused, operands_of, source_of, type_of
from pypace._ops import BACKWARD, EVALUATE, Operation, Options, launch
from pypace._ops.operation import OPTIONAL, VECTORS
from pypace._runtime.sources import Source
from pypace._spec.description import from_text

OPERATORS: dict[str, Operator] = {}

_LIBRARY: Any = torch.library.Library("pypace", "FRAGMENT")  # type: ignore[no-untyped-call]
# Results take x's strides, which a compiler must therefore keep.
_TAGS = (
    torch.Tag.pt2_compliant_tag,
    getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order,
)
_OPTION_SCHEMAS = {
    "order": "int order",
    "role": "str? role=None",
    "axis": "int axis",
    "eps": "float eps",
}


class Operator:
    """`torch.ops.pypace.NAME`. A subclass gives the rules for its derivatives.

    Its arguments are the inputs, then four for each table (see `operands_of`), then the options.
    Exported programs hold those of `evaluate` by name, so they must stay as they are.
    """

    def __init__(self, operation: Operation) -> None:
        OPERATORS[operation.name] = self
        self.operation, name = operation, operation.name
        self._options = operation.scalars if operation.on_rows else ("order", "role")
        self._results = [like for like in operation.results if like is not None]
        self._backward = Operator(BACKWARD[operation]) if operation in BACKWARD else None
        self._record = recorder(self, torch.autograd.Function)
        self._record_one_level = recorder(self, _private.OneLevelFunction)
        _LIBRARY.define(self._schema(), tags=_TAGS)
        self.overload = getattr(torch.ops.pypace, name).default
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self._backend_kernel, key)
        _LIBRARY.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(self.overload, self._fake_kernel, lib=_LIBRARY)
        if hasattr(torch.library, "register_vmap"):  # PyTorch 2.4 loops over the batch instead.
            torch.library.register_vmap(self.overload, self._vmap_kernel, lib=_LIBRARY)

    def _schema(self) -> str:
        operation = self.operation
        parameters = [f"Tensor{'?' * (name in OPTIONAL)} {name}" for name in operation.inputs]
        for name in operation.tables:
            own = "" if name == "table" else f"{name}_"
            parameters += f"Tensor {name}", f"Tensor? {own}points", f"Tensor? {own}origins"
            parameters.append(f"str {own}settings")
        parameters += [_OPTION_SCHEMAS[name] for name in self._options]
        results = ", ".join("Tensor" for _ in self._results)
        return f"{operation.name}({', '.join(parameters)}) -> ({results})"

    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        """The gradients of the call's first tensors, from differentiable operations."""
        raise NotImplementedError(f"{self.operation.name} has no gradient of its own")

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        """The result's tangent. A tangent of None is zero, and at least one is not None."""
        raise NotImplementedError(f"{self.operation.name} has no tangent of its own")

    def gradients(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        """As `backward`, but from one kernel if there is one and they need no derivatives."""
        if self._backward is None or not self.has_kernel_for(call, wanted):
            return self.backward(call, wanted, *grads)
        if torch.is_grad_enabled() or _private.in_forward_mode() or _private.is_transforming():
            return self.backward(call, wanted, *grads)
        results = _all(self._backward(call.tables, (*call.arrays, *grads), call.options))
        return [result if wanted[index] else None for index, result in enumerate(results)]

    def has_kernel_for(self, call: Call, wanted: Sequence[bool]) -> bool:
        return True

    def __call__(self, tables: Sequence[Source], arrays: Sequence[Any], options: Options) -> Any:
        """The result for tensors, by whichever route they need."""
        source = tables[0]
        tensors = (*arrays, *source.arrays)
        if _private.is_watched() or type(source) is PlanTensor or not _private.have_memory(tensors):
            return self.dispatch(tables, arrays, options)
        return (self.record if need_grad(tensors) else self._launch)(tables, arrays, options)

    # The direct route

    def record(self, tables: Sequence[Source], arrays: Sequence[Any], options: Options) -> Any:
        return self._record(self._launch, (tables, arrays, options), *arrays, *tables[0].arrays)

    def _launch(self, tables: Sequence[Source], arrays: Sequence[Any], options: Options) -> Any:
        if self._results[-1] != "coeffs":
            return launch.run(self.operation, tables, arrays, options)
        if torch.are_deterministic_algorithms_enabled():
            options = options._replace(deterministic=True)
        results = launch.run(self.operation, tables, arrays, options)
        if isinstance(results, tuple):
            return results[0], _like_coeffs(results[1], tables[0])
        return _like_coeffs(results, tables[0])

    # The dispatcher's route

    def dispatch(self, tables: Sequence[Source], arrays: Sequence[Any], options: Options) -> Any:
        if onnx.is_exporting_to_onnx():
            return onnx.spell_out(self.operation, tables, arrays, options)
        arguments = list(arrays)
        dtype = self.operation.plan_dtype(dtype_name(arrays[0].dtype), tables)
        for source in tables:
            arguments += operands_of(source, arrays[0], dtype)
        arguments += [getattr(options, name) for name in self._options]
        if self.operation is EVALUATE and may_be_fused(tables[0]):  # See fusion.py.
            numbers = flat_numbers_of(tables[0], arrays[0], dtype)
            return torch.ops.pypace.evaluate_compiled.default(*arguments, numbers)
        return self.overload(*arguments)

    def unpack(self, arguments: Sequence[Any]) -> Call:
        """The inverse of what `dispatch` does to its arguments."""
        first = len(self.operation.inputs)
        end = first + 4 * len(self.operation.tables)
        tables = [source_of(*arguments[at : at + 4]) for at in range(first, end, 4)]
        options = dict(zip(self._options, arguments[end:], strict=False))
        return Call(tables, arguments[:first], Options(**options))

    def _backend_kernel(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self._backend_kernel(*arguments)
        call = self.unpack(arguments)
        try:
            results = self._launch(*call)
        except ValueError:
            if not _has_traced_bad_points(call.tables[0]):
                raise
            return _one_or_all([empty.fill_(torch.nan) for empty in self._empty_results(call)])
        if isinstance(results, tuple):  # An operator cannot give None.
            return tuple(arguments[0].new_empty(0) if r is None else r for r in results)
        return results

    def _fake_kernel(self, *arguments: Any) -> Any:
        call = self.unpack(arguments)
        self.operation.check([type_of(array) for array in call.arrays], call.options)
        if numbers := call.tables[0].arrays:
            from_text(call.tables[0].settings).of_arrays(*map(type_of, numbers[:2]))
        return _one_or_all(self._empty_results(call))

    def _empty_results(self, call: Call) -> list[torch.Tensor]:
        x, inputs = call.arrays[0], dict(zip(self.operation.inputs, call.arrays, strict=True))
        results = []
        for like in self._results:
            if like == "coeffs":
                coeffs = call.tables[0].arrays[0]
                results.append(coeffs.new_empty(coeffs.shape))
            else:
                model = inputs[like]
                results.append(x.new_empty(0) if model is None else torch.empty_like(model))
        return results

    def _autograd_kernel(self, *arguments: Any) -> Any:
        return self.record_call(self.overload, self.unpack(arguments), arguments)

    def record_call(self, overload: Any, call: Call, arguments: Sequence[Any]) -> Any:
        """Gives a call of this operator, or of one with the same value, its place in autograd."""
        tensors = *call.arrays, *call.tables[0].arrays

        def below(*_: Any) -> Any:
            with _private.below_autograd():
                return overload(*arguments)

        if not _private.is_transforming():
            return self._record(below, call, *tensors)
        reverse, forward = torch.is_grad_enabled(), _private.is_forward_mode_enabled()

        def outer_levels(*_: Any) -> Any:
            # A Function turns both modes off, but the transforms around this one need them.
            with torch.set_grad_enabled(reverse), _private.set_forward_mode(forward):
                return below()

        with _private.one_level():
            return self._record_one_level(outer_levels, call, *tensors)

    def _vmap_kernel(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
        """One call on the whole batch if only arrays like x are batched, else one for each."""
        size, pairs = info.batch_size, list(zip(arguments, dims, strict=False))
        like_x = [i for i, name in enumerate(self.operation.inputs) if name not in VECTORS]
        batched = [index for index, dim in enumerate(dims) if dim is not None]
        inputs = dict(zip(self.operation.inputs, arguments, strict=False))
        has_sums = any(
            like == "coeffs" or (like in VECTORS and inputs[like] is not None)
            for like in self._results
        )
        if set(batched) <= set(like_x) and not has_sums:
            moved = (_batch_first(*p, size) if i in like_x else p[0] for i, p in enumerate(pairs))
            results = _all(self.overload(*moved))
            axes = [None if like in VECTORS else 0 for like in self._results]
            return _one_or_all(results), _one_or_all(axes)
        # For an empty batch, an empty sum gives an argument of the right shape.
        take = functools.partial(_member, size)
        members = [_all(self.overload(*(take(i, *p) for p in pairs))) for i in range(size or 1)]
        results = [torch.stack(each)[:size] for each in zip(*members, strict=True)]
        return _one_or_all(results), _one_or_all([0] * len(results))


def _all(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple) else (results,)


def _one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _member(size: int, index: int, argument: Any, dim: int | None) -> Any:
    if dim is None:
        return argument
    return argument.select(dim, index) if size else argument.sum(dim)


def _batch_first(tensor: Any, dim: int | None, size: int) -> Any:
    """A view with the batch in dimension 0, whether or not the tensor had one."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _like_coeffs(sums: torch.Tensor, source: Source) -> torch.Tensor:
    """(P, D+1) sums in the layout, and on the device, of the table's coefficients."""
    coeffs = source.arrays[0]
    if from_text(source.settings).soa:
        sums = sums.t().clone(memory_format=torch.contiguous_format)
    if coeffs.ndim == 1:
        sums.resize_(sums.numel())  # An operator's result must not be a view.
    return sums if sums.device == coeffs.device else sums.to(coeffs.device)


def _has_traced_bad_points(source: Source) -> bool:
    """Whether a compiled graph was given bad points, which give NaN on the CPU as on a GPU."""
    if not (source.arrays and from_text(source.settings).traced and source.arrays[1].is_cpu):
        return False
    points = source.arrays[1]
    return not ((points[:-1] <= points[1:]).all() and points[1:-1].isfinite().all())
