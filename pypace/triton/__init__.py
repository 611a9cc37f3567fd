"""Tables inside Triton kernels."""

from __future__ import annotations

import textwrap
from typing import Any

try:
    import triton  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "pypace.triton needs Triton: pip install 'pypace[triton]'", name="triton"
    ) from error

from pypace._inline.evaluation import Evaluator
from pypace._inline.nodes import argument, round_to
from pypace._inline.numbers import numbers_of, require_printable
from pypace._inline.triton import jit, statements
from pypace._spec.definition import Definition
from pypace._spec.dtypes import CODES, arithmetic_dtype
from pypace._table import Table

__all__ = ["function"]


def function(table: Table) -> Any:
    """The table as a `@triton.jit` function `f(x)`, which gives the table's own bits.

    x is a block of any shape in float16, bfloat16, float32 or float64, and the result is like it.
    A hardware table rounds x to its format first. Make the function outside the kernel, which can
    take it as a global or as a `tl.constexpr` argument.

    Raises:
        ValueError: The table has more than 65,536 coefficients.
    """
    if not isinstance(table, Table):
        raise TypeError(
            f"table is a {type(table).__name__}; expected a Table, such as pypace.fit('gelu')"
        )
    require_printable(table.definition)
    branches = "el".join(
        f"if x.dtype == tl.{dtype}:\n{textwrap.indent(_branch(table.definition, dtype), '    ')}\n"
        for dtype in CODES
    )
    refusal = 'tl.static_assert(False, "x must be float16, bfloat16, float32 or float64")'
    return jit("x", f"{branches}else:\n    {refusal}\nreturn y")


def _branch(definition: Definition, dtype: str) -> str:
    """The lines that set y, for x of this dtype."""
    wide = arithmetic_dtype(dtype)
    y = Evaluator.of(definition).evaluate(argument("wide", wide), dtype)
    if y.dtype == "float64":  # Triton would round it twice on the way to 16 bits.
        y = round_to(y, dtype)
    lines, (name,) = statements([y], numbers_of(definition, dtype))
    return f"wide = x.to(tl.{wide})\n{lines}y = {name}.to(x.dtype)"
