"""A first look at the function: where it has detail, where it breaks, and whether it can be fitted.

Panels that a polynomial does not resolve are split, worst first, until they are a few floats wide.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from pypace._spec.subnormals import LEAST_DOUBLE
from pypace.fitting._target import Target
from pypace.fitting._types import EPSILON, Floats, Mask

_FIRST_PANELS = 256
_SCAN_PER_PANEL = 256
_PANEL_BUDGET = 100_000
_SPLITS_PER_ROUND = 512
_MAX_ROUNDS = 200
_FAINT = 1e-4  # of |f|
_CHILDREN = np.linspace(0, 1, 9)
_NODES = chebyshev.chebpts2(16)
_TO_LAST_COEFFS = np.linalg.inv(chebyshev.chebvander(_NODES, 15))[-3:].T
_OVERLAP = 1.06  # panels look past their edges, or a kink on an edge would go unseen
_RESOLVED = 64 * EPSILON
_FINEST_FLOATS = 64
_BREAK_WIDTH = 2.0**-17  # of the domain: detail finer than this is a candidate break


@dataclass(frozen=True)
class Survey:
    landmarks: Floats  # sorted, from one end of the domain to the other, dense where f has detail
    breaks: Floats  # sorted jumps and kinks, each as the first x of its right side
    largest: float  # of |f|
    noise: float  # roughness that splitting did not remove; relative if the error is


def survey(target: Target, relative: bool) -> Survey:
    """Explore f. Raises ValueError at a pole, and at a zero if the error is relative."""
    edges = _first_edges(target.low, target.high, _scan_for_spikes(target))
    low, high = edges[:-1], edges[1:]
    scale = 0.0 if relative else float(np.median(np.abs(target(edges))))
    roughness, size = _inspect(target, low, high, scale, relative)
    finished, largest = [edges], float(size.max())
    noise = np.zeros(1)
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        order = np.argsort(-roughness)[: np.count_nonzero(roughness)]
        low, high, roughness, size = low[order], high[order], roughness[order], size[order]
        if not (order.size and rounds_left and sum(map(np.size, finished)) < _PANEL_BUDGET):
            break
        count = min(order.size, _SPLITS_PER_ROUND)
        children, geometric = _split(low[:count], high[:count])
        finished.append(children[:, 1:-1].ravel())
        new_low, new_high = children[:, :-1].ravel(), children[:, 1:].ravel()
        new_roughness, new_size = _inspect(target, new_low, new_high, scale, relative)
        largest = max(largest, float(new_size.max()))

        # Faint roughness that is all over a panel, and no less in its parts, is noise.
        by_parent = new_roughness.reshape(count, -1)
        faint = (roughness[:count] < _FAINT) & ~geometric
        noisy = faint & (np.sort(by_parent, axis=1)[:, 2] > roughness[:count] / 16)
        noise = np.append(noise, (roughness * (1 if relative else size))[:count][noisy])
        by_parent[noisy] = 0
        low, high = np.append(low[count:], new_low), np.append(high[count:], new_high)
        roughness, size = (
            np.append(roughness[count:], new_roughness),
            np.append(size[count:], new_size),
        )
    noise = np.append(noise, roughness * (1 if relative else size))

    edges = np.unique(np.concatenate(finished))
    breaks = _find_breaks(target, edges, relative)
    landmarks = np.unique(np.concatenate([edges, breaks, np.nextafter(breaks, -np.inf)]))
    if relative:
        _refuse_zero(target, landmarks)
    return Survey(landmarks, breaks, largest * (largest > LEAST_DOUBLE), float(noise.max()))


def _scan_for_spikes(target: Target) -> Floats:
    """Edges that close in on features narrow enough to slip between a panel's nodes."""
    x = np.linspace(target.low, target.high, _FIRST_PANELS * _SCAN_PER_PANEL + 8)
    y = target(x)
    spikes = np.abs(np.diff(y / (np.abs(y).max() or 1), 8)).reshape(_FIRST_PANELS, -1)
    panels = np.flatnonzero(spikes.max(axis=1) > 1e-11)
    centres = panels * _SCAN_PER_PANEL + spikes[panels].argmax(axis=1) + 4
    return np.asarray(x[centres[:, None] + [-4, 0, 4]].ravel())


def _first_edges(low: float, high: float, spikes: Floats) -> Floats:
    """Even panels, and on a wide domain more of them around zero, where features tend to be."""
    powers = 2.0 ** np.arange(-2, min(64, math.log2((high - low) / _FIRST_PANELS or 1)))
    extra = np.concatenate([spikes, powers, -powers, [0.0]])
    extra = extra[(low < extra) & (extra < high)]
    return np.unique(np.append(np.linspace(low, high, _FIRST_PANELS + 1), extra))


def _inspect(
    target: Target, low: Floats, high: Floats, scale: float, relative: bool
) -> tuple[Floats, Floats]:
    """Each panel's roughness (0 once there is no more to learn) and the size it is relative to."""
    reach = (high - low) * (_OVERLAP / 2 - 0.5)
    start, stop = np.maximum(low - reach, target.low), np.minimum(high + reach, target.high)
    x = start[:, None] + (stop - start)[:, None] * (_NODES / 2 + 0.5)
    y = target(x)
    if relative:
        _refuse_zero(target, x[np.argmin((y.min(axis=1) > 0) | (y.max(axis=1) < 0))])
    size = np.maximum(np.abs(y).max(axis=1), max(scale, LEAST_DOUBLE))
    floats = (high - low) / np.spacing(np.maximum(np.abs(low), np.abs(high)))
    y = y / size[:, None]
    residual = np.abs(y @ _TO_LAST_COEFFS).max(axis=1)
    if relative:  # close in on a zero that f only touches
        residual[np.abs(y).min(axis=1) < 1 / 16] = 1
    rounded_nodes = np.minimum(np.ptp(y, axis=1) / floats, 0.5)
    noise = _RESOLVED + rounded_nodes + 100 * LEAST_DOUBLE / size
    return np.where((residual > noise) & (floats > _FINEST_FLOATS), residual, 0.0), size


def _split(low: Floats, high: Floats) -> tuple[Floats, Mask]:
    """Children's edges, and which are geometric because the panel spans many octaves."""
    edges = low[:, None] + (high - low)[:, None] * _CHILDREN
    near, far = np.minimum(np.abs(low), np.abs(high)), np.maximum(np.abs(low), np.abs(high))
    steep = far > 4 * near
    near = np.where(near > 0, near, np.maximum(far * 2.0**-64, LEAST_DOUBLE))
    geometric = np.exp(np.log(near)[:, None] + (np.log(far) - np.log(near))[:, None] * _CHILDREN)
    edges[steep] = np.where((high > 0)[:, None], geometric, -geometric[:, ::-1])[steep]
    edges[:, 0], edges[:, -1] = low, high
    return np.clip(edges, low[:, None], high[:, None]), steep


def _find_breaks(target: Target, edges: Floats, relative: bool) -> Floats:
    """One break for each run of very narrow panels, or more where it holds several jumps."""
    widths = np.diff(edges)
    limit = _BREAK_WIDTH * (target.high - target.low)
    narrow = np.flatnonzero(widths < limit)
    apart = np.flatnonzero(edges[narrow[1:]] - edges[narrow[:-1] + 1] > 16 * limit)
    breaks: list[float] = []
    for run in np.split(narrow, apart + 1) if narrow.size else []:
        floats = widths[run] / np.spacing(np.maximum(np.abs(edges[run]), np.abs(edges[run + 1])))
        finest = run[floats <= _FINEST_FLOATS]
        jumps = _find_jumps(target, edges[finest], edges[finest + 1], relative)
        at_end = np.isin(run[widths[run] <= 16 * widths[run].min()], [0, widths.size - 1]).any()
        narrowest = run[widths[run] <= 1.5 * widths[run].min()]
        kink = _simplest_between(edges[narrowest[0]], edges[narrowest[-1] + 1])
        breaks += jumps or ([] if at_end else [kink])  # a steep end is no kink
    found = np.unique(breaks)
    return found[(target.low < found) & (found <= target.high)]


def _find_jumps(target: Target, low: Floats, high: Floats, relative: bool) -> list[float]:
    """Try every float in and beside these tiny panels."""
    if low.size == 0:
        return []
    spacing = np.spacing(np.minimum(np.abs(low), np.abs(high)))[:, None]
    x = low[:, None] + spacing * np.arange(-2 * _FINEST_FLOATS, 2 * _FINEST_FLOATS + 1)
    x = x.clip(target.low, target.high)
    y = target(x)
    _refuse_pole(target, x.ravel(), y.ravel(), relative)
    steps = np.abs(np.diff(y, axis=1))
    return list(x[:, 1:][steps > 0.3 * steps.sum(axis=1, keepdims=True)])


def _refuse_pole(target: Target, x: Floats, y: Floats, relative: bool) -> None:
    """Refuse an |f| that keeps growing right down to the spacing of floats."""
    for power in (1, -1) if relative else (1,):
        at = np.argmax(np.abs(y) ** power)
        distances = np.spacing(abs(x[at])) * np.array([[2.0**10], [2.0**20]])
        around = x[at] + distances * [-1, 1]
        sizes = np.abs(target(around)) ** power
        sizes[(around < target.low) | (around > target.high)] = 0
        near, far = sizes.max(axis=1)
        if far > 0 and abs(y[at]) ** power > 3 * near > 9 * far:
            if power < 0:
                raise _zero_error(x[at])
            raise ValueError(f"f has a pole near x = {x[at]:.15g}, where it reaches {y[at]:.3g}")


def _refuse_zero(target: Target, x: Floats) -> None:
    signs = np.sign(target(x))
    if not signs.all():
        raise _zero_error(x[np.argmin(np.abs(signs))])
    if signs.min() < signs.max():
        at = np.argmax(signs != signs[0])
        low, high = x[at - 1], x[at]
        for _ in range(64):
            middle = low + (high - low) / 2
            same = np.sign(target(np.array(middle))) == signs[0]
            low, high = (middle, high) if same else (low, middle)
        raise _zero_error(_simplest_between(low, high))


def _zero_error(x: float) -> ValueError:
    return ValueError(
        f"f is zero or changes sign near x = {x:.15g}, where a relative error has no meaning; "
        'use error="abs" or another domain'
    )


def _simplest_between(low: float, high: float) -> float:
    """The number with the fewest digits in [low, high]: kinks are mostly at such numbers."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(f"{low + (high - low) / 2:.{digits}e}") for digits in range(17))
    return next(x for x in rounded if low <= x <= high)
