"""Prints expressions as `@triton.jit` functions.

Such a function has no memory to read, so a warp holds an array in a register, an entry in each
lane, and reads it with a shuffle.
"""

from __future__ import annotations

import hashlib
import linecache
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from pypace._inline.nodes import INTEGERS, Node, walk
from pypace._inline.numbers import Numbers
from pypace._spec.subnormals import keeping_subnormals

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"pypace needs Triton 3.6 or later, but this is {triton.__version__}")

_LANES = 32

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "fma": "tl.fma({}, {}, {})",
    "abs": "tl.abs({})",
    "select": "tl.where({}, {}, {})",
    "convert": "{}.to(tl.{dtype})",
    "bitcast": "{}.to(tl.{dtype}, bitcast=True)",
    "fmod": "libdevice.fmod({}, {})",  # Triton's % is not exact on a GPU
    # Attention uses these two as well.
    "exp2": "tl.exp2({})",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
}

# A conversion of two numbers is several times as quick as that of one. These need Ampere.
_ROUNDINGS = {
    "bfloat16": "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;",
    "float16": "{ .reg .b32 r; .reg .b16 a, b; cvt.rn.f16x2.f32 r, $1, $1; mov.b32 {a, b}, r; "
    "cvt.f32.f16 $0, a; }",
}
_LANE = 'tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)'
_SHUFFLES = {
    "float32": '"shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r"',
    "float64": '"{ .reg .b32 a, b; mov.b64 {a, b}, $1; shfl.sync.idx.b32 a, a, $2, 31, -1; '
    'shfl.sync.idx.b32 b, b, $2, 31, -1; mov.b64 $0, {a, b}; }", "=d,d,r"',
}


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def jit(parameters: str, body: str) -> Any:
    """The function with this text."""
    # Triton tells functions apart by their names, and reads their text as a traceback would.
    name = "pace_" + hashlib.sha256(f"{parameters}{body}".encode()).hexdigest()[:16]
    text, file = f"def {name}({parameters}):\n{textwrap.indent(body, '    ')}\n", f"<{name}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope[name])


@keeping_subnormals()
def statements(
    results: Sequence[Node], numbers: Numbers, quick: bool = False
) -> tuple[str, list[str]]:
    """The lines that compute the results, and the results' names.

    With `quick`, the GPU itself rounds to 16 bits, which it can do only for a float32.
    """
    printer = _Printer(numbers)
    knows = ["round_to_16_bits"] if quick and not printer.is_interpreting else []
    names = walk(results, printer.emit, knows)
    return "".join(printer.lines), names


def _literal(value: Any, dtype: str) -> str:
    if dtype in INTEGERS and not (math.isfinite(value) and value):  # tl.full would lose a -0
        bits = _literal(int(np.array(value, dtype).view(INTEGERS[dtype])), INTEGERS[dtype])
        return f"{bits}.to(tl.{dtype}, bitcast=True)"
    return f"tl.full((), {value!r}, tl.{dtype})"


class _Printer:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._names: dict[str, str] = {}
        self.is_interpreting = is_interpreting()
        self.lines: list[str] = []

    def emit(self, node: Node, *operands: str) -> str:
        if node.operation == "input":
            return str(node.detail)
        if node.operation == "constant":
            return self._define(_literal(node.detail, node.dtype))
        if node.operation == "read":
            array, offset = node.detail
            values = self._numbers[array][offset:].tolist()
            if operands:
                return self._read(values, node.dtype, *operands)
            return self._define(_literal(values[0], node.dtype))
        if node.operation == "round_to_16_bits":
            rounding = f'"{_ROUNDINGS[node.detail]}", "=r,r", [{operands[0]}], tl.float32, True, 1'
            return self._define(f"tl.inline_asm_elementwise({rounding})")
        template = _TEMPLATES[node.operation]
        if node.operation == "fmod" and self.is_interpreting:
            template = "{} % {}"
        return self._define(template.format(*operands, dtype=node.dtype))

    def _define(self, value: str) -> str:
        if value not in self._names:
            self._names[value] = f"v{len(self.lines)}"
            self.lines.append(f"{self._names[value]} = {value}\n")
        return self._names[value]

    def _read(self, values: list[float], dtype: str, index: str) -> str:
        # The interpreter has no warps, so there each element takes the part of the lane it wants.
        lane = self._define(f"{index} % {_LANES}" if self.is_interpreting else _LANE)
        result = ""
        for start in range(0, len(values), _LANES):
            first, *others = (_literal(value, dtype) for value in values[start : start + _LANES])
            held = self._define(first)
            for place, value in enumerate(others, 1):
                is_place = self._define(f"{lane} == {place}")
                held = self._define(f"tl.where({is_place}, {value}, {held})")
            if not self.is_interpreting:
                # It is called impure so that no compiler moves it into a divergent branch.
                shuffle = f"{_SHUFFLES[dtype]}, [{held}, {index}], tl.{dtype}, False, 1"
                held = self._define(f"tl.inline_asm_elementwise({shuffle})")
            result = (
                self._define(f"tl.where({index} < {start}, {result}, {held})") if start else held
            )
        return result
