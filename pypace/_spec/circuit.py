"""A fixed-point table as the integers that its hardware holds, and what that hardware costs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pypace._spec.dtypes import arithmetic_dtype
from pypace._spec.fixed import SUM_BITS, Datapath

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Integers = NDArray[np.int64]


class Cost(NamedTuple):
    """What a fixed-point table takes in hardware."""

    stored_bits: int
    """Of all coefficients, and of the points that the comparators need."""
    comparators: int
    """Those that find the piece. The saturation of x and y is not counted."""
    multipliers: tuple[tuple[int, int], ...]
    """The widths of each one's signed and unsigned operand."""
    coeff_bits: tuple[int, ...]
    """Each stored coefficient's width, highest power first. It is 0 if all are zero."""


def sums(
    coeffs: Sequence[Integers] | Integers, offsets: Integers, shift: int
) -> Iterator[Integers]:
    """Each sum of Horner's rule, for coefficients along the first axis, highest power first."""
    total = coeffs[0]
    yield total
    for term in coeffs[1:]:
        total = (total * offsets >> shift) + term
        yield total


def rounded_sum(total: Integers, guard_bits: int) -> Integers:
    """The last sum in y's last places, with ties going up. It has yet to saturate."""
    return (total + (1 << guard_bits >> 1)) >> guard_bits


def signed_width(values: Any) -> int:
    """The bits that hold these integers in two's complement, or 0 if all are zero."""
    largest = max(int(np.max(values)), ~int(np.min(values)))
    return largest.bit_length() + 1 if np.any(values) else 0


def trailing_zeros(values: Integers) -> int:
    """The low bits that are zero in all of these integers, and so need not be stored."""
    union = int(np.bitwise_or.reduce(values))
    return max((union & -union).bit_length() - 1, 0)


def significant_width(values: Integers) -> int:
    """The bits that hold these integers without those low bits."""
    return signed_width(values >> trailing_zeros(values))


def sum_places(path: Datapath, degree: int) -> NDArray[np.float64]:
    """The last place of each coefficient's sum, highest power first."""
    return np.array([path.sum_place(power) for power in range(degree, -1, -1)])


@dataclasses.dataclass(frozen=True, eq=False)
class Circuit:
    """Pieces that begin at the codes `starts` (P,) and end at `last`, with `coeffs` (D+1, P)."""

    path: Datapath
    starts: Integers
    last: int
    coeffs: Integers

    @classmethod
    def of(cls, path: Datapath, coeffs: Any, points: Any, origins: Any, dtype: str) -> Circuit:
        """Of a table's numbers. Raises ValueError unless the hardware can hold them."""
        codes, starts = points.astype(float) / path.x.place, points[:-1]
        if not (path.x.holds(*points[[0, -1]].tolist()) and (codes == np.rint(codes)).all()):
            raise ValueError(f"the points of a fixed-point table must be codes of x, as {path.x}")
        if (np.diff(starts) == 0).any() or (starts != (0 if origins is None else origins)).any():
            raise ValueError(
                "each piece of a fixed-point table must have a code, and start at its origin"
            )
        scaled = (coeffs / sum_places(path, coeffs.shape[1] - 1)).T
        if not (scaled == np.rint(scaled)).all():
            raise ValueError("a fixed-point table's coefficients must be whole in their last place")
        bits = SUM_BITS[arithmetic_dtype(dtype)]
        whole = scaled.clip(-(1 << bits), 1 << bits).astype(np.int64)
        circuit = cls(path, codes[:-1].astype(np.int64), int(codes[-1]), whole)
        if circuit.sum_bits > bits:
            raise ValueError(f"the sums of a {dtype} fixed-point table must fit in {bits} bits")
        return circuit

    def numbers(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], str]:
        """The coefficients, points, origins and narrowest dtype that `of` takes."""
        dtype = "float32" if self.sum_bits <= SUM_BITS["float32"] else "float64"
        points = (np.append(self.starts, self.last) * self.path.x.place).astype(np.float32)
        return (
            self.coeffs.T * sum_places(self.path, len(self.coeffs) - 1),
            points,
            points[:-1],
            dtype,
        )

    @functools.cached_property
    def _counts(self) -> Integers:
        return np.diff(self.starts, append=self.last + 1)

    @functools.cached_property
    def sums(self) -> list[Integers]:
        """Each sum of Horner's rule, at every code from the first to the last."""
        offsets = np.arange(self.starts[0], self.last + 1) - self.starts.repeat(self._counts)
        return list(sums(self.coeffs.repeat(self._counts, axis=1), offsets, self.path.shift))

    @property
    def sum_bits(self) -> int:
        """The width that holds every coefficient and sum, with either sign."""
        return max(signed_width(np.abs(each)) for each in (self.coeffs, *self.sums))

    @property
    def offset_bits(self) -> int:
        """The width of a code's distance from the start of its piece."""
        return int(self._counts.max() - 1).bit_length()

    @property
    def slice_bits(self) -> int | None:
        """n if every piece has 2^n codes, so that x's upper bits name it. The last may differ."""
        first = int(self._counts[0])
        is_even = (self._counts[:-1] == first).all() and self._counts[-1] <= first + 1
        return first.bit_length() - 1 if is_even and first.bit_count() == 1 else None

    @property
    def zeros(self) -> list[int]:
        """The low bits of each coefficient that are not stored."""
        return [trailing_zeros(row) for row in self.coeffs]

    @property
    def stored(self) -> Integers:
        """The coefficients without those bits."""
        return np.asarray(self.coeffs >> np.array(self.zeros)[:, None])

    @property
    def cost(self) -> Cost:
        pieces = self.starts.size
        comparators = pieces - 1 if self.slice_bits is None else 0
        widths = tuple(map(significant_width, self.coeffs))
        factors = map(significant_width, self.sums[:-1])
        multipliers = [(bits, self.offset_bits) for bits in factors if bits and self.offset_bits]
        stored_bits = pieces * sum(widths) + comparators * self.path.x_bits
        return Cost(stored_bits, comparators, tuple(multipliers), widths)
