"""Prints expressions as `@triton.jit` functions.

Such a function takes no arrays, so it has to carry its own. A warp holds a short one in a register,
an entry in each lane, and reads it with a shuffle. A long one is part of the kernel's code.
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

LANES = 32
"""An array of up to so many entries is read at its index modulo this."""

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
    "fmod": "libdevice.fmod({}, {})",  # Triton's % is not exact on a GPU.
}
_SHUFFLE = "shfl.sync.idx.b32 {}, {}, $2, 31, -1;"
_SHUFFLES = {
    "float32": _SHUFFLE.format("$0", "$1"),
    "float64": f"{{ .reg .b32 a, b; mov.b64 {{a, b}}, $1; {_SHUFFLE.format('a', 'a')} "
    f"{_SHUFFLE.format('b', 'b')} mov.b64 $0, {{a, b}}; }}",
}

# The interpreter runs no PTX. It reads arrays from here, by their addresses.
_interpreted_arrays: dict[bytes, Any] = {}


def is_interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def operation(template: str, dtype: str, *operands: Node) -> Node:
    """A node that only Triton has. Its operands go where the template has braces."""
    return Node("triton", dtype, operands, template)


def ptx(code: str, dtype: str, *operands: Node) -> Node:
    """A node that is this PTX, where $0 is the result."""
    escaped = code.replace("{", "{{").replace("}", "}}")
    return operation(_asm(escaped, dtype, *[("{}", o.dtype) for o in operands]), dtype, *operands)


def jit(parameters: str, body: str) -> Any:
    """The function with this text. Its attribute `shuffles` says whether it reads other lanes."""
    # Triton tells functions apart by their names, and reads their text as a traceback would.
    name = "pace_" + hashlib.sha256(f"{parameters}{body}".encode()).hexdigest()[:16]
    text, file = f"def {name}({parameters}):\n{textwrap.indent(body, '    ')}\n", f"<{name}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(text, file, "exec"), scope)
    function = triton.jit(scope[name])
    function.shuffles = "shfl." in body
    return function


@keeping_subnormals()
def statements(results: Sequence[Node], numbers: Numbers) -> tuple[str, list[str]]:
    """The lines that compute the results, and the results' names."""
    printer = _Printer(numbers)
    names = walk(results, printer.emit)
    return "".join(printer.lines), names


def _literal(value: Any, dtype: str) -> str:
    # A plain tl.full would lose the sign of -0.
    if dtype in INTEGERS and not (math.isfinite(value) and value):
        bits = _literal(int(np.array(value, dtype).view(INTEGERS[dtype])), INTEGERS[dtype])
        return f"{bits}.to(tl.{dtype}, bitcast=True)"
    return f"tl.full((), {value!r}, tl.{dtype})"


def _asm(code: str, dtype: str, *operands: tuple[str, str], is_pure: bool = True) -> str:
    """A call of this PTX. Each operand comes with its dtype."""
    kinds = ",".join("l" if "64" in kind else "r" for kind in (dtype, *(o[1] for o in operands)))
    names = ", ".join(name for name, _ in operands)
    return f'tl.inline_asm_elementwise("{code}", "={kinds}", [{names}], tl.{dtype}, {is_pure}, 1)'


class _Printer:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._names: dict[str, str] = {}
        self.lines: list[str] = []

    def emit(self, node: Node, *operands: str) -> str:
        if node.operation == "input":
            return str(node.detail)
        if node.operation == "constant":
            return self._define(_literal(node.detail, node.dtype))
        if node.operation == "read":
            return self._read(node.dtype, *node.detail, *operands)
        template = node.detail if node.operation == "triton" else _TEMPLATES[node.operation]
        if node.operation == "fmod" and is_interpreting():
            template = "{} % {}"
        return self._define(template.format(*operands, dtype=node.dtype))

    def _define(self, value: str) -> str:
        if value not in self._names:
            self._names[value] = f"v{len(self.lines)}"
            self.lines.append(f"{self._names[value]} = {value}\n")
        return self._names[value]

    def _read(self, dtype: str, array: str, offset: int, index: str | None = None) -> str:
        values = self._numbers[array]
        if index is None:
            return self._define(_literal(values[offset].item(), dtype))
        if is_interpreting():
            return self._load_from_host(values[offset:], dtype, index)
        if len(values) - offset <= LANES:
            return self._shuffle(values[offset:].tolist(), dtype, index)
        size, items = values.itemsize, ",".join(map(str, values.view(f"u{values.itemsize}")))
        declaration = f".global .align {size} .u{8 * size} entries[{len(values)}] = {{{items}}};"
        start = self._define(_asm(f"{{ {declaration} mov.u64 $0, entries; }}", "int64"))
        load = f"mad.wide.u32 a, $2, {size}, $1; ld.global.nc.u{8 * size} $0, [a+{offset * size}];"
        operands = (start, "int64"), (index, "int32")
        return self._define(_asm(f"{{ .reg .u64 a; {load} }}", dtype, *operands))

    def _shuffle(self, values: list[float], dtype: str, index: str) -> str:
        lane = self._define(_asm("mov.u32 $0, %laneid;", "int32"))
        held = self._define(_literal(values[0], dtype))
        for place, value in enumerate(values[1:], 1):
            held = self._define(f"tl.where({lane} == {place}, {_literal(value, dtype)}, {held})")
        # It is called impure so that no compiler moves it into a divergent branch.
        operands = (held, dtype), (index, "int32")
        return self._define(_asm(_SHUFFLES[dtype], dtype, *operands, is_pure=False))

    def _load_from_host(self, values: Any, dtype: str, index: str) -> str:
        if len(values) <= LANES:
            values, index = np.resize(values, LANES), f"({index} & {LANES - 1})"
        values = np.ascontiguousarray(values, dtype)
        address = _interpreted_arrays.setdefault(values.tobytes(), values).ctypes.data
        start = f"{_literal(address, 'int64')}.to(tl.pointer_type(tl.{dtype}))"
        return self._define(f"tl.load({start} + {index})")
