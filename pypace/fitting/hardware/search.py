"""The search that turns ideal pieces into a table that the hardware unit can hold."""

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.dtypes import holder
from pypace._spec.floats import Format
from pypace.fitting._pieces import Pieces
from pypace.fitting._problem import Problem
from pypace.fitting._rounding import shaped_coeffs
from pypace.fitting._storing import shape_faults, store_in_shape
from pypace.fitting._task import Task
from pypace.fitting._types import Floats, Indices
from pypace.fitting.hardware.candidates import propose
from pypace.fitting.hardware.inputs import Inputs
from pypace.fitting.hardware.pool import Pool

_INTERVAL_BUDGET = 260
"""The number of intervals to search, over all rounds."""
_MAX_ROUNDS = 6
_VARIANTS = 3  # A round tries this many variants of each piece's interval.
_CANDIDATE_BUDGET = 400_000
_MAX_CANDIDATES = 4000  # This limit applies to each interval.


def unit_definition(
    task: Task, problem: Problem, ideal: Pieces, pieces: int, form: Format
) -> Definition:
    """A table of exactly `pieces` pieces that the unit can hold."""
    modes, shape, movable = task.modes, problem.shape, task.free_points
    if modes.reduction is not None:  # Only zero is below this eps.
        modes = modes._replace(
            eps=form.least, eps_const=0.0 if modes.reduction == "sqrt" else np.inf
        )

    def define(coeffs: Floats, bounds: Floats) -> Definition:
        """Spare pieces repeat the last one."""
        spare = [float(bounds[-1] if bounds.size else form.down(task.low))]
        for _ in range(pieces - len(coeffs)):
            spare.append(min(float(form.after(spare[-1])), form.largest))
        coeffs = np.pad(coeffs, ((0, pieces - len(coeffs)), (0, 0)), mode="edge")
        points = np.concatenate([[-np.inf], bounds, spare[1:], [np.inf]]) + 0.0
        return Definition(
            coeffs.astype(holder(form.name)),
            points.astype(holder(form.name)),
            None,
            form.name,
            modes,
        )

    # The unit's ties go left, where the ideal pieces' go right.
    meeting = shape.smooth >= 0 or shape.direction
    bounds = form.before(ideal.low[1:]) if movable and not meeting else form.nearest(ideal.low[1:])
    points = np.concatenate([[-np.inf], bounds, [np.inf]]).astype(holder(form.name))
    rounded = store_in_shape(
        ideal,
        shape,
        lambda ideal: Definition(
            shaped_coeffs(ideal, 0 * ideal.low, form, shape).astype(points.dtype),
            points,
            None,
            form.name,
            modes,
        ),
    )
    coeffs = rounded.coeffs.astype(np.float64)
    if meeting or shape.pins:  # The search would undo the joins and the pins.
        return define(coeffs, bounds)
    ideal_error = float(problem.metric.total(ideal.errors))
    found = define(
        *_search(problem, form, coeffs.copy(), bounds, ideal_error, pieces if movable else None)
    )
    if shape.has_inequalities and shape_faults(found, shape, task.low, task.high).any():
        return define(coeffs, bounds)
    return found


def _search(
    problem: Problem,
    form: Format,
    coeffs: Floats,
    bounds: Floats,
    ideal_error: float,
    max_pieces: int | None,
) -> tuple[Floats, Floats]:
    """Better coefficients and bounds. Without `max_pieces`, the bounds stay."""
    inputs, rng = Inputs(problem, form, bounds), np.random.default_rng(0)
    left, right = problem.shape.tails
    pool = Pool(inputs, None if left is None else coeffs[0], None if right is None else coeffs[-1])
    cuts = inputs.cuts_at(bounds)
    free = pool.free_pieces(cuts)
    pool.add([coeffs[[i]] for i in free], _intervals(cuts, free))
    if not free.size or (not inputs.exhaustive and pool.level(cuts) <= 1.005 * ideal_error):
        return coeffs, bounds

    movable = max_pieces is not None
    cuts = np.unique(cuts) if movable else cuts
    rounds = _INTERVAL_BUDGET // (_VARIANTS * cuts.size)
    variants = _VARIANTS if rounds else 1
    rounds = min(max(rounds, 1), _MAX_ROUNDS)
    count = min(max(_CANDIDATE_BUDGET // (rounds * variants * cuts.size), 16), _MAX_CANDIDATES)
    for _ in range(rounds):
        intervals = _intervals(cuts, pool.free_pieces(cuts))
        levels = np.array([pool.best(*interval)[0] for interval in intervals])
        if not levels.any():
            break
        intervals = _vary(intervals, variants, 0.2 * movable, inputs.cells, rng)
        groups = propose(problem, inputs, intervals, levels.repeat(variants), count, rng)
        margins = (np.diff(intervals) // 3 + 1) * movable
        pool.add(groups, (intervals + margins * [-1, 1]).clip(0, inputs.cells))
        if max_pieces is not None:
            cuts = pool.improve(cuts, max_pieces)

    if movable:
        # Only the tails keep their rows.
        coeffs, bounds = coeffs[[0] + [-1] * (cuts.size - 2)], inputs.bounds_at(cuts)
    for i in pool.free_pieces(cuts):
        coeffs[i] = pool.best(*cuts[i : i + 2])[1]
    return coeffs, bounds


def _intervals(cuts: Indices, pieces: Indices) -> Indices:
    return np.column_stack([cuts[pieces], cuts[pieces + 1]])


def _vary(
    intervals: Indices, variants: int, spread: float, cells: int, rng: np.random.Generator
) -> Indices:
    """Each interval, followed by variants that reach a little further or less far."""
    intervals = intervals.repeat(variants, axis=0)
    shifts = rng.normal(0, spread, intervals.shape) * (np.diff(intervals) + 2)
    shifts[::variants] = 0
    first, stop = np.sort(np.rint(intervals + shifts).astype(np.intp), axis=1).T
    first = first.clip(0, cells - 1)
    return np.column_stack([first, stop.clip(first + 1, cells)])
