"""A table's modes, and the one codec that spells them for files, frameworks and C.

A new mode is a field of `Modes`, an entry in `_FIELDS`, and a member of `pace_table`.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from pypace._spec.arguments import describe, require_choice
from pypace._spec.arithmetics import ARITHMETICS, FIXED, WIDE, Arithmetic
from pypace._spec.fixed import Datapath

VERSION = 2
"""The latest version of the codec. Whatever an earlier one can hold is written with that."""

OUTSIDE = ("extend", "clamp", "nan", "periodic", "zero")
REDUCTIONS = (None, "exp", "reciprocal", "sqrt", "rsqrt")

_PLAIN_NAN = struct.pack(">d", math.nan)
_NAN_WITH_BITS = re.compile(r"nan:([7f]ff[0-9a-f]{13})")


def spell_number(number: float) -> float | str:
    """The number as JSON can hold it: infinities and NaN become strings."""
    bits = struct.pack(">d", number)
    if math.isnan(number) and bits != _PLAIN_NAN:
        return f"nan:{bits.hex()}"
    return float(number) if math.isfinite(number) else str(number)


def read_number(value: Any, name: str) -> float:
    """The inverse of `spell_number`."""
    if isinstance(value, float) or value in ("inf", "-inf", "nan"):
        return float(value)
    if isinstance(value, str) and (match := _NAN_WITH_BITS.fullmatch(value)):
        return float(struct.unpack(">d", bytes.fromhex(match[1]))[0])
    raise ValueError(f"{name} is {describe(value)}; expected a number")


def require_readable(version: float) -> None:
    if version > VERSION:
        raise ValueError(
            f"it has file version {version:g}, and this pypace reads up to {VERSION}; "
            "upgrade pypace"
        )


class _Number:
    """A mode that is one double. The other kinds of mode override what they do differently."""

    def spell(self, value: Any) -> Any:
        return spell_number(value)

    def read(self, spelled: Any, name: str) -> Any:
        return read_number(spelled, name)

    def in_c(self, value: Any, name: str) -> dict[str, Any]:
        return {name: value}

    def version(self, value: Any) -> int:
        return 1


class _Choice(_Number):
    """A mode that has a name, and a constant in pace.h. `later` gives a newer name's version."""

    def __init__(self, prefix: str, choices: Any, **later: int) -> None:
        self._prefix, self._later = prefix, later
        self._choices = {self.spell(choice): choice for choice in choices}

    def spell(self, value: Any) -> Any:
        return getattr(value, "name", value)

    def read(self, spelled: Any, name: str) -> Any:
        require_choice(spelled, self._choices, name)
        return self._choices[spelled]

    def in_c(self, value: Any, name: str) -> dict[str, Any]:
        return {name: self._prefix + str(self.spell(value)).upper()}

    def version(self, value: Any) -> int:
        return self._later.get(self.spell(value), 1)


class _Interval(_Number):
    """A mode that is two ascending numbers, or None."""

    def spell(self, value: Any) -> Any:
        return value and [spell_number(end) for end in value]

    def read(self, spelled: Any, name: str) -> Any:
        if spelled is None:
            return None
        ends = [read_number(end, name) for end in spelled] if isinstance(spelled, list) else []
        if len(ends) != 2 or not ends[0] < ends[1]:
            raise ValueError(f"{name} is {describe(spelled)}; expected two ascending numbers")
        return tuple(ends)

    def in_c(self, value: Any, name: str) -> dict[str, Any]:
        return {f"{name}_low": value[0], f"{name}_high": value[1]} if value else {}

    def version(self, value: Any) -> int:
        return 2 if value else 1


class _Datapath(_Number):
    """A mode that is a `Datapath`, or None."""

    def spell(self, value: Any) -> Any:
        return value and [*value]

    def read(self, spelled: Any, name: str) -> Any:
        if spelled is None:
            return None
        items = spelled if isinstance(spelled, list) else []
        whole = [
            int(n) for n in items if type(n) in (int, float) and abs(n) <= 1 << 15 and n % 1 == 0
        ]
        if not len(items) == len(whole) == len(Datapath._fields):
            fields = ", ".join(Datapath._fields)
            raise ValueError(f"{name} is {describe(spelled)}; expected the small integers {fields}")
        return Datapath(*whole).checked()

    def in_c(self, value: Any, name: str) -> dict[str, Any]:
        fields = value._asdict() if value else {}
        return {field: n for field, n in fields.items() if field not in ("x_bits", "y_bits")}

    def version(self, value: Any) -> int:
        return 2 if value else 1


_FIELDS = {
    "outside": _Choice("PACE_OUTSIDE_", OUTSIDE, zero=2),
    "reduction": _Choice("PACE_REDUCE_", REDUCTIONS),
    "arithmetic": _Choice("PACE_ARITHMETIC_", ARITHMETICS.values(), fixed=2),
    "eps": _Number(),
    "eps_const": _Number(),
    "domain": _Interval(),
    "fixed": _Datapath(),
}


class Modes(NamedTuple):
    """What decides a table's values, beside its coefficients, points and origins."""

    outside: str = "extend"
    reduction: str | None = None
    arithmetic: Arithmetic = WIDE
    eps: float = 0.0
    """In the hardware's range reduction, an x of smaller magnitude gives `eps_const`."""
    eps_const: float = 0.0
    domain: tuple[float, float] | None = None
    """What a hardware table was fitted on. Its own outer points are always infinite."""
    fixed: Datapath | None = None
    """The formats and shifts of a fixed-point table."""

    @property
    def version(self) -> int:
        """The first version of the codec that can hold these modes."""
        return max(field.version(getattr(self, name)) for name, field in _FIELDS.items())

    def spell(self) -> dict[str, Any]:
        """The modes as values that JSON can hold. A None is left out where version 1 lacks it."""
        spelled = {name: field.spell(getattr(self, name)) for name, field in _FIELDS.items()}
        return {name: v for name, v in spelled.items() if v is not None or name == "reduction"}

    @classmethod
    def read(cls, spelled: Mapping[str, Any]) -> Modes:
        """The inverse of `spell`, which checks each value. A missing mode gets its default."""
        given = [name for name in _FIELDS if name in spelled]
        modes = cls(**{name: _FIELDS[name].read(spelled[name], name) for name in given})
        if (modes.arithmetic is FIXED) != (modes.fixed is not None):
            raise ValueError('the arithmetic "fixed" and the field fixed must be given together')
        return modes

    def in_c(self) -> dict[str, str | float]:
        """The members of a `pace_table`: numbers, and the names of constants."""
        members: dict[str, str | float] = {}
        for name, field in _FIELDS.items():
            members |= field.in_c(getattr(self, name), name)
        return members
