"""Drops the bits of the coefficients and sums that a fit can do without."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pypace.fitting.fixed.lattice import Lattice
from pypace.fitting.fixed.pieces import Fit

Attempt = Callable[[Lattice, Fit], Fit | None]
"""Gives a fit on a lattice that is as good as the latest one, or None."""
_Move = Callable[[Lattice, int], Lattice | None]

_FIRST_STEP = 4  # in bits


def narrowed(fit: Fit, attempt: Attempt) -> Fit:
    """The coefficients lose their low bits, then high ones, and then the sums their low bits."""
    terms = range(len(fit.coeffs))
    fit = fit._replace(lattice=fit.lattice.around(fit.coeffs))
    fit = _descend(fit, attempt, [partial(_fewer_bits, k, True) for k in terms], _FIRST_STEP)
    fit = _descend(fit, attempt, [partial(_fewer_bits, k, False) for k in terms], 1)
    return _descend(fit, attempt, [_lesser_shift, _fewer_guard_bits], 2)


def _descend(fit: Fit, attempt: Attempt, moves: list[_Move], step: int) -> Fit:
    """The moves take turns, so that none uses up all the slack. A failure halves the step."""
    while step:
        going = moves
        while going:
            tried, going = going, []
            for move in tried:
                if (lattice := move(fit.lattice, step)) and (found := attempt(lattice, fit)):
                    fit = found._replace(lattice=lattice.around(found.coeffs))
                    going.append(move)
        step //= 2
    return fit


def _fewer_bits(term: int, low: bool, lattice: Lattice, step: int) -> Lattice | None:
    zeros, bits = list(lattice.zeros), list(lattice.bits)
    zeros[term] += step * low
    bits[term] -= step
    return replace(lattice, zeros=tuple(zeros), bits=tuple(bits)) if bits[term] >= 0 else None


def _lesser_shift(lattice: Lattice, step: int) -> Lattice | None:
    drops = [step * power for power in range(lattice.degree, -1, -1)]
    return _with_coarser_sums(replace(lattice, shift=lattice.shift - step), drops)


def _fewer_guard_bits(lattice: Lattice, step: int) -> Lattice | None:
    drops = [step] * len(lattice.zeros)
    return _with_coarser_sums(replace(lattice, guard_bits=lattice.guard_bits - step), drops)


def _with_coarser_sums(lattice: Lattice, drops: list[int]) -> Lattice | None:
    """Each sum has lost so many low bits. Its coefficient loses those that it had among them."""
    if min(lattice.shift, lattice.guard_bits) < 0:
        return None
    left = [zeros - drop for zeros, drop in zip(lattice.zeros, drops, strict=True)]
    bits = (max(bits + min(zeros, 0), 0) for bits, zeros in zip(lattice.bits, left, strict=True))
    return replace(lattice, zeros=tuple(max(zeros, 0) for zeros in left), bits=tuple(bits))
