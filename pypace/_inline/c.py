"""Prints a table as a C function that needs no library."""

from __future__ import annotations

import math
import re
import textwrap
from typing import Any

import numpy as np

from pypace._inline.evaluation import Evaluator
from pypace._inline.nodes import INTEGERS, Node, argument, walk
from pypace._inline.numbers import Numbers, numbers_of, require_printable
from pypace._spec.definition import Definition
from pypace._spec.dtypes import arithmetic_dtype
from pypace._spec.identifiers import identifier_near, is_free_identifier
from pypace._spec.subnormals import keeping_subnormals

_TEXT = """\
/* A piecewise polynomial, written by pypace: {summary}.
 * It is C99, C++ and CUDA. Options such as -ffast-math or -ftz change its results. */
#ifndef PYPACE_INLINE_{name}
#define PYPACE_INLINE_{name}

#ifndef __CUDACC_RTC__
#include <math.h>
#include <string.h>
#endif

#ifdef __CUDACC__
__host__ __device__
#endif
static inline {type} {name}({type} x) {{
{body}
}}

#endif
"""

_TYPES = {
    "bool": "int",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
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
    "fma": "fma{f}({}, {}, {})",
    "fmod": "fmod{f}({}, {})",
    "abs": "fabs{f}({})",
    "select": "{} ? {} : {}",
    "convert": "({type}){}",
}

# The keywords, and what the two headers and CUDA declare. A function may have the suffix f or l.
_TAKEN = re.compile(
    r"""
    _.* | .*__.* | (?:FP|M|HUGE|MATH|PYPACE)_.* | INFINITY | NAN | NULL | math_errhandling | main
    | std | (?:size|float|double|wchar|char8|char16|char32)_t | u?(?:char|short|int|long)[1-4]?
    | (?:float|double)[1-4]? | dim3 | (?:thread|block)Idx | (?:block|grid)Dim | warpSize
    | align(?:as|of) | (?:and|or|xor|not)(?:_eq)? | asm | auto | bit(?:and|or) | bool | break | case
    | catch | class | compl | concept | const(?:eval|expr|init)? | continue | decltype | default
    | (?:const|dynamic|reinterpret|static)_cast | co_(?:await|return|yield) | delete | do | else
    | enum | explicit | export | extern | false | for | friend | goto | if | inline | mutable
    | namespace | new | noexcept | nullptr | operator | private | protected | public | register
    | requires | restrict | return | (?:un)?signed | sizeof | static(?:_assert)? | struct | switch
    | template | this | thread_local | throw | true | try | type(?:def|id|name|of) | union | using
    | virtual | void | volatile | while | mem(?:chr|cmp|c?cpy|move|set)
    | r?index | ffs | b(?:cmp|copy|zero)
    | str(?:n?cat|r?chr|n?cmp|coll|n?cpy|c?spn|n?dup|error|n?len|pbrk|sep|str|tok|xfrm)
    | is(?:finite|inf|nan|normal|greater|less|unordered)\w* | fpclassify | signbit | signgam
    | (?: a?(?:sin|cos|tan)(?:h|pi)? | atan2 | sincos | exp(?:2|10|m1)? | log(?:2|10|1p|b)? | ilogb
        | r?(?:sqrt|cbrt|hypot) | pow | erf(?:c|cx|inv|cinv)? | [lt]?gamma | [jy][01n] | f?abs
        | ceil | floor | trunc | l{0,2}r(?:int|ound) | nearbyint | f(?:mod|dim|ma) | f?m(?:in|ax)
        | rem(?:ainder|quo) | modf | (?:fr|ld)exp | scalb(?:l?n)? | copysign | nan | finite | drem
        | next(?:after|toward) | significand | normcdf(?:inv)? | r?norm | div | rand
      )[fl]?
    """,
    re.VERBOSE,
)


def function_name(text: str) -> str:
    """A name that a C function can have, as near the text as may be."""
    return identifier_near(text, _TAKEN)


@keeping_subnormals()
def source(definition: Definition, name: str, language: str = "c") -> str:
    """The text of a header that defines the function `name`."""
    if language != "c":
        raise ValueError(f"language is {language!r}; expected 'c'")
    if not is_free_identifier(name, _TAKEN):
        raise ValueError(
            f"name is {name!r}; expected an identifier that C, C++ and CUDA do not use "
            f"themselves, such as {function_name(name)!r}"
        )
    require_printable(definition)
    dtype = arithmetic_dtype(definition.dtype)
    printer = _Printer(numbers_of(definition, dtype))
    (result,) = walk([Evaluator.of(definition).evaluate(argument("x", dtype), dtype)], printer.emit)
    body = "\n".join([*printer.arrays.values(), *printer.lines, f"return {result};"])
    return _TEXT.format(
        summary=definition.description.to_text(),
        name=name,
        type=_TYPES[dtype],
        body=textwrap.indent(body, "  "),
    )


def _literal(value: Any, dtype: str) -> str:
    """The shortest decimal that gives the value. C++ before 17 has no hexadecimal floats."""
    if dtype == "float32":
        return np.format_float_scientific(np.float32(value), trim="0") + "f"
    if dtype == "int64":
        return f"{value}LL"
    return repr(float(value) if dtype == "float64" else int(value))


class _Printer:
    """Each node becomes a variable or a literal.

    NVRTC has no names for infinity and NaN, so those are written as their bits.
    """

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self.arrays: dict[str, str] = {}
        self.lines: list[str] = []

    def emit(self, node: Node, *operands: str) -> str:
        if node.operation == "input":
            return str(node.detail)
        if node.operation == "constant":
            return self._constant(node.detail, node.dtype)
        if node.operation == "read":
            return self._read(node.dtype, *node.detail, *operands)
        if node.operation == "bitcast":
            return self._bitcast(operands[0], node.dtype)
        suffix, template = "f" * (node.dtype == "float32"), _TEMPLATES[node.operation]
        return self._define(
            template.format(*operands, f=suffix, type=_TYPES[node.dtype]), node.dtype
        )

    def _define(self, value: str, dtype: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {_TYPES[dtype]} {name} = {value};")
        return name

    def _bitcast(self, variable: str, dtype: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{_TYPES[dtype]} {name};\nmemcpy(&{name}, &{variable}, sizeof {name});")
        return name

    def _constant(self, value: float, dtype: str) -> str:
        if math.isfinite(value):
            return _literal(value, dtype)
        bits = _literal(np.array(value, dtype).view(INTEGERS[dtype]), INTEGERS[dtype])
        return self._bitcast(self._define(f"{bits} /* {value} */", INTEGERS[dtype]), dtype)

    def _read(self, dtype: str, array: str, offset: int, index: str | None = None) -> str:
        values = self._numbers[array]
        if index is None:  # The value gets a variable, since a bit cast may need its address.
            return self._define(self._constant(float(values[offset]), dtype), dtype)
        stored = dtype if np.isfinite(values).all() else INTEGERS[dtype]
        if array not in self.arrays:
            items = ", ".join(_literal(value, stored) for value in values.view(stored))
            rows = textwrap.fill(
                items, 94, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
            )
            self.arrays[array] = f"static const {_TYPES[stored]} {array}[] = {{\n{rows}}};"
        entry = self._define(f"{array}[{index}{f' + {offset}' * bool(offset)}]", stored)
        return entry if stored == dtype else self._bitcast(entry, dtype)
