"""Loads libpace, and turns its status codes into exceptions."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

try:
    from _libpace import declarations
except ImportError as missing:
    raise ImportError(
        "pypace's compiled library is not installed: run `pip install .` in the checkout"
    ) from missing

LIBRARY_DIR: str = os.path.dirname(os.path.abspath(declarations.__file__))

ffi: Any = declarations.ffi
lib: Any = ffi.dlopen(os.path.join(LIBRARY_DIR, "libpace.so"))

CPU = -1
"""The device number of host memory; GPUs have their CUDA ordinals."""


class CaptureError(RuntimeError):
    """The call cannot be part of a CUDA graph."""


_EXCEPTIONS: dict[int, type[Exception]] = {
    lib.PACE_ERROR_ARGUMENT: ValueError,
    lib.PACE_ERROR_MEMORY: MemoryError,
    lib.PACE_ERROR_CAPTURE: CaptureError,
}


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode())


VERSION = text(lib.pace_version())


def check(status: int) -> None:
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(text(lib.pace_last_error()))


def new_context(device: int, stream: int, flags: int = 0) -> Any:
    """A `pace_context*`."""
    if device == CPU:
        return ffi.new("pace_context*", (lib.PACE_CPU, 0, 0, 0, 0, flags))
    return ffi.new("pace_context*", (lib.PACE_CUDA, device, stream, 0, 0, flags))


def device_name(device: int) -> str:
    return "the host" if device == CPU else f"GPU {device}"


class BuildInfo(NamedTuple):
    """What `build_info` reports."""

    version: str
    backends: tuple[str, ...]
    cuda_architectures: tuple[str, ...]
    devices: tuple[str, ...]
    """The names of the GPUs, by ordinal."""
    no_gpu_reason: str | None


def build_info() -> BuildInfo:
    """libpace's version, the back ends that it was built with and the GPUs that it sees.

    >>> build_info().backends[0]
    'cpu'
    """
    count, name = ffi.new("int32_t*"), ffi.new("char[256]")
    reason = text(lib.pace_last_error()) if lib.pace_cuda_device_count(count) else None
    devices = []
    for device in range(count[0]):
        check(lib.pace_cuda_device_name(device, name, len(name)))
        devices.append(text(name))
    architectures = tuple(text(lib.pace_cuda_architectures()).split())
    backends = ("cpu", "cuda") if architectures else ("cpu",)
    return BuildInfo(VERSION, backends, architectures, tuple(devices), reason)


def get_include() -> str:
    """The folder that holds `pace.h`, for a C compiler's `-I`.

    >>> os.listdir(get_include())
    ['pace.h']
    """
    return os.path.join(LIBRARY_DIR, "include")


def get_library_dir() -> str:
    """The folder that holds `libpace.so`, for a linker's `-L` and `-rpath`.

    >>> "libpace.so" in os.listdir(get_library_dir())
    True
    """
    return LIBRARY_DIR
