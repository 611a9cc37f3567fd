"""Tables to and from the unit's 32-bit words, which docs/hardware.md lays out."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._spec.arguments import checked_count, dtype_name, require_choice
from pypace._spec.arithmetics import PACE
from pypace._spec.definition import Definition
from pypace._spec.dtypes import from_bits, round_to, to_bits
from pypace._spec.modes import Modes
from pypace._spec.shapes import require_within_limits
from pypace._spec.subnormals import keeping_subnormals
from pypace._table import Table
from pypace.hardware._hex_file import read_words

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Words = NDArray[np.uint32]

_REDUCTIONS = {"pwpa": None, "inv": "reciprocal", "sqrt": "sqrt", "rsqrt": "rsqrt"}
_POWERS = {"inv": -1.0, "sqrt": 0.5, "rsqrt": -0.5}


@dataclass(frozen=True)
class _Packing:
    """How one format's numbers are packed into words.

    A coefficient takes the low bits. A number that the unit compares with x, which is a bound or
    eps, has its sign, exponent and fraction where a float32 has them.
    """

    dtype: str
    bits: int
    fraction_bits: int
    marker: int = 0  # These bits are set in every compared word.

    def pack(self, values: Any, compared: bool) -> Words:
        raw = to_bits(round_to(values, self.dtype), self.dtype).view(f"u{self.bits // 8}")
        words = raw.astype(np.uint32)
        if not compared:
            return words
        sign, exponent = (
            words >> (self.bits - 1),
            (words >> self.fraction_bits) & self._exponent_mask,
        )
        fraction = words & self._fraction_mask
        return np.asarray(sign << 31 | self.marker | exponent << 23 | fraction, np.uint32)

    def misfits(self, words: Words, compared: bool) -> NDArray[np.bool_]:
        """Which words have bits that no number of this format would set."""
        fields = (1 << self.bits) - 1
        if compared:
            fields = 1 << 31 | self._exponent_mask << 23 | self._fraction_mask
        return np.asarray(words & np.uint32(0xFFFFFFFF ^ fields) != self.marker * compared)

    def unpack(self, words: Words, compared: bool, first_index: int) -> NDArray[Any]:
        if (stray := self.misfits(words, compared)).any():
            index, kind = int(stray.argmax()), "bound or eps" if compared else "coefficient"
            raise ValueError(
                f"word {first_index + index} is {words[index]:#010x}, which is not how a "
                f"{self.dtype} {kind} is packed; check dtype, degree and pieces"
            )
        raw: NDArray[Any] = words
        if compared:
            sign, exponent = words >> 31, (words >> 23) & self._exponent_mask
            fraction = words & self._fraction_mask
            raw = sign << (self.bits - 1) | exponent << self.fraction_bits | fraction
        return from_bits(raw.astype(f"u{self.bits // 8}"), self.dtype)

    @property
    def _fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1

    @property
    def _exponent_mask(self) -> int:
        return (1 << (self.bits - 1 - self.fraction_bits)) - 1


_PACKINGS = {
    "float32": _Packing("float32", 32, 23),
    "float16": _Packing("float16", 16, 10, marker=0x70000000),
    "bfloat16": _Packing("bfloat16", 16, 7),
}


def check_unit(dtype: str, pieces: int) -> None:
    """Raises ValueError unless the unit has this format and can have this many pieces."""
    require_choice(dtype, _PACKINGS, "the hardware unit's dtype")
    if pieces & (pieces - 1):
        raise ValueError(f"pieces is {pieces}; the hardware unit needs a power of two")


@keeping_subnormals()
def from_words(words: Any, *, dtype: Any, degree: int, pieces: int, mode: str = "pwpa") -> Table:
    """The table that the unit evaluates with this parameter memory, bit for bit.

    Args:
        words: ((degree + 2) * pieces + 1,) integers or hex strings, or the path of a hex file that
            holds them. The last, eps_const, may be missing.
        dtype: "float32", "float16" or "bfloat16".
        degree, pieces: Of the table; `pieces` is a power of two.
        mode: "pwpa", "inv", "sqrt" or "rsqrt".

    >>> words = [0, 0x3C00, 0, 0, 0x70000000, 0x70000000, 0]
    >>> relu = from_words(words, dtype="float16", degree=1, pieces=2)
    >>> relu(np.float16([-2, 3])).tolist()
    [0.0, 3.0]
    """
    dtype = dtype_name(dtype)
    degree, pieces = checked_count(degree, "degree", 0), checked_count(pieces, "pieces", 1)
    require_within_limits(pieces, degree)
    check_unit(dtype, pieces)
    require_choice(mode, _REDUCTIONS, "mode")
    terms = (degree + 1) * pieces
    end = terms + pieces
    if isinstance(words, str | os.PathLike):
        words = read_words(words, end + 1)
    if len(words) not in (end, end + 1):
        raise ValueError(
            f"there are {len(words)} words; {pieces} pieces of degree {degree} take {end + 1}, "
            f"or {end} without eps_const"
        )
    memory, packing = _checked_words(words), _PACKINGS[dtype]
    _refuse_narrower_format(memory[:terms], memory[terms:end], dtype)
    coeffs = packing.unpack(memory[:terms], False, 0).reshape(degree + 1, pieces).T
    compared = packing.unpack(memory[terms:end], True, terms)
    points = np.full(pieces + 1, np.inf, compared.dtype)
    points[0], points[_tree_order(pieces)] = -np.inf, compared[:-1]
    _require_ordered(points[1:-1])
    with np.errstate(all="ignore"):
        eps, eps_const = float(compared[-1]), 0.0
        if memory.size > end:
            eps_const = float(packing.unpack(memory[end:], False, end)[0])
        elif mode != "pwpa":
            eps_const = float(round_to(np.float64(eps) ** _POWERS[mode], dtype))
    modes = Modes("extend", _REDUCTIONS[mode], PACE, eps, eps_const)
    return Table.from_definition(Definition(coeffs, points, None, dtype, modes))


@keeping_subnormals()
def to_words(table: Table) -> Words:
    """The parameter memory of a table whose arithmetic is "pace": ((D + 2) * P + 1,) uint32.

    A fixed-point table has as many: its stored coefficients, and then its points as codes.

    >>> import pypace
    >>> table = pypace.fit("tanh", pieces=8, degree=2, dtype="float16", arithmetic="pace")
    >>> to_words(table).shape
    (33,)
    """
    definition = require_hardware(table)
    if circuit := definition.circuit():
        return np.hstack([*circuit.stored, circuit.starts, circuit.last]).astype(np.uint32)
    check_unit(table.dtype, table.pieces)
    packing = _PACKINGS[table.dtype]
    return np.concatenate(
        [
            packing.pack(definition.coeffs.T.ravel(), False),
            packing.pack(definition.points[_tree_order(table.pieces)], True),
            packing.pack([definition.modes.eps], True),
            packing.pack([definition.modes.eps_const], False),
        ]
    )


def require_table(table: Table) -> None:
    if not isinstance(table, Table):
        raise TypeError(f"table must be a pypace.Table, not {type(table).__name__}")


def require_hardware(table: Table) -> Definition:
    require_table(table)
    if table.arithmetic == "wide":
        raise ValueError(
            "the hardware unit cannot hold this table: its arithmetic is 'wide'. Fit it with "
            "arithmetic='pace', or with a pypace.hardware.Fixed"
        )
    return table.definition


def _tree_order(pieces: int) -> NDArray[np.intp]:
    """The interior points' indices, breadth first through a balanced search tree."""
    inner = np.arange(1, pieces)
    return inner[np.argsort(-(inner & -inner), kind="stable")]


def _checked_words(words: Any) -> Words:
    numbers = []
    for index, word in enumerate(words.tolist() if hasattr(words, "tolist") else words):
        try:
            number = int(word, 16) if isinstance(word, str) else word
            numbers.append(checked_count(number, "it", 0, 0xFFFFFFFF))
        except (TypeError, ValueError):
            raise ValueError(
                f"word {index} is {word!r:.40}; expected an unsigned 32-bit integer"
            ) from None
    return np.array(numbers, np.uint32)


def _refuse_narrower_format(coeffs: Words, compared: Words, dtype: str) -> None:
    """Words of a narrower format are valid in a wider one too, but as numbers that no table has.

    Read as float32, all coefficients would be subnormal. float16's eps would be 2^97 or more.
    """
    narrower = {"float16": [], "bfloat16": ["float16"], "float32": ["float16", "bfloat16"]}
    for name in narrower[dtype] if coeffs.any() else []:
        packing = _PACKINGS[name]
        if not (packing.misfits(coeffs, False).any() or packing.misfits(compared, True).any()):
            raise ValueError(f"dtype is {dtype}, but these words are packed for {name}")


def _require_ordered(bounds: NDArray[Any]) -> None:
    if not np.isfinite(bounds).all():
        index = int(np.isfinite(bounds).argmin())
        raise ValueError(f"bound {index} from the left is {bounds[index]}; bounds must be finite")
    below, above = bounds[:-1], bounds[1:]
    unordered = (above < below) | (np.signbit(above) & ~np.signbit(below))  # +0 is above -0
    if unordered.any():
        index = int(unordered.argmax())
        raise ValueError(
            f"the bounds are unordered: read as a search tree, bound {index} from the left is "
            f"{below[index]} and the next is {above[index]}"
        )
