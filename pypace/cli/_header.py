"""A table as a C header: for libpace, or as the parameter words of its hardware."""

from __future__ import annotations

import math
import re
import textwrap
from typing import TYPE_CHECKING, Any

from pypace._spec.dtypes import SIZES, to_bits
from pypace._spec.identifiers import identifier_near
from pypace._spec.subnormals import keeping_subnormals
from pypace._table import Table
from pypace.hardware import to_words

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TAKEN = re.compile(r"pace(_.*)?")  # The prefixes that could clash with pace.h.
_CALL = "pace_evaluate_contiguous(&table, {}, count, x, y, NULL);"
_CALL_WITH_COLUMNS = "pace_evaluate(&table, &x, NULL, &y, NULL);  // y has a last axis of columns"
_HEADER = """\
/* Written by `pypace export`: {summary}
 *
 *   pace_table table = {name}_table();
 *   {call}
 */
#ifndef PYPACE_EXPORT_{name}_H
#define PYPACE_EXPORT_{name}_H

#include <math.h>
#include <pace.h>
#include <string.h>

/* The table, in host memory that lasts as long as the program. */
static inline pace_table {name}_table(void) {{
{arrays}
  pace_table table;
  memset(&table, 0, sizeof table);
{fields}
  return table;
}}

#endif
"""


_WORDS = """\
/* Written by `pypace export`: the parameter words of {summary} */
#ifndef PYPACE_WORDS_{name}_H
#define PYPACE_WORDS_{name}_H

#include <stdint.h>

enum {{
{constants}
}};

{arrays}

#endif
"""


def c_identifier(text: str) -> str:
    """A prefix for C names that is safe whatever the text."""
    return identifier_near(text, _TAKEN)


@keeping_subnormals()
def c_header(table: Table, name: str) -> str:
    """A C99 header that defines `<name>_table()`. The name is from `c_identifier`."""
    definition = table.definition
    if not definition.coeffs.size:
        raise ValueError(f"the table's values have shape {table.value_shape}; C has no empty array")
    arrays = {
        "coeffs": (definition.coeffs, table.dtype),
        "points": (definition.points, definition.points.dtype.name),
    }
    if definition.origins is not None:
        arrays["origins"] = (definition.origins, definition.origins.dtype.name)
    members = {**definition.description.in_c(), **{field: field for field in arrays}}
    call = _CALL_WITH_COLUMNS if table.value_shape else _CALL.format(members["coeffs_dtype"])
    return _HEADER.format(
        summary=repr(table),
        name=name,
        call=call,
        arrays="\n".join(_array(field, *array) for field, array in arrays.items()),
        fields="\n".join(
            f"  table.{field} = {_literal(value)};" for field, value in members.items()
        ),
    )


def words_header(table: Table, name: str) -> str:
    """A C99 header that defines `<name>_words` for firmware, and what it takes to read them."""
    words = [f"{word:#010x}" for word in to_words(table).tolist()]
    constants = {"pieces": table.pieces, "degree": table.degree, "word_count": len(words)}
    arrays = [_declaration("uint32_t", f"{name}_words", words, 6)]
    if circuit := table.definition.circuit():
        constants |= circuit.path._asdict()
        for field, values in (
            ("coeff_bits", circuit.cost.coeff_bits),
            ("coeff_shifts", circuit.zeros),
        ):
            arrays.append(_declaration("uint8_t", f"{name}_{field}", [*map(str, values)], 16))
    return _WORDS.format(
        summary=repr(table),
        name=name,
        constants=",\n".join(f"  {name}_{field} = {value}" for field, value in constants.items()),
        arrays="\n".join(arrays),
    )


def _literal(number: str | float, suffix: str = "") -> str:
    """A value in C. A float is hexadecimal, so that no compiler has to round it."""
    if not isinstance(number, float):
        return str(number)
    if not math.isfinite(number):
        return str(number).upper().replace("INF", "INFINITY")
    return re.sub(r"\.?0*p", "p", float(number).hex()) + suffix


def _array(name: str, values: NDArray[Any], dtype: str) -> str:
    if SIZES[dtype] == 2:
        c_type = "uint16_t"
        items = [f"{bits:#06x}" for bits in to_bits(values, dtype).view("u2").ravel().tolist()]
    else:
        c_type, suffix = ("float", "f") if dtype == "float32" else ("double", "")
        items = [_literal(number, suffix) for number in values.ravel().tolist()]
    per_line = values.shape[-1] if values.ndim > 1 else 4
    return textwrap.indent(_declaration(c_type, name, items, per_line), "  ")


def _declaration(c_type: str, name: str, items: list[str], per_line: int) -> str:
    lines = (", ".join(items[at : at + per_line]) + "," for at in range(0, len(items), per_line))
    body = textwrap.indent("\n".join(lines), " " * 4)
    return f"static const {c_type} {name}[{len(items)}] = {{\n{body}\n}};"
