"""From ideal pieces to a table that still has their shape after rounding."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.polynomial import polynomial

from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.dtypes import holder
from pypace._spec.floats import FORMATS, Format
from pypace._spec.modes import Modes
from pypace._table import Table
from pypace.fitting._metrics import ABSOLUTE, Metric
from pypace.fitting._pieces import Pieces, lowest
from pypace.fitting._rounding import horner, local_form, round_points, shaped_coeffs
from pypace.fitting._shape import Conflict, Shape
from pypace.fitting._types import EPSILON, Floats, Function, Indices

_MAX_NUDGES = 200


def wide_definitions(
    columns: list[Pieces],
    form: Format,
    modes: Modes,
    shapes: list[Shape],
    metric: Metric = ABSOLUTE,
    keep: Floats | None = None,
    harmless: float = 0.0,
) -> list[Definition]:
    """`wide_definition` for each column, with the same points and origins in all."""

    def stored(origins: Floats | None) -> list[Definition]:
        return [
            wide_definition(pieces, form, modes, shape, metric, keep, harmless, origins)
            for pieces, shape in zip(columns, shapes, strict=True)
        ]

    alone = stored(None)
    wishes = np.array(
        [column.origins for column in alone if column.origins is not None], np.float64
    )
    if len(alone) == 1 or not wishes.size:
        return alone
    # Each piece takes the origin of the first column that wants one.
    return stored(wishes[(wishes != 0).argmax(axis=0), np.arange(wishes.shape[1])])


def stacked(columns: list[Definition], value_shape: tuple[int, ...]) -> Definition:
    """One table from its columns, which share their points and origins."""
    coeffs = np.stack([column.coeffs for column in columns], axis=-1)[..., : math.prod(value_shape)]
    return replace(columns[0], coeffs=coeffs.reshape(coeffs.shape[:2] + value_shape))


def wide_definition(
    pieces: Pieces,
    form: Format,
    modes: Modes,
    shape: Shape,
    metric: Metric = ABSOLUTE,
    keep: Floats | None = None,
    harmless: float = 0.0,
    origins: Floats | None = None,
) -> Definition:
    """The pieces as a table of the wide arithmetic.

    The points in `keep` are stored exactly. Unless origins are given, they are left out if that
    adds no more than `harmless` to the error, because they slow a table down.
    """
    points = np.append(pieces.low, pieces.high[-1])
    kept = np.zeros(0) if keep is None else keep
    if shape.smooth >= 0 or shape.direction:
        kept, harmless = np.append(kept, points[1:-1]), 0.0
    if modes.outside == "periodic":
        kept = np.append(kept, points[[0, -1]])
    if shape.tails[0] is not None:
        points[[0, -1]] = -np.inf, np.inf
    stored_points = round_points(points, kept, pieces.coeffs.shape[1] - 1, form)

    if modes.reduction == "exp" and form.name == "float32" and not shape.pins:
        # This near zero, origins would gain only half an ulp and would slow softmax.
        origins = 0 * pieces.low

    def store(ideal: Pieces) -> Definition:
        if origins is None:
            coeffs, chosen = local_form(ideal, form, shape, metric, harmless)
        else:
            coeffs, chosen = shaped_coeffs(ideal, origins, form, shape), origins
        return Definition(coeffs.astype(holder(form.name)), stored_points, chosen, form.name, modes)

    return store_in_shape(pieces, shape, store)


def store_in_shape(
    pieces: Pieces, shape: Shape, store: Callable[[Pieces], Definition]
) -> Definition:
    """`store(pieces)`, mended wherever rounding broke the shape.

    A piece that leaves the bounds or steps back is flattened towards one of its own values, a
    little more in each round. That must end, because constants stay in order when they are rounded.
    """
    definition = _hit_pins(store(pieces), pieces, shape)
    if not shape.has_inequalities:
        return definition
    anchors = pieces.end_values().mean(axis=1)
    anchors[shape.pins_held(pieces).argmax(axis=0)] = [pin.y for pin in shape.pins]
    anchors = anchors.clip(*shape.bounds)
    if shape.direction:
        anchors = shape.direction * np.maximum.accumulate(shape.direction * anchors)
    constants = np.eye(1, pieces.coeffs.shape[1]) * anchors[:, None]
    spans = np.abs(pieces.coeffs - constants).sum(axis=1) + 1e-300
    shares = np.zeros(anchors.size)
    while (faults := shape_faults(definition, shape, pieces.low[0], pieces.high[-1])).any():
        growing = (faults > 0) & (shares < 1)
        if not growing.any():
            where = pieces.low[faults.argmax()]
            raise Conflict(
                f"the constraints cannot hold together in {definition.dtype} near x = {where:.9g}"
            )
        shares[growing] = np.maximum(2 * shares, faults / spans)[growing].clip(EPSILON, 1)
        flattened = pieces.coeffs * (1 - shares[:, None]) + constants * shares[:, None]
        definition = _hit_pins(store(replace(pieces, coeffs=flattened)), pieces, shape)
    return definition


def evaluator(definition: Definition, form: Format) -> Function:
    """The table as a function of inputs that are exact in `form` and are given that dtype."""
    if form.name == definition.dtype:  # NumPy has no bfloat16 to give a Table
        return lambda x: evaluate_in_dtype(definition, x).astype(np.float64)
    table = Table.from_definition(definition)
    return lambda x: np.asarray(table(np.asarray(x, form.name)), np.float64)


def input_formats(definition: Definition) -> list[Format]:
    """The dtypes of x that a fit answers for: the table's own first, and then all wider ones."""
    form = FORMATS[definition.dtype]
    if definition.modes.arithmetic.is_hardware:
        return [form]
    return [
        form,
        *(FORMATS[name] for name in ("float32", "float64") if FORMATS[name].bits > form.bits),
    ]


def shape_faults(definition: Definition, shape: Shape, low: float, high: float) -> Floats:
    """How far each stored piece leaves the bounds or steps back, for x in [low, high]."""
    points = definition.points.astype(np.float64).clip(low, high)
    faults = np.zeros(points.size - 1)
    for form in input_formats(definition):
        x = np.unique([form.before(points), form.up(points), form.after(points)])
        if (every := form.every_float(low, high)) is not None:
            x = np.union1d(x, every)
        x = x if shape.seam else x[(low <= x) & (x <= high)]
        y, piece = evaluator(definition, form)(x), _piece_of(definition, x)
        if shape.seam:  # Beyond the reduced range lie its copies.
            piece[x < low], piece[x >= high] = faults.size - 1, 0
        np.fmax.at(faults, piece, np.maximum(shape.bounds[0] - y, y - shape.bounds[1]))
        for side in (piece[:-1], piece[1:]):
            np.fmax.at(faults, side, -shape.direction * np.diff(y))
    step = FORMATS[definition.modes.arithmetic.step_dtype(definition.dtype)]
    if step.bits > 16:  # There are too many inputs to try, so look at the polynomials.
        coeffs = definition.coeffs.astype(np.float64)
        origins = 0 if definition.origins is None else definition.origins[:, None]
        slopes = shape.direction * (coeffs * np.arange(coeffs.shape[1])[::-1])[:, :-1]

        def room(x: Floats) -> Floats:
            least = np.full(x.shape, np.inf)
            for sign, bound in zip((1, -1), shape.bounds, strict=True):
                if np.isfinite(bound):
                    gap = sign * np.column_stack([coeffs[:, :-1], coeffs[:, -1] - bound])
                    value, rounding = horner(gap, x - origins, 3 * step.roundoff)
                    least = np.minimum(least, value - rounding + EPSILON / 8 * abs(bound))
            if slopes.any():
                value, rounding = horner(slopes, x - origins, 8 * EPSILON)
                least = np.minimum(
                    least,
                    (value + rounding + 64 * EPSILON * np.abs(value).max(axis=1, keepdims=True))
                    * np.diff(points)[:, None],
                )
            return np.asarray(least)

        faults = np.fmax(faults, -lowest(room, points[:-1], points[1:])[1])
    return np.where(shape.is_tail(faults.size), 0, faults)


def _piece_of(definition: Definition, x: Floats) -> Indices:
    inner = definition.points[1:-1].astype(np.float64)
    return np.searchsorted(
        inner, x, "left" if definition.modes.arithmetic.ties_go_left else "right"
    )


def _hit_pins(definition: Definition, pieces: Pieces, shape: Shape) -> Definition:
    """Nudge the stored coefficients until the table gives each pin's result to the bit."""
    if not shape.pins:
        return definition
    form, rng = FORMATS[definition.dtype], np.random.default_rng(0)
    inputs, results, x, y, _ = np.array(shape.pins).T
    scales = np.where(y == 0, 1, results / y)  # A range reduction scales the results by these.
    piece, coeffs = _piece_of(definition, x), definition.coeffs.astype(np.float64)
    shifted = x - (0 if definition.origins is None else definition.origins[piece])
    for attempt in range(_MAX_NUDGES):
        misses = form.nearest(results) - evaluator(definition, form)(inputs)
        if not misses.any():
            return definition
        if shape.is_tail(pieces.low.size)[piece[misses != 0]].any() and not any(
            tail and tail.movable for tail in shape.tails
        ):
            break
        for i in np.unique(piece[misses != 0]):
            mine = piece == i
            count = min(int(mine.sum()), coeffs.shape[1])
            if attempt % 4 == 3:  # The lowest terms are too coarse, so vary the higher ones.
                coeffs[i, :-1] *= 1 + 2 * form.roundoff * rng.uniform(-1, 1, coeffs.shape[1] - 1)
            else:
                change = polynomial.polyfit(
                    shifted[mine], (misses / scales)[mine], count - 1, full=True
                )[0]
                coeffs[i, -count:] += change[::-1] * (rng.uniform(0.5, 1.2) if attempt else 1)
        coeffs[piece[shifted == 0], -1] = y[shifted == 0]
        coeffs = form.nearest(coeffs)
        definition = replace(definition, coeffs=coeffs.astype(holder(form.name)))
    where = inputs[np.argmax(misses != 0)]
    raise Conflict(f"no {form.name} table with these pieces is exact at x = {where:.9g}")
