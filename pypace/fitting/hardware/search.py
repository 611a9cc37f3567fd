"""From ideal pieces to the unit's table."""

import numpy as np

from pypace._spec.definition import Definition
from pypace._spec.dtypes import holder
from pypace._spec.floats import Format
from pypace._spec.modes import Modes
from pypace.fitting._problem import Pieces, Problem
from pypace.fitting._rounding import plain_form, set_tails
from pypace.fitting._task import Task
from pypace.fitting._types import Floats, Indices
from pypace.fitting.hardware.candidates import propose
from pypace.fitting.hardware.inputs import Inputs
from pypace.fitting.hardware.pool import Pool

_INTERVAL_BUDGET = 260  # searched over all rounds
_MAX_ROUNDS = 6
_VARIANTS = 3  # of each piece's interval in a round
_CANDIDATE_BUDGET = 400_000
_MAX_CANDIDATES = 4000  # for each interval


def unit_definition(
    task: Task, problem: Problem, ideal: Pieces, pieces: int, form: Format
) -> Definition:
    """A table of exactly `pieces` pieces that the unit can hold."""
    coeffs = plain_form(problem, ideal, form)
    movable = task.free_points
    # The unit's ties go left, where the ideal pieces' go right.
    bounds = form.before(ideal.low[1:]) if movable else form.nearest(ideal.low[1:])
    if not task.metric.squares and not task.continuous:
        most = pieces if movable else None
        coeffs, bounds = _search(problem, form, coeffs, bounds, ideal.errors.max(), most)

    # Spare pieces repeat the last one.
    spare = [float(bounds[-1] if bounds.size else form.down(task.low))]
    for _ in range(pieces - len(coeffs)):
        spare.append(min(float(form.after(spare[-1])), form.largest))
    coeffs = np.pad(coeffs, ((0, pieces - len(coeffs)), (0, 0)), mode="edge")
    points = np.concatenate([[-np.inf], bounds, spare[1:], [np.inf]]) + 0.0

    eps = at_zero = 0.0
    if task.reduction is not None:  # only zero is below this eps
        eps, at_zero = form.least, 0.0 if task.reduction == "sqrt" else np.inf
    coeffs, points = (array.astype(holder(form.name)) for array in (coeffs, points))
    modes = Modes("extend", task.reduction, task.arithmetic, eps, at_zero)
    return Definition(coeffs, points, None, form.name, modes)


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
    left, right = problem.tails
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
        coeffs, bounds = np.zeros((cuts.size - 1, coeffs.shape[1])), inputs.bounds_at(cuts)
        set_tails(problem, coeffs, form)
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
