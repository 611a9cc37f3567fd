"""From ideal pieces to the numbers that a table stores, losing as little as the dtype allows."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pypace._spec.dtypes import arithmetic_dtype, holder
from pypace._spec.floats import FORMATS, Format
from pypace._spec.subnormals import LEAST_DOUBLE
from pypace.fitting._metrics import Metric
from pypace.fitting._pieces import Pieces, chebyshev_in_powers, lowest
from pypace.fitting._shape import Shape
from pypace.fitting._types import EPSILON, Floats, Mask

_ORIGIN_CHOICES = np.linspace(-0.2, 0.2, 16) * np.pi / 3
"""The origins to try, as offsets from a piece's middle in half widths."""


def round_coeffs(pieces: Pieces, origins: Floats, form: Format) -> Floats:
    """Coefficients (N, D+1) in powers of x - origins, highest first and exact in `form`.

    They are rounded from the top down, and the lower ones make up for each rounding.
    """
    terms = pieces.coeffs.shape[1]
    half = (pieces.high - pieces.low) / 2
    half[half == 0] = 1
    exponents = np.frexp(half)[1]  # Work in z = (x - origin) / 2^exponent, which cannot overflow.
    offset = (origins - pieces.low) / half - 1
    powers = chebyshev_in_powers(np.ldexp(1.0, exponents) / half, offset, terms)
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
    """The pieces without terms that are float64's noise, or that lose more than they gain."""
    sizes = np.abs(pieces.coeffs)
    from_here_up = np.maximum.accumulate(sizes[:, ::-1], axis=1)[:, ::-1]
    useful = from_here_up > EPSILON * sizes.sum(axis=1, keepdims=True)
    # In powers of x - origin, the terms of T_k add up to about growth^k.
    width = np.maximum(pieces.high - pieces.low, LEAST_DOUBLE)
    reach = 1 + 2 * np.abs(2 * (origins - pieces.low) / width - 1)
    growth = reach + np.hypot(reach, 1)
    useful &= form.roundoff * growth[:, None] ** np.arange(sizes.shape[1]) < 16
    return replace(pieces, coeffs=pieces.coeffs * useful)


def shaped_coeffs(pieces: Pieces, origins: Floats, form: Format, shape: Shape) -> Floats:
    """Rounded coefficients, in which what the shape decides is written exactly."""
    coeffs = round_coeffs(_pruned(pieces, origins, form), origins, form)
    for pin, held in zip(shape.pins, shape.pins_held(pieces).T, strict=True):
        rows = held & (origins == pin.x)
        coeffs[rows, max(coeffs.shape[1] - pin.zeros, 0) :] = 0
        coeffs[rows, -1] = form.nearest(pin.y)
    if shape.direction and coeffs.shape[1] > 1:  # Rounding must not reverse the slope at an origin.
        nearest = _arithmetic(form).nearest
        inside = (nearest(pieces.low) <= origins) & (origins <= nearest(pieces.high))
        coeffs[inside & (coeffs[:, -2] * shape.direction < 0), -2] = 0
    for row, tail in zip((0, -1), shape.tails, strict=True):
        if tail is not None:  # A tail is written exactly, because it must hold out to infinity.
            middle = (pieces.low[row] + pieces.high[row]) / 2
            shift = pieces.coeffs[row, 0] - tail.at(middle) if tail.movable else 0
            line = form.nearest([tail.slope, tail.intercept + shift])
            coeffs[row] = np.append(np.zeros(coeffs.shape[1]), line)[2:]
    return coeffs


def local_form(
    pieces: Pieces, form: Format, shape: Shape, metric: Metric, harmless: float
) -> tuple[Floats, Floats]:
    """Rounded coefficients and their origins, which are zero where that loses only `harmless`."""
    origins, needed = _choose_origins(pieces, form), np.zeros(pieces.low.size, dtype=bool)
    if shape.direction:
        origins, needed = _steadiest_origins(pieces, origins, shape.direction, _arithmetic(form))
    # A piece gives its constant term at its origin, which matters most for the smallest value.
    holds = shape.pins_held(pieces)
    for k in np.argsort([-abs(pin.y) for pin in shape.pins]):
        origins[holds[:, k]], needed[holds[:, k]] = _arithmetic(form).nearest(shape.pins[k].x), True
    plain, local = (shaped_coeffs(pieces, at, form, shape) for at in (0 * origins, origins))

    half = (pieces.high - pieces.low) / 2
    x = pieces.low[:, None] + half[:, None] * np.linspace(0, 2, 2 * plain.shape[1] + 1)
    ideal = pieces.at(x)

    def loss(coeffs: Floats, shifted: Floats) -> Floats:
        value, rounding = horner(coeffs, shifted, _arithmetic(form).roundoff)
        last_step = (
            np.abs(value) * _arithmetic(form).roundoff * coeffs[:, :-1].any(axis=1, keepdims=True)
        )
        bound = np.nan_to_num(np.abs(value - ideal) + rounding + last_step, nan=np.inf)
        return np.asarray((bound * metric.factors(ideal)).max(axis=1))

    plain_loss, local_loss = loss(plain, x), loss(local, x - origins[:, None])
    is_tail = shape.is_tail(half.size)
    use_plain = is_tail | ~needed & (plain_loss <= 1.1 * local_loss + harmless)
    if not use_plain.all():  # The origins are fetched anyway, so use them wherever they help.
        use_plain = is_tail | ~needed & (plain_loss <= local_loss)
    return np.where(use_plain[:, None], plain, local), np.where(use_plain, 0.0, origins)


def _steadiest_origins(
    pieces: Pieces, usual: Floats, direction: int, form: Format
) -> tuple[Floats, Mask]:
    """The origins at which Horner's roundings are least able to turn monotone pieces back.

    Those roundings must be smaller than the rise from one input to the next. The mask says where
    zero would be a worse origin.
    """
    slopes, half = pieces.slopes(), (pieces.high - pieces.low) / 2
    flattest = lowest(lambda x: direction * slopes.at(x), pieces.low, pieces.high)[0]
    spread = np.linspace(pieces.low, pieces.high, 9)
    choices = form.nearest(np.vstack([0 * usual, usual, flattest, spread]))
    x = np.linspace(pieces.low, pieces.high, 48, axis=1)
    rises = np.abs(slopes.at(x)) / half[:, None]
    risks = []
    for origins in choices:
        shifted = x - origins[:, None]
        noise = horner(round_coeffs(pieces, origins, form), shifted, 1.0)[1]
        risk = noise / (rises * np.maximum(np.abs(x), np.abs(shifted)) + 1e-300)
        risks.append(np.fmax(risk, 0.7).max(axis=1))
    best = 1 + np.argmin(risks[1:], axis=0)
    return choices[best, np.arange(best.size)], risks[0] > np.min(risks, axis=0)


def horner(coeffs: Floats, shifted: Floats, roundoff: float) -> tuple[Floats, Floats]:
    """The values (N, G) of stored polynomials, and a bound on all roundings but the last one."""
    value, rounding, step = coeffs[:, :1] + 0 * shifted, np.zeros(shifted.shape), 0.0 * shifted
    for column in coeffs.T[1:]:
        rounding = (rounding + step) * np.abs(shifted)
        exact = value == 0  # A step after a leading zero rounds nothing.
        value = value * shifted + column[:, None]
        step = np.where(exact, 0, np.abs(value) * roundoff)
    return value, rounding


def _choose_origins(pieces: Pieces, form: Format) -> Floats:
    """A point near each middle, where the polynomial's value is most nearly exact in the dtype."""
    half = (pieces.high - pieces.low)[:, None] / 2
    choices = _arithmetic(form).nearest(pieces.low[:, None] + half * (1 + _ORIGIN_CHOICES))
    values = pieces.at(choices.clip(pieces.low[:, None], pieces.high[:, None]))
    misses = np.abs(form.nearest(values) - values) + 1e-300 * np.abs(_ORIGIN_CHOICES)
    return np.asarray(choices[np.arange(half.size), misses.argmin(axis=1)])


def _arithmetic(form: Format) -> Format:
    return FORMATS[arithmetic_dtype(form.name)]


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
