"""From ideal pieces to the numbers that a table stores, losing as little as the dtype allows."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pypace._spec.dtypes import holder
from pypace._spec.floats import FORMATS, Format
from pypace._spec.subnormals import LEAST_DOUBLE
from pypace.fitting._problem import Pieces, Problem
from pypace.fitting._types import EPSILON, Floats

_ORIGIN_CHOICES = np.linspace(-0.2, 0.2, 16) * np.pi / 3  # of a half width, about the middle


def round_coeffs(pieces: Pieces, origins: Floats, form: Format) -> Floats:
    """Coefficients (N, D+1) in powers of x - origins, highest first and exact in `form`.

    They are rounded from the top down, and the lower ones make up for each rounding.
    """
    terms = pieces.coeffs.shape[1]
    half = (pieces.high - pieces.low) / 2
    half[half == 0] = 1
    exponents = np.frexp(half)[1]  # work in z = (x - origin) / 2^exponent, which cannot overflow
    offset = (origins - pieces.low) / half - 1
    powers = _chebyshev_in_powers(np.ldexp(1.0, exponents) / half, offset, terms)
    polynomial = np.zeros(pieces.coeffs.shape)
    for k in reversed(range(terms)):
        polynomial += np.where(
            pieces.coeffs[:, k, None] != 0, pieces.coeffs[:, k, None] * powers[k], 0
        )

    rounded, noise = np.empty(polynomial.shape), 2 * EPSILON * np.abs(pieces.coeffs).sum(axis=1)
    for k in reversed(range(terms)):
        wanted = np.ldexp(polynomial[:, k], -k * exponents)
        stored = form.nearest(wanted)
        stored[(np.abs(polynomial[:, k]) < noise) | ~np.isfinite(stored) & (k > 0)] = 0
        rounded[:, terms - 1 - k] = stored
        lost = polynomial[:, k] - np.ldexp(stored, k * exponents)
        rows = lost != 0
        polynomial[rows] -= (lost / powers[k][:, k])[rows, None] * powers[k][rows]
    return rounded + 0.0


def _pruned(pieces: Pieces, origins: Floats, form: Format) -> Pieces:
    """Without the terms that are float64's noise, or that cost more in rounding than they gain."""
    sizes = np.abs(pieces.coeffs)
    from_here_up = np.maximum.accumulate(sizes[:, ::-1], axis=1)[:, ::-1]
    useful = from_here_up > EPSILON * sizes.sum(axis=1, keepdims=True)
    # In powers of x - origin, the terms of T_k add up to about growth^k.
    width = np.maximum(pieces.high - pieces.low, LEAST_DOUBLE)
    reach = 1 + 2 * np.abs(2 * (origins - pieces.low) / width - 1)
    growth = reach + np.hypot(reach, 1)
    useful &= form.roundoff * growth[:, None] ** np.arange(sizes.shape[1]) < 16
    return replace(pieces, coeffs=pieces.coeffs * useful)


def _chebyshev_in_powers(slope: Floats, offset: Floats, terms: int) -> list[Floats]:
    """T_k(slope z + offset) for each k, as (N, terms) coefficients of z, lowest power first."""
    powers = [np.zeros((slope.size, terms))]
    powers[0][:, 0] = 1
    for k in range(1, terms):
        times_t = offset[:, None] * powers[-1]
        times_t[:, 1:] += slope[:, None] * powers[-1][:, :-1]
        powers.append(times_t if k == 1 else 2 * times_t - powers[-2])
    return powers


def plain_form(problem: Problem, pieces: Pieces, form: Format) -> Floats:
    """Rounded coefficients in powers of x itself."""
    zeros = np.zeros(pieces.low.size)
    coeffs = round_coeffs(_pruned(pieces, zeros, form), zeros, form)
    set_tails(problem, coeffs, form)
    return coeffs


def local_form(problem: Problem, pieces: Pieces, form: Format) -> tuple[Floats, Floats]:
    """Rounded coefficients and their origins, which are zero unless that costs accuracy."""
    origins = _choose_origins(pieces, form)
    plain = plain_form(problem, pieces, form)
    local = round_coeffs(_pruned(pieces, origins, form), origins, form)

    half = (pieces.high - pieces.low) / 2
    x = pieces.low[:, None] + half[:, None] * np.linspace(0, 2, 2 * problem.degree + 3)
    ideal = pieces.at(x)
    weights = problem.metric.factors(ideal)
    plain_loss, local_loss = (
        (_loss(coeffs, shifted, ideal, form) * weights).max(axis=1)
        for coeffs, shifted in ((plain, x), (local, x - origins[:, None]))
    )
    is_tail = np.zeros(half.size, dtype=bool)
    is_tail[[0, -1]] = [tail is not None for tail in problem.tails]
    harmless = 0.004 * problem.peak_errors(pieces).max()
    use_plain = is_tail | (plain_loss <= 1.1 * local_loss + harmless)
    if not use_plain.all():  # origins are fetched anyway
        use_plain = is_tail | (plain_loss <= local_loss)
    return np.where(use_plain[:, None], plain, local), np.where(use_plain, 0.0, origins)


def set_tails(problem: Problem, coeffs: Floats, form: Format) -> None:
    """Write the asymptotes themselves, which must hold out to infinity."""
    for row, tail in zip((0, -1), problem.tails, strict=True):
        if tail is not None:
            coeffs[row] = np.append(np.zeros(coeffs.shape[1]), form.nearest(tail))[2:]


def _choose_origins(pieces: Pieces, form: Format) -> Floats:
    """Near each middle, where the polynomial's value is most nearly exact in the dtype."""
    half = (pieces.high - pieces.low)[:, None] / 2
    choices = _arithmetic(form).nearest(pieces.low[:, None] + half * (1 + _ORIGIN_CHOICES))
    values = pieces.at(choices.clip(pieces.low[:, None], pieces.high[:, None]))
    misses = np.abs(form.nearest(values) - values) + 1e-300 * np.abs(_ORIGIN_CHOICES)
    return np.asarray(choices[np.arange(half.size), misses.argmin(axis=1)])


def _loss(coeffs: Floats, shifted: Floats, ideal: Floats, form: Format) -> Floats:
    """A bound on what stored coefficients and Horner's roundings add to the error."""
    value, rounding = coeffs[:, :1] + 0 * shifted, np.zeros(shifted.shape)
    for column in coeffs.T[1:]:
        roundoff = _arithmetic(form).roundoff * (value != 0)  # a leading zero's step is exact
        value = value * shifted + column[:, None]
        rounding = rounding * np.abs(shifted) + np.abs(value) * roundoff
    return np.nan_to_num(np.abs(value - ideal) + rounding, nan=np.inf)


def _arithmetic(form: Format) -> Format:
    return form if form.name == "float64" else FORMATS["float32"]


def round_points(points: Floats, keep: Floats, degree: int, form: Format) -> NDArray[Any]:
    """The points in the table's dtype or, where rounding them would matter, a wider one.

    All round up but the first, so inputs of that dtype keep their pieces and the domain only grows.
    Those in `keep` do not move.
    """
    widths = np.pad(np.diff(points), 1, constant_values=np.inf)
    # Beyond its interval, a polynomial's error grows as a Chebyshev polynomial does.
    leeway = 0.01 / (degree + 1) ** 2 * np.minimum(widths[:-1], widths[1:])
    leeway[np.isin(points, keep)] = 0
    finite = np.isfinite(points)
    for narrow in (form, _arithmetic(form)):
        rounded = np.append(narrow.down(points[0]), narrow.up(points[1:]))
        if (np.abs(rounded - points) <= leeway)[finite].all() and np.isfinite(
            rounded[finite]
        ).all():
            return rounded.astype(holder(narrow.name))
    return points
