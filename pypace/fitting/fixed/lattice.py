"""The integer polynomials that a datapath can hold, and those nearest to a real one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pypace._spec.circuit import rounded_sum, signed_width, significant_width, sums, trailing_zeros
from pypace._spec.fixed import MAX_BITS
from pypace.fitting._remez import minimax, triangular_factor
from pypace.fitting._types import Floats, Indices
from pypace.fitting.fixed.codes import Codes, Goal

if TYPE_CHECKING:
    from pypace._spec.circuit import Integers

_MOST_GUARD_BITS = 6
_HEADROOM = 1.3  # The search may want sums this many times the first real polynomials'.
_KEPT = 12  # The candidates for each real polynomial.
_OVERFLOWED = 1 << 40


class Ideals(NamedTuple):
    """The best real polynomials (K, D+1), in rising powers of a code's offset over `spans` (K,)."""

    coeffs: Floats
    spans: Floats
    factors: Floats
    """Triangular matrices (K, D+1, D+1), which turn a change in coefficients into one in error."""
    errors: Floats


def ideals(
    goal: Goal, starts: Indices, stops: Indices, nodes: Indices, degree: int, squares: bool
) -> Ideals:
    """For the pieces (K,), from the ascending `nodes` (K, N) that lie in each."""
    spans = np.maximum(stops - starts - 1, 1.0)
    unit = (nodes - starts[:, None]) / spans[:, None]
    is_live = (unit >= 0) & (nodes < stops[:, None])
    weights = goal.factors.take(nodes, mode="clip") * is_live
    y = goal.targets.take(nodes, mode="clip") * weights
    rows = np.empty((len(y), degree + 2, y.shape[1]))
    rows[:, 0], rows[:, -1] = weights, y
    for power in range(degree):
        rows[:, power + 1] = rows[:, power] * unit
    # These equations make the powers zero that a piece has too few codes for.
    counts, powers = is_live.sum(axis=1), np.arange(degree + 1)
    ridge = np.zeros((len(y), degree + 2, degree + 2))
    ridge[:, powers, powers] = np.where(powers < counts[:, None], 1e-12 * weights.max(), 1)
    full = triangular_factor(np.concatenate([rows, ridge], axis=2).transpose(0, 2, 1))
    factors, basis = full[:, :-1, :-1], rows[:, :-1]
    coeffs = np.linalg.solve(factors, full[:, :-1, -1:])[..., 0].astype(np.float64)
    errors = np.abs(y - (coeffs[:, None] @ basis)[:, 0]).max(axis=1)
    if not squares and (long := np.flatnonzero(counts > degree + 1)).size:
        found, levels = minimax(2 * unit[long] - 1, basis[long], y[long], 1e-4, 12)
        better = levels < errors[long]
        coeffs[long[better]], errors[long[better]] = found[better], levels[better]
    return Ideals(coeffs, spans, factors, errors)


@dataclass(frozen=True)
class Lattice:
    """A datapath's shifts, and each coefficient's unstored low bits and greatest stored width.

    The tuples, like the first axis of any coefficients here, run from the highest power down.
    """

    largest_sum: int
    guard_bits: int
    shift: int
    zeros: tuple[int, ...]
    bits: tuple[int, ...]

    @classmethod
    def finest(cls, coeffs: Floats, spans: Floats, sum_bits: int) -> Lattice:
        """The one that does least harm to these `Ideals`, with sums of at most this width."""
        terms, unit = coeffs.shape[1], np.linspace(0, 1, 17)
        partial, peaks = np.zeros((len(coeffs), 1)), np.abs(coeffs)
        for power in reversed(range(terms)):
            partial = partial * unit + coeffs[:, power, None]
            peaks[:, power] = np.maximum(peaks[:, power], np.abs(partial).max(axis=1))
        options, largest = [(np.inf, 0, 0)], (1 << sum_bits - 1) - 1
        for shift in range(min(int(spans.max()).bit_length() + 1, MAX_BITS) + 1):
            reach = (spans[:, None] / 2**shift) ** np.arange(terms)
            room = largest / max(_HEADROOM * (peaks / reach).max(), 1)
            if room >= 1:
                guard_bits = min(int(np.log2(room)), _MOST_GUARD_BITS)
                # A term is off by a last place, or else it can be left out.
                harm = np.minimum(reach / 2**guard_bits, np.abs(coeffs)).sum(axis=1).max()
                options.append((harm, shift, guard_bits))
        _, shift, guard_bits = min(options)
        return cls(largest, guard_bits, shift, (0,) * terms, (sum_bits,) * terms)

    @property
    def degree(self) -> int:
        return len(self.zeros) - 1

    def capped(self, bits: int, coeffs: Integers) -> list[Lattice]:
        """Those of `bits` that suit coefficients like these, or none if they all fit as they are.

        The first just holds them. The others have twice or half the range for one of them.
        """
        zeros = np.array([signed_width(row) - bits for row in coeffs])
        steps = np.eye(zeros.size, dtype=int)
        choices = dict.fromkeys(
            map(tuple, np.vstack([zeros, zeros + steps, zeros - steps]).clip(0).tolist())
        )
        widths = (bits,) * zeros.size
        return [replace(self, zeros=each, bits=widths) for each in choices if zeros.max() > 0]

    def around(self, coeffs: Integers) -> Lattice:
        """With only the bits that these coefficients use."""
        zeros, bits = map(trailing_zeros, coeffs), map(significant_width, coeffs)
        return replace(self, zeros=tuple(zeros), bits=tuple(bits))

    @property
    def ranges(self) -> tuple[Floats, Floats]:
        """The least and the greatest stored word of each coefficient."""
        half = np.floor(np.exp2(np.array(self.bits) - 1.0))
        most = self.largest_sum >> np.array(self.zeros)
        return -np.minimum(half, most), np.minimum(half - 1, most).clip(0)

    def results(self, codes: Codes, coeffs: Integers, offsets: Integers) -> Integers:
        """The datapath's y, or a huge number where a sum is too wide."""
        largest: Integers = np.zeros(1, np.int64)
        for total in sums(coeffs, offsets, self.shift):
            largest = np.maximum(largest, np.abs(total))
        y = rounded_sum(total, self.guard_bits).clip(codes.least, codes.most)
        y = np.where(largest > self.largest_sum, _OVERFLOWED, y)
        return np.broadcast_to(y, np.broadcast_shapes(y.shape, offsets.shape))

    def candidates(self, ideal: Ideals) -> Integers:
        """Coefficients (D+1, K, C) near each real polynomial, the nearest first.

        This is Babai's rounding, which keeps the best few at each step. The coarsest coefficient
        goes first, so that the finer ones can make up for it.
        """
        count, terms = ideal.coeffs.shape
        zeros, powers = np.array(self.zeros[::-1]), np.arange(terms)
        steps = (ideal.spans[:, None] / 2**self.shift) ** powers * np.exp2(zeros - self.guard_bits)
        wanted = ideal.coeffs / steps
        # Truncating a product takes half a last place from a middle sum, on average.
        has_product = np.logical_or.accumulate(np.abs(wanted[:, :1:-1]) > 0.5, axis=1)[:, ::-1]
        wanted[:, 1:-1] += has_product * np.exp2(-zeros[1:-1]) * (1 - 2.0**-self.shift) / 2
        least, most = (ends[::-1] for ends in self.ranges)
        columns = ideal.factors * steps[:, None]
        misses = np.maximum(np.abs(wanted - wanted.clip(least, most)), 0.5)
        order = np.argsort(np.linalg.norm(columns, axis=1) * misses, axis=1)
        factors = triangular_factor(np.take_along_axis(columns, order[:, None], axis=2))
        wanted, rows = np.take_along_axis(wanted, order, axis=1), np.arange(count)[:, None]

        words, distances = wanted[:, None].copy(), np.zeros((count, 1))
        for k in reversed(range(terms)):
            moved = (words - wanted[:, None]) @ factors[:, k, :, None]
            centres = wanted[:, k, None, None] - moved / factors[:, k, k, None, None]
            low, high = least[order[:, k], None, None], most[order[:, k], None, None]
            trials = np.rint(centres).clip(low, high) + np.array([0, -1, 1])
            added = ((trials - centres) * factors[:, k, k, None, None]) ** 2
            added[(trials < low) | (trials > high)] = np.inf
            totals = (distances[..., None] + added).reshape(count, -1)
            kept = np.argsort(totals, axis=1, kind="stable")[:, :_KEPT]
            words, distances = words[rows, kept // 3], totals[rows, kept]
            words[..., k] = trials.clip(low, high).reshape(count, -1)[rows, kept]
        words = np.take_along_axis(words, np.argsort(order, axis=1)[:, None], axis=2)
        # The last is a constant, whose sums are never too wide.
        middle = np.rint(ideal.coeffs @ 0.5**powers / steps[:, 0]).clip(least[0], most[0])
        words = np.append(words, np.outer(middle, powers == 0)[:, None], axis=1)
        return np.asarray(words.astype(np.int64) << zeros).transpose(2, 0, 1)[::-1]
