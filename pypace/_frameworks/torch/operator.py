"""Registers an operator with PyTorch's dispatcher, so that it behaves like a built-in one.

`torch.library`'s own helpers know no forward mode, and would give silent zeros under `jvp`. Here
the Autograd kernel records one level of differentiation and passes the call on, as ATen's do. That
one kernel serves autograd, `torch.func`, `torch.compile` and exported programs.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from pypace._arrays.torch import PLAIN_TYPES

_C: Any = torch._C
_LIBRARY = torch.library.Library("pypace", "FRAGMENT")  # type: ignore[no-untyped-call]
# Results take x's strides, which a compiler must therefore keep.
_TAGS = (
    torch.Tag.pt2_compliant_tag,
    getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order),
)
_BATCHED = _C.DispatchKeySet(_C.DispatchKey.FuncTorchBatched)

_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._is_torch_function_mode_enabled
_has_storage = _C._has_storage
_is_jit_tracing = _C._is_tracing
_is_transforming = _C._are_functorch_transforms_active


class GradientError(RuntimeError, ValueError):
    """A gradient was asked for that cannot be given."""


def is_watched() -> bool:
    """Whether a tracer, mode or transform has to see the call."""
    return (
        is_dynamo_compiling()
        or _dispatch_modes()
        or _function_modes()
        or _is_transforming()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def have_memory(values: Sequence[Any]) -> bool:
    """Whether libpace can read every tensor among `values` as it is."""
    for value in values:
        if isinstance(value, torch.Tensor) and not (
            type(value) in PLAIN_TYPES
            and (value.is_cuda or value.is_cpu)
            and _has_storage(value)
            and not value._is_zerotensor()
        ):
            return False
    return True


def need_grad(values: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, torch.Tensor) and value.requires_grad:
                return True
    return False


class Operator(abc.ABC):
    """Its arguments are tensors or None, then settings. It is called by position."""

    schema: ClassVar[str]
    tensor_count: ClassVar[int]

    def __init__(self) -> None:
        name = self.schema.partition("(")[0]
        _LIBRARY.define(self.schema, tags=_TAGS)  # type: ignore[no-untyped-call]
        self.overload = getattr(torch.ops.pypace, name).default
        self._record = _recorder(self)
        kernels = {
            "CPU": self._backend_kernel,
            "CUDA": self._backend_kernel,
            "Autograd": self._autograd_kernel,
            "FuncTorchBatched": self._vmap_kernel,
        }
        for key, kernel in kernels.items():
            _LIBRARY.impl(name, kernel, key)  # type: ignore[no-untyped-call]
        torch.library.register_fake(self.overload, self.fake, lib=_LIBRARY)

    def __call__(self, *args: Any) -> Any:
        """Skips the dispatcher, which costs more than a launch, where nothing would notice."""
        tensors = args[: self.tensor_count]
        if is_watched() or not have_memory(tensors):
            return self.overload(*args)
        if need_grad(tensors):
            return self._record(self.launch, *args)
        return self.launch(*args)

    @abc.abstractmethod
    def launch(self, *args: Any) -> Any:
        """The result for tensors that have memory."""

    @abc.abstractmethod
    def fake(self, *args: Any) -> Any:
        """An empty result, with `launch`'s strides."""

    @abc.abstractmethod
    def backward(self, args: Sequence[Any], wanted: Sequence[bool], grad: Any) -> Sequence[Any]:
        """The gradients of the first arguments, from differentiable operations."""

    @abc.abstractmethod
    def tangent(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The result's tangent. A tangent of None is zero, and at least one is not None."""

    def batched(self, size: int, args: Sequence[Any], dims: Sequence[int | None]) -> Any:
        """The results along dimension 0, for arguments that are batched along `dims`."""
        pairs = list(zip(args, dims, strict=True))
        if not size:  # an empty sum gives an argument of the right shape
            return self(*(a if d is None else a.sum(d) for a, d in pairs))[None][:0]
        samples = ([a if d is None else a.select(d, i) for a, d in pairs] for i in range(size))
        return torch.stack([self(*sample) for sample in samples])

    def _backend_kernel(self, *args: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.launch(*args)
        with torch.no_grad():
            return self.launch(*args)

    def _autograd_kernel(self, *args: Any) -> Any:
        if not _is_transforming():
            return self._record(self._below_autograd, *args)
        modes = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            return self._record(functools.partial(self._outer_levels, *modes), *args)

    def _below_autograd(self, *args: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return self.overload(*args)

    def _outer_levels(self, reverse: bool, forward: bool, *args: Any) -> Any:
        """A Function turns both modes off, but the transforms around this one need the caller's."""
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
            return self._below_autograd(*args)

    def _vmap_kernel(self, *args: Any) -> Any:
        level = _C._functorch.current_level()
        pairs = [
            _C._functorch._unwrap_batched(arg, level) if torch.is_tensor(arg) else (arg, None)
            for arg in args
        ]
        sizes = [arg.shape[dim] for arg, dim in pairs if dim is not None]
        with _C._ExcludeDispatchKeyGuard(_BATCHED):
            if not sizes:
                return self.overload(*args)
            results = self.batched(sizes[0], *zip(*pairs, strict=True))
        if isinstance(results, tuple):
            return tuple(_C._functorch._add_batch_dim(result, 0, level) for result in results)
        return _C._functorch._add_batch_dim(results, 0, level)


def batch_first(tensor: Any, dim: int | None, size: int) -> Any:
    """A view with the batch in dimension 0, whether or not the tensor had one."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _recorder(operator: Operator) -> Callable[..., Any]:
    """`record(run, *args)` gives `run(*args)` a place in the innermost autograd graph."""
    count = operator.tensor_count

    def forward(ctx: Any, run: Callable[..., Any], *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        # A plan is a constant. `_eager` does not save it either, and a checkpoint may take one
        # route forward and the other to recompute.
        saved = [None if arg is None or arg.dtype == torch.uint8 else arg for arg in args[:count]]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.plans = [arg if kept is None else None for arg, kept in zip(args, saved, strict=False)]
        ctx.settings = args[count:]
        return run(*args)

    def tensors(ctx: Any) -> list[Any]:
        saved = ctx.saved_tensors
        return [
            ctx.plans[index] if saved[index] is None else saved[index] for index in range(count)
        ]

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        args, wanted = (*tensors(ctx), *ctx.settings), ctx.needs_input_grad[1:]
        results: Sequence[Any] = ()
        if any(grad is not None for grad in grads):
            results = operator.backward(args, wanted, grads if len(grads) > 1 else grads[0])
        return None, *results, *[None] * (len(args) - len(results))

    def jvp(ctx: Any, _run: None, *tangents: Any) -> Any:
        # Without forward mode on, a `jvp` around this one would take the tangent for a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                tensor if tangent is None else forward_ad.unpack_dual(tensor, level=0).primal  # type: ignore[no-untyped-call]
                for tensor, tangent in zip(tensors(ctx), tangents, strict=False)
            ]
            return operator.tangent((*primals, *ctx.settings), tangents)

    rules: list[Callable[..., Any]] = [forward, backward, jvp]
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    function = type(f"Pace{type(operator).__name__}", (torch.autograd.Function,), methods)
    # Function.apply would send the call through torch.func's levels a second time.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]
