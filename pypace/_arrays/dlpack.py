"""Any other DLPack producer. Its capsule is only borrowed: held, and never renamed."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from pypace._arrays.base import Library, Stream, View
from pypace._arrays.numpy import named_dtype, refuse_more_than_numbers
from pypace._binding import CPU, ffi

_HOST_DEVICES = (1, 3)  # These are kDLCPU and kDLCUDAHost.
_GPU_DEVICES = (2, 13)  # These are kDLCUDA and kDLCUDAManaged.
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL_CODE = 6
_READ_ONLY, _IS_COPIED = 1, 2
_LEGACY_DEFAULT_STREAM = 1

# Prototypes of our own: those on ctypes.pythonapi are shared with every other package.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_stream: ContextVar[int | None] = ContextVar("pypace_stream", default=None)


def _export(array: Any, **options: Any) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except (TypeError, NotImplementedError):  # The producer is older than DLPack 1.0.
        return array.__dlpack__(**options)


def _device(kind: int, ordinal: int, name: str) -> int:
    if kind in _HOST_DEVICES:
        return CPU
    if kind in _GPU_DEVICES:
        return int(ordinal)
    raise ValueError(f"{name} is on DLPack device type {int(kind)}; expected the CPU or a CUDA GPU")


def _dtype_name(dtype: Any) -> str:
    if dtype.code == _BOOL_CODE:
        return "bool"
    kind = _TYPE_CODES.get(dtype.code, f"DLPack code {dtype.code} of width ")
    return f"{kind}{dtype.bits}" + (f"x{dtype.lanes}" if dtype.lanes != 1 else "")


def _open(capsule: Any, name: str) -> tuple[Any, int]:
    """The capsule's DLTensor and flags."""
    kind = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if kind == b"dltensor":
        return ffi.cast("DLManagedTensor*", _capsule_pointer(capsule, kind)).dl_tensor, 0
    if kind != b"dltensor_versioned":
        raise TypeError(f"{name}.__dlpack__() gave {capsule!r}; expected an unused DLPack capsule")
    managed = ffi.cast("DLManagedTensorVersioned*", _capsule_pointer(capsule, kind))
    if managed.version.major != 1:
        raise TypeError(f"{name} exports DLPack {managed.version.major}; expected version 1")
    return managed.dl_tensor, managed.flags


class _OnHost:
    """A GPU array's own copy to the host. `np.from_dlpack` has no bfloat16, and needs NumPy 2.1."""

    def __init__(self, array: Any) -> None:
        try:
            self._capsule = array.__dlpack__(max_version=(1, 0), dl_device=self.__dlpack_device__())
            if _open(self._capsule, "the array")[0].device.device_type not in _HOST_DEVICES:
                raise BufferError("it stayed on the GPU")
        except (TypeError, NotImplementedError, BufferError) as error:
            raise TypeError(
                f"a {type(array).__name__} on a GPU cannot be read on the host ({error}): "
                "copy it to the host first"
            ) from None

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST_DEVICES[0], 0

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


class DLPack(Library):
    name = "dlpack"
    is_foreign = True

    def adopt(self, value: Any, name: str) -> Any:
        refuse_more_than_numbers(value, name)
        return value

    def view(self, array: Any, name: str, stream: int | None = None) -> View:
        options = {}
        kind, ordinal = array.__dlpack_device__()
        if _device(kind, ordinal, name) != CPU:
            consumer = _stream.get() if stream is None else stream
            options["stream"] = consumer or _LEGACY_DEFAULT_STREAM
        capsule = _export(array, **options)
        tensor, flags = _open(capsule, name)
        shape = tuple(tensor.shape[d] for d in range(tensor.ndim))
        if tensor.strides:
            steps = [tensor.strides[d] for d in range(tensor.ndim)]
        else:
            steps = list(itertools.accumulate(shape[::-1], operator.mul, initial=1))[-2::-1]
        # Some producers divide a negative stride as if it were unsigned. Wrapping around at
        # 64 bits undoes that.
        strides = tuple(ctypes.c_int64(step * (tensor.dtype.bits // 8)).value for step in steps)
        if not tensor.data and 0 not in shape:
            raise ValueError(f"{name} has shape {shape} but exports no memory")
        return View(
            tensor.data + tensor.byte_offset,
            _dtype_name(tensor.dtype),
            shape,
            strides,
            _device(tensor.device.device_type, tensor.device.device_id, name),
            not flags & (_READ_ONLY | _IS_COPIED),
            capsule,
        )

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
            where = {"device": like.device} if hasattr(like, "device") else {}
            kind = getattr(namespace, dtype, None)
            return namespace.empty(shape, dtype=like.dtype if kind is None else kind, **where)
        if like.__dlpack_device__()[0] in _HOST_DEVICES:
            return np.empty(shape, named_dtype(dtype))
        raise ValueError(
            f"a {type(like).__name__} has no __array_namespace__ to allocate GPU memory with: "
            "call pwpa with out= and with coeffs and partition_points on x's device"
        )

    def empty_like(self, array: Any, view: View) -> Any:
        return self.empty(view.shape, view.dtype, array)

    def to_host(self, array: Any) -> Any:
        return _OnHost(array)

    def current_stream(self, device: int) -> int:
        return _stream.get() or 0

    def knows_its_stream(self) -> bool:
        return _stream.get() is not None

    @contextlib.contextmanager
    def use_stream(self, stream: Stream, like: Any) -> Iterator[None]:
        token = _stream.set(stream.handle)
        try:
            yield
        finally:
            _stream.reset(token)


LIBRARY = DLPack()
