"""PyTorch tensors that have memory, read through their attributes."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from pypace._arrays.base import Library, Stream, View
from pypace._binding import CPU
from pypace._frameworks.torch._private import (
    PLAIN_TYPES,
    current_stream,
    has_tangent,
    is_zero_tensor,
)
from pypace._spec.dtypes import CODES

_NAMES = {getattr(torch, name): name for name in CODES}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


class Torch(Library):
    name = "torch"

    def adopt(self, value: Any, name: str) -> Any:
        return value.clone() if value.is_neg() or is_zero_tensor(value) else value

    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and this call would drop its gradient: pass {name}.detach()"
            )
        if has_tangent(array):
            raise ValueError(
                f"{name} has a tangent, and this call would drop it: pass {name}.detach()"
            )
        if array.layout is not torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else array.layout
            raise TypeError(f"{name} is a {kind} tensor; expected a dense one")
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{name} is on the {array.device} device; expected cpu or cuda")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(array).__name__}, which has no memory of its own")
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view: call .resolve_neg() on it")
        device = array.get_device()
        size = array.element_size()
        strides = tuple([stride * size for stride in array.stride()])
        writable = self.is_writable(array)
        dtype, shape = dtype_name(array.dtype), tuple(array.shape)
        return View(array.data_ptr(), dtype, shape, strides, device, writable, array)

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)

    def to_host(self, array: Any) -> Any:
        return array.cpu()

    def current_stream(self, device: int) -> int:
        return int(current_stream(device))

    def use_stream(self, stream: Stream, like: Any) -> contextlib.AbstractContextManager[object]:
        if not like.is_cuda:
            return contextlib.nullcontext()
        if stream.handle in (0, 1):
            return torch.cuda.stream(torch.cuda.default_stream(like.device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, like.device))  # type: ignore[no-untyped-call]

    def written(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    # These are most of what a small call costs. A sparse tensor is not contiguous, or raises.

    def contiguous_key(self, x: Any) -> Hashable | None:
        if (
            type(x) not in PLAIN_TYPES
            or (x.requires_grad and torch.is_grad_enabled())
            or x.is_nested
            or x.is_neg()
            or is_zero_tensor(x)
            or not x.is_contiguous()
        ):
            return None
        if x.is_cuda:
            device = x.get_device()
            return x.dtype, device, current_stream(device)
        return (x.dtype, CPU, 0) if x.is_cpu else None

    def array_key(self, array: Any, with_address: bool = True) -> Hashable | None:
        if (
            type(array) not in PLAIN_TYPES
            or (array.requires_grad and torch.is_grad_enabled())
            or array.is_neg()
        ):
            return None
        try:
            address = with_address and array.data_ptr()
            return address, array.device, array.dtype, array.shape, array.stride()
        except RuntimeError:  # It is sparse or nested.
            return None

    def layout_key(self, array: Any) -> Hashable | None:
        return self.array_key(array, False)

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]
    new_result = staticmethod(torch.empty_like)  # type: ignore[assignment]

    def is_writable(self, array: Any) -> bool:
        return not array.is_inference() or torch.is_inference_mode_enabled()

    def stream_key(self, x: Any) -> int:
        return current_stream(x.get_device()) if x.is_cuda else 0

    def start_result(self, x: Any) -> tuple[Any, int, int, int]:
        result = torch.empty_like(x)
        return result, x.numel(), x.data_ptr(), result.data_ptr()


LIBRARY = Torch()
