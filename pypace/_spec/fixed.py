"""Fixed point: the formats that a user asks for, and the datapath that a table has."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from pypace._spec.arguments import checked_count

MAX_BITS = 16
MAX_FRACTION = 32
SUM_BITS = {"float32": 23, "float64": 32}
"""The widest coefficient or sum, sign included, by the dtype in which libpace holds them."""


class Word(NamedTuple):
    """A two's complement format. A code stands for `code * place`."""

    bits: int
    fraction: int

    def __repr__(self) -> str:
        return repr(tuple(self))

    @property
    def place(self) -> float:
        return math.ldexp(1, -self.fraction)

    @property
    def least(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def most(self) -> int:
        return (1 << self.bits - 1) - 1

    def holds(self, low: float, high: float, spare: int = 0) -> bool:
        """Whether these values lie within the codes, or at most `spare` places beyond them."""
        return (self.least - spare) * self.place <= low and high <= (self.most + spare) * self.place

    @classmethod
    def holding(cls, bits: int, low: float, high: float, spare: int = 0) -> Word | None:
        """The format with the most fraction bits that `holds` these values, if there is one."""
        words = (cls(bits, fraction) for fraction in range(MAX_FRACTION, -MAX_FRACTION - 1, -1))
        return next((word for word in words if word.holds(low, high, spare)), None)


def _checked_format(value: Any, name: str) -> Word | int:
    is_pair = isinstance(value, tuple | list)
    if is_pair and len(value) != 2:
        raise ValueError(f"{name} is {value!r:.40}; expected (bits, fraction bits), or bits alone")
    bits = checked_count(value[0] if is_pair else value, f"{name}'s width", 2, MAX_BITS)
    if not is_pair:
        return bits
    fraction = checked_count(value[1], f"{name}'s fraction width", -MAX_FRACTION, MAX_FRACTION)
    return Word(bits, fraction)


@dataclasses.dataclass(frozen=True, init=False)
class Fixed:
    """A fixed-point arithmetic, for `fit` and the model tools.

    Args:
        x, y: (bits, fraction bits) in two's complement, with at most 16 bits. With bits alone, the
            fraction bits are chosen from the domain and the results, or by `calibrate`.
        coeff_bits: A cap on the width of each stored coefficient. Within it, a fit takes the
            fewest bits that cost no accuracy.

    >>> Fixed(x=(10, 6), y=16)
    Fixed(x=(10, 6), y=16, coeff_bits=None)
    """

    x: Word | int
    y: Word | int
    coeff_bits: int | None

    def __init__(
        self,
        x: tuple[int, int] | int = (16, 11),
        y: tuple[int, int] | int = (16, 11),
        coeff_bits: int | None = None,
    ) -> None:
        if coeff_bits is not None:
            coeff_bits = checked_count(coeff_bits, "coeff_bits", 2)
        vars(self).update(
            x=_checked_format(x, "x"), y=_checked_format(y, "y"), coeff_bits=coeff_bits
        )


class Datapath(NamedTuple):
    """The mode of a fixed-point table. docs/hardware.md states what each field does."""

    x_bits: int
    x_fraction: int
    y_bits: int
    y_fraction: int
    guard_bits: int
    shift: int
    y_least: int
    y_most: int

    @property
    def x(self) -> Word:
        return Word(self.x_bits, self.x_fraction)

    @property
    def y(self) -> Word:
        return Word(self.y_bits, self.y_fraction)

    def sum_place(self, power: int) -> float:
        """The last place of the sum that holds the coefficient of this power."""
        return math.ldexp(self.y.place, (self.x_fraction - self.shift) * power - self.guard_bits)

    def checked(self) -> Datapath:
        """Raises ValueError unless every field is in its range."""
        Fixed(self.x, self.y)
        checked_count(self.guard_bits, "guard_bits", 0, SUM_BITS["float32"] - 2)
        checked_count(self.shift, "shift", 0, MAX_BITS)
        if not self.y.least <= self.y_least <= self.y_most <= self.y.most:
            raise ValueError(
                f"y saturates at {self.y_least} and {self.y_most}; expected two ascending codes "
                f"of {self.y_bits} bits"
            )
        return self
