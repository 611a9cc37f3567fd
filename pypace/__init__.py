"""Piecewise polynomial approximation at memory speed, on GPUs and CPUs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pypace import _released  # noqa: F401
from pypace._binding import VERSION as _VERSION
from pypace._binding import build_info, get_include, get_library_dir
from pypace._functions import aos2soa, layer_norm, pwpa, pwpa_base, rms_norm, soa2aos, softmax
from pypace._table import Table, load

if TYPE_CHECKING:
    from pypace import hardware
    from pypace.fitting import fit, fit_samples

__all__ = [
    "Table",
    "aos2soa",
    "build_info",
    "fit",
    "fit_samples",
    "get_include",
    "get_library_dir",
    "hardware",
    "layer_norm",
    "load",
    "pwpa",
    "pwpa_base",
    "rms_norm",
    "soa2aos",
    "softmax",
]

__version__ = _VERSION

_pwpa = pwpa_base  # This is torchPACE's name for it.

# Imported on first use, which keeps SciPy and the frameworks out of `import pypace`.
_LAZY_FUNCTIONS = {"fit": "pypace.fitting", "fit_samples": "pypace.fitting"}
_LAZY_MODULES = ("hardware", "torch", "triton")


def __getattr__(name: str) -> Any:
    if name in _LAZY_FUNCTIONS:
        return getattr(importlib.import_module(_LAZY_FUNCTIONS[name]), name)
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
