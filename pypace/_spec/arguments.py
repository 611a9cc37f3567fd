"""Checks on the plain arguments that tables, fitting, hardware and files share."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np


def describe(value: Any) -> str:
    """A value from a file, short enough for an error message."""
    if isinstance(value, list | dict):
        return f"a list of {len(value)}" if isinstance(value, list) else "an object"
    import json  # Only errors need it, and it would slow `import pypace`.

    return f"{json.dumps(value):.40}"


def require_choice(value: object, choices: Collection[object], name: str) -> None:
    if not isinstance(value, str | None) or value not in choices:
        expected = ", ".join(map(repr, choices))
        found = describe(value) if isinstance(value, list | dict) else f"{value!r:.60}"
        raise ValueError(f"{name} is {found}; expected one of {expected}")


def checked_count(value: Any, name: str, least: int, most: int | None = None) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if count < least or (most is not None and count > most):
        expected = f"{least} or more" if most is None else f"{least} to {most}"
        raise ValueError(f"{name} is {count}; expected {expected}")
    return count


def dtype_name(dtype: Any) -> str:
    """A name, from a name or a dtype of NumPy, JAX or PyTorch."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)
