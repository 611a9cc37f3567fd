"""Jumps, kinks, poles and zeros, which are found where the panels have become very narrow."""

import numpy as np

from pypace.fitting._types import Floats, Function, Indices
from pypace.fitting.survey.panels import FINEST_FLOATS, Panels, end_values

_NARROW = 2.0**-17  # Detail finer than this share of the domain may be a break.
_SHARP = 2.0**-30  # Detail finer than this is a break of its own, however near the next one.


def find_breaks(f: Function, edges: Floats, relative: bool) -> Floats:
    """One break for each run of very narrow panels, or more where it holds several jumps."""
    widths, (low, high) = np.diff(edges), edges[[0, -1]]
    floats = widths / np.spacing(np.maximum(np.abs(edges[:-1]), np.abs(edges[1:])))

    def runs(panels: Indices, limit: float) -> list[Indices]:
        narrow = panels[(widths[panels] < limit) | (floats[panels] <= FINEST_FLOATS)]
        apart = np.flatnonzero(edges[narrow[1:]] - edges[narrow[:-1] + 1] > 16 * limit)
        return np.split(narrow, apart + 1) if narrow.size else []

    breaks: list[float] = []
    for wide_run in runs(np.arange(widths.size), _NARROW * (high - low)):
        sharp = runs(wide_run, _SHARP * (high - low))
        for run in sharp if len(sharp) > 1 else [wide_run]:
            finest, least = run[floats[run] <= FINEST_FLOATS], widths[run].min()
            if finest.size and (jumps := _find_jumps(f, edges, finest, relative)):
                breaks += jumps
                continue
            steep = run[widths[run] <= 16 * least]
            if steep[0] > 0 and steep[-1] < widths.size - 1:  # A steep end is not a kink.
                narrowest = run[widths[run] <= 1.5 * least]
                breaks.append(_simplest_between(edges[narrowest[0]], edges[narrowest[-1] + 1]))
    found: Floats = np.unique(breaks)
    return np.asarray(found[(low < found) & (found <= high)])


def breaks_between(panels: Panels) -> Floats:
    """The edges at which these sorted panels' values or slopes disagree beyond their residuals."""
    doubts = 1e4 * (panels.residual + panels.rounding) * panels.size
    broken = np.zeros(panels.low.size - 1, dtype=bool)
    for order in (0, 1):
        (starts, ends), allowed = end_values(panels, order), doubts / panels.half**order
        broken |= np.abs(starts[1:] - ends[:-1]) > allowed[1:] + allowed[:-1]
    return panels.low[1:][broken]


def _find_jumps(f: Function, edges: Floats, panels: Indices, relative: bool) -> list[float]:
    """Try every float in and beside these tiny panels."""
    low, high = edges[panels], edges[panels + 1]
    spacing = np.spacing(np.minimum(np.abs(low), np.abs(high)))[:, None]
    x = low[:, None] + spacing * np.arange(-2 * FINEST_FLOATS, 2 * FINEST_FLOATS + 1)
    x = x.clip(edges[0], edges[-1])
    y = f(x)
    _refuse_pole(f, x.ravel(), y.ravel(), edges, relative)
    steps = np.abs(np.diff(y, axis=1))
    return list(x[:, 1:][steps > 0.3 * steps.sum(axis=1, keepdims=True)])


def _refuse_pole(f: Function, x: Floats, y: Floats, edges: Floats, relative: bool) -> None:
    """Refuse an |f| that keeps growing right down to the spacing of floats."""
    for power in (1, -1) if relative else (1,):
        at = np.argmax(np.abs(y) ** power)
        distances = np.spacing(abs(x[at])) * np.array([[2.0**10], [2.0**20]])
        around = x[at] + distances * [-1, 1]
        inside = around.clip(edges[0], edges[-1])
        near, far = np.where(inside == around, np.abs(f(inside)) ** power, 0).max(axis=1)
        if far > 0 and abs(y[at]) ** power > 3 * near > 9 * far:
            if power < 0:
                raise _zero_error(x[at])
            raise ValueError(f"f has a pole near x = {x[at]:.15g}, where it reaches {y[at]:.3g}")


def refuse_zero(f: Function, x: Floats) -> None:
    """Raises ValueError if f is zero at one of these sorted points, or changes sign between two."""
    signs = np.sign(f(x))
    if not signs.all():
        raise _zero_error(x[np.argmin(np.abs(signs))])
    if signs.min() < signs.max():
        at = np.argmax(signs != signs[0])
        low, high = x[at - 1], x[at]
        for _ in range(64):
            middle = low + (high - low) / 2
            same = np.sign(f(np.array([middle]))) == signs[0]
            low, high = (middle, high) if same else (low, middle)
        raise _zero_error(_simplest_between(low, high))


def _zero_error(x: float) -> ValueError:
    return ValueError(
        f"f is zero or changes sign near x = {x:.15g}, where a relative error has no meaning; "
        'use error="abs", another domain, or exact_at for that zero'
    )


def _simplest_between(low: float, high: float) -> float:
    """The number with the fewest digits in [low, high]: kinks are mostly at such numbers."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(f"{low + (high - low) / 2:.{digits}e}") for digits in range(17))
    return next(x for x in rounded if low <= x <= high)
