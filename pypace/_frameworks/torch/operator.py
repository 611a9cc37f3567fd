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
from pypace._frameworks.torch.autograd import Call, need_grad, recorder, second_gradients
from pypace._frameworks.torch.operands import (
    PlanTensor,
    columns_of,
    flat_numbers_of,
    may_be_fused,
    operands_of,
    source_of,
    type_of,
)
from pypace._frameworks.torch.vmap import all_of, one_or_all, vmap_kernel
from pypace._ops import BACKWARD, EVALUATE, Operation, Options, launch
from pypace._ops.operation import OPTIONAL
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
        self._options = operation.options
        self._results = [like for like in operation.results if like is not None]
        self._backward = _Backward(self) if operation in BACKWARD else None
        self.launch = (
            self._launch_sums
            if self._results[-1] == "coeffs"
            else functools.partial(launch.run, operation)
        )
        self._record = recorder(self, torch.autograd.Function)
        self._record_one_level = recorder(self, _private.OneLevelFunction)
        _LIBRARY.define(self._schema(), tags=_TAGS)
        self.overload = getattr(torch.ops.pypace, name).default
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self._backend_kernel, key)
        _LIBRARY.impl(name, self._autograd_kernel, "Autograd")
        torch.library.register_fake(self.overload, self._fake_kernel, lib=_LIBRARY)
        _private.register_vmap(
            self.overload, functools.partial(vmap_kernel, operation), lib=_LIBRARY
        )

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
        (grad,), x = grads, call.arrays[0]
        if self.operation.on_rows and x.is_cuda and x.is_contiguous():
            grad = grad.contiguous()  # The quick kernels need it, and `sum` gives strides of 0.
        results = all_of(self._backward(call.tables, (*call.arrays, grad), call.options))
        return [result if wanted[index] else None for index, result in enumerate(results)]

    def has_kernel_for(self, call: Call, wanted: Sequence[bool]) -> bool:
        return True

    def __call__(self, tables: Sequence[Source], arrays: Sequence[Any], options: Options) -> Any:
        """The result for tensors, by whichever route they need."""
        source = tables[0]
        tensors = (*arrays, *source.arrays)
        if _private.is_watched() or type(source) is PlanTensor or not _private.have_memory(tensors):
            return self.dispatch(tables, arrays, options)
        return (self.record if need_grad(tensors) else self.launch)(tables, arrays, options)

    # The direct route

    def record(self, tables: Sequence[Source], arrays: Sequence[Any], options: Options) -> Any:
        return self._record(self.launch, (tables, arrays, options), *arrays, *tables[0].arrays)

    def _launch_sums(
        self, tables: Sequence[Source], arrays: Sequence[Any], options: Options
    ) -> Any:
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
            results = self.launch(*call)
        except ValueError:
            if not _has_traced_bad_points(call.tables[0]):
                raise
            return one_or_all([empty.fill_(torch.nan) for empty in self._empty_results(call)])
        if isinstance(results, tuple):  # An operator cannot give None.
            return tuple(arguments[0].new_empty(0) if r is None else r for r in results)
        return results

    def _fake_kernel(self, *arguments: Any) -> Any:
        call = self.unpack(arguments)
        types, source = [type_of(array) for array in call.arrays], call.tables[0]
        self.operation.check(types, call.options, columns_of(source))
        if source.arrays:
            from_text(source.settings).of_arrays(*map(type_of, source.arrays[:2]))
        return one_or_all(self._empty_results(call))

    def _empty_results(self, call: Call) -> list[torch.Tensor]:
        x, inputs = call.arrays[0], dict(zip(self.operation.inputs, call.arrays, strict=True))
        results = []
        for like in self._results:
            if like == "coeffs":
                coeffs = call.tables[0].arrays[0]
                results.append(coeffs.new_empty(coeffs.shape))
            elif like == "values":
                results.append(x.new_empty((*x.shape, columns_of(call.tables[0]))))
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


class _Backward(Operator):
    """An operator's backward kernel. Only a graph that was traced with it differentiates it."""

    def __init__(self, forward: Operator) -> None:
        super().__init__(BACKWARD[forward.operation])
        self._forward = forward

    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        return second_gradients(self._forward, call, grads)


def _like_coeffs(sums: torch.Tensor, source: Source) -> torch.Tensor:
    """Sums that are in AoS order, in the layout and on the device of the coefficients."""
    coeffs = source.arrays[0]
    if from_text(source.settings).soa:
        sums = sums.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    if coeffs.ndim == 1:
        sums.resize_(sums.numel())  # An operator's result must not be a view.
    return sums if sums.device == coeffs.device else sums.to(coeffs.device)


def _has_traced_bad_points(source: Source) -> bool:
    """Whether a compiled graph was given bad points, which give NaN on the CPU as on a GPU."""
    if not (source.arrays and from_text(source.settings).traced and source.arrays[1].is_cpu):
        return False
    points = source.arrays[1]
    return not ((points[:-1] <= points[1:]).all() and points[1:-1].isfinite().all())
