"""`fit_samples`: its arguments, the number of pieces, and the stored table."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pypace._io.plot import Curve
from pypace._runtime.compilers import not_compiled
from pypace._spec.accuracy import checked_tolerance
from pypace._spec.arguments import checked_count, dtype_name, require_choice
from pypace._spec.definition import Definition
from pypace._spec.dtypes import require_supported
from pypace._spec.floats import FORMATS, Format
from pypace._spec.modes import OUTSIDE, Modes
from pypace._spec.shapes import MAX_PIECES, require_within_limits
from pypace._spec.subnormals import keeping_subnormals
from pypace._table import Table
from pypace.fitting._metrics import metric_named
from pypace.fitting._progress import Progress
from pypace.fitting._shape import Seam
from pypace.fitting._storing import stacked, wide_definitions
from pypace.fitting._task import checked_shape
from pypace.fitting._types import Floats
from pypace.fitting.samples._checks import checked_partition, checked_samples, require_enough
from pypace.fitting.samples._cuts import least_residual
from pypace.fitting.samples._samples import Samples
from pypace.fitting.samples._search import Search, values_at

_DEFAULT_PIECES = 16
_DEFAULT_DEGREE = 3
_MAX_DEGREE = 20
_ROUNDING = 1e-11  # A residual below this share of the values may be the solver's own.
_MAX_PIECES_FOR_TOL = 4096  # The caller may allow more.
_SEARCHED_COLUMNS = 16
_PLOTTED = 2048


@not_compiled
@keeping_subnormals()
def fit_samples(
    x: Any,
    y: Any,
    *,
    weight: Any = None,
    pieces: int | None = None,
    degree: int | None = None,
    tol: float | None = None,
    error: str = "l2",
    continuous: bool = True,
    smooth: int = 0,
    monotone: bool = False,
    partition: Any = "optimal",
    outside: str | None = None,
    dtype: Any = None,
) -> Table:
    """The table that is closest to measured samples. It finds the breakpoints itself.

    Args:
        x: (N,). It can be unsorted, and can repeat.
        y: (N,), or (N, *V) for a table whose columns share their points.
        weight: (N,), none negative. "l2" minimises the sum of w e^2, the others the largest w |e|.
        pieces: At most this many: 16 by default, and with `tol` a cap.
        degree: 3 by default, and at most 20.
        tol: Asks for the fewest pieces whose unweighted residuals are within it: their root mean
            square under "l2", and otherwise the largest.
        error: "l2" (least squares), or "abs" or "rel" (minimax).
        continuous: Make neighbouring pieces meet.
        smooth: How many derivatives are continuous too.
        monotone: Never turn against the samples' overall direction.
        partition: "optimal", "uniform", or the (P+1,) points themselves.
        outside: What x beyond the samples gets: "nan" (the default), "extend", "clamp", "zero" or
            "periodic".
        dtype: Of the stored table. The default is float32, or float64 where float32 cannot meet
            `tol` or resolve x or y.

    Raises:
        ValueError: A sample is not finite, there are too few, `tol` cannot be met, or an option is
            wrong. The message says where and why.

    >>> x = np.linspace(0, 3, 31)
    >>> fit_samples(x, np.abs(x - 1.25), pieces=2, degree=1).partition_points.round(6).tolist()
    [0.0, 1.25, 3.0]
    """
    metric, shape = metric_named(error), checked_shape(continuous, smooth, monotone)
    require_choice(outside, (None, *OUTSIDE), "outside")
    tol = checked_tolerance(tol)
    pieces = None if pieces is None else checked_count(pieces, "pieces", 1, MAX_PIECES)
    if degree is not None:
        degree = checked_count(degree, "degree", 0, _MAX_DEGREE)
        if degree <= shape.smooth:
            asked = f"smooth={smooth}" if smooth else "continuous=True"
            raise ValueError(f"{asked} needs a degree of {shape.smooth + 1} or more")
    elif shape.smooth >= _MAX_DEGREE:
        raise ValueError(f"smooth is {smooth}; expected at most {_MAX_DEGREE - 1}")
    if outside == "periodic" and monotone:
        raise ValueError("a periodic table cannot be monotone")

    with closing(Progress()) as progress, np.errstate(all="ignore"):
        given, value_shape = checked_samples(x, y, weight, metric)
        partition = checked_partition(partition, pieces, given.x)
        forms, samples = _formats(dtype, given), _rescaled(given)
        if degree is None:
            degree = max(min(_DEFAULT_DEGREE, np.unique(samples.x).size - 1), shape.smooth + 1)
        if outside == "periodic" and shape.smooth >= 0:
            shape = replace(shape, seam=Seam())
        columns = [Search(replace(samples, y=y[None]), degree, shape, metric) for y in samples.y]
        if monotone:
            columns = [_with_direction(column) for column in columns]
        modes = Modes(outside or "nan")
        fitter = _Fitter(given, value_shape, columns, partition, modes, forms, tol, progress)
        if tol is not None and isinstance(partition, str):
            fitted = fitter.fewest_pieces(pieces or _MAX_PIECES_FOR_TOL, tol)
        else:
            fitted = fitter.fit(pieces or _DEFAULT_PIECES, thorough=True)
        if tol is not None and not fitted.error <= tol:
            raise ValueError(
                f"cannot meet tol={tol:g}: the residual is {fitted.error:.3g} with "
                f"{len(fitted.definition.coeffs)} pieces of degree {degree} in "
                f"{fitted.definition.dtype}"
            )
    max_error = float(np.abs(fitted.residuals).max())
    if not np.isfinite(max_error):
        where = given.x[np.isfinite(fitted.residuals).all(axis=0).argmin()]
        raise ValueError(f"the table overflows {fitted.definition.dtype} at x = {where:g}")
    shown = given[given.extremes(_PLOTTED, given.x[[0, -1]], fitted.residuals)]
    curve = Curve(shown.x, shown.y.T, None if weight is None else shown.weights, measured=True)
    return Table.from_definition(fitted.definition, metric.name, max_error, curve)


def _formats(dtype: Any, given: Samples) -> list[Format]:
    """The dtypes to try, in order. Each has the range for the samples."""
    names = ("float32", "float64") if dtype is None else (dtype_name(dtype),)
    forms = [FORMATS[require_supported(name, "the table")] for name in names]
    largest = max(np.abs(given.x).max(), np.abs(given.y).max())
    if largest > forms[-1].largest:
        raise ValueError(f"the samples reach {largest:.3g}, beyond {forms[-1].name}'s range")
    return [form for form in forms if largest <= form.largest]


def _unit(values: Floats) -> float:
    """The power of two just below the largest magnitude."""
    return float(np.ldexp(0.5, np.frexp(np.abs(values).max())[1]))


def _rescaled(given: Samples) -> Samples:
    """The samples that have any weight, with y and weights near 1 so that squares stay in range."""
    weights = given.weights / given.weights.max()
    samples = Samples(given.x, given.y / _unit(given.y), weights)
    return samples if weights.all() else samples[np.flatnonzero(weights)]


def _with_direction(column: Search) -> Search:
    """It has to rise if y grows with the rank of x on the whole, and otherwise to fall."""
    merged = column.samples.merged()
    (y,), weights = merged.y, merged.weights
    ranks = weights.cumsum() - weights / 2 - weights.sum() / 2
    direction = 1 if (weights * ranks) @ (y - y[0]) >= 0 else -1
    return replace(column, shape=replace(column.shape, direction=direction))


@dataclass(frozen=True)
class _Fitted:
    definition: Definition
    residuals: Floats
    """The unweighted residuals, which are relative under "rel"."""
    error: float
    """The figure that `tol` bounds."""


@dataclass(frozen=True)
class _Fitter:
    """Stored tables for the given samples, at any number of pieces."""

    given: Samples
    value_shape: tuple[int, ...]
    columns: list[Search]
    partition: str | Floats
    modes: Modes
    forms: list[Format]
    tol: float | None
    progress: Progress

    @cached_property
    def search(self) -> Search:
        """The search for the points that all columns share."""
        first = self.columns[0]
        if len(self.columns) == 1:
            return first
        y = np.vstack([column.samples.y for column in self.columns])
        if first.metric.relative:  # No column should count for more because it is larger.
            y /= np.exp(np.log(np.abs(y)).mean(axis=1, keepdims=True))
        elif len(y) > _SEARCHED_COLUMNS:  # Their principal components need the same points.
            _, sizes, rows = np.linalg.svd(y - y.mean(axis=1, keepdims=True), full_matrices=False)
            y = (sizes[:, None] * rows)[:_SEARCHED_COLUMNS]
        return replace(first, samples=replace(first.samples, y=y))

    def fit(self, pieces: int, thorough: bool) -> _Fitted:
        """The table in the first dtype that costs no accuracy worth speaking of."""
        given, search = self.given, self.search
        self.progress.stage = f"placing {pieces} pieces of degree {search.degree}"
        self.progress.advance(given.size)
        points = self._points(pieces, thorough)
        ideal, unit = [column.pieces_on(points) for column in self.columns], _unit(given.y)
        ideal = [replace(each, coeffs=each.coeffs * unit) for each in ideal]
        shapes = [column.shape for column in self.columns]
        least = self._measure(values_at(ideal, given.x))[1]
        scale = 1 if search.metric.relative else given.spread or np.abs(given.y).max()
        for form in self.forms:
            columns = wide_definitions(ideal, form, self.modes, shapes, search.metric, points)
            stored = stacked(columns, self.value_shape)
            values = Table.from_definition(stored)(given.x).reshape(given.size, -1).T
            fitted = _Fitted(stored, *self._measure(values))
            enough = 1.001 * least + 64 * form.roundoff * scale
            if fitted.error <= (enough if self.tol is None or least > self.tol else self.tol):
                break
        return fitted

    def fewest_pieces(self, most: int, tol: float) -> _Fitted:
        """The smallest table that meets `tol`, or else the largest allowed."""
        most = min(most, self.search.most_pieces)
        self._refuse_noise(most, tol)
        failed, met, before = 0, 1, np.inf
        while (best := self.fit(met, met == most)).error > tol:
            # No number of monotone pieces follows samples that turn, and many are slow to fit.
            stalled = self.search.shape.direction and met >= 32 and best.error > 0.98 * before
            if met == most or stalled:
                return best
            growth = (best.error / tol) ** (1 / (self.search.degree + 1))
            growth = 2 if self.search.shape.direction else np.clip(growth, 2, 8)
            failed, met, before = met, min(int(met * growth), most), best.error
        while met - failed > 1 + met // 50:
            middle = (failed + met) // 2
            if (trial := self.fit(middle, thorough=False)).error <= tol:
                met, best = middle, trial
            else:
                failed = middle
        while met > 1:  # A thorough search often needs fewer pieces.
            expected = met * (best.error / tol) ** (1 / (self.search.degree + 1))
            met = int(np.clip(np.ceil(expected), met - 1 - met // 16, met - 1 - met // 64))
            if (trial := self.fit(met, thorough=True)).error > tol:
                break
            best = trial
        return best

    def _refuse_noise(self, most: int, tol: float) -> None:
        """Spares a long search for a tolerance that is far below the samples' scatter."""
        given, metric, degree = self.given, self.search.metric, self.search.degree
        for y in given.y / (unit := _unit(given.y)):
            column = Samples(given.x, y[None], metric.factors(y) ** 2)
            least = least_residual(column, most, degree, metric.squares)
            if least > max(1.01 * tol / (scale := 1 if metric.relative else unit), _ROUNDING):
                raise ValueError(
                    f"cannot meet tol={tol:g}: the residual is {least * scale:.3g} or more "
                    f"with {most} pieces of degree {degree}"
                )

    def _points(self, pieces: int, thorough: bool) -> Floats:
        search, ends = self.search, self.given.x[[0, -1]]
        require_enough(search.distinct.x, ends, search.degree, search.shape.smooth)
        if not isinstance(self.partition, str):
            points = self.partition
        elif self.partition == "uniform":
            points = np.unique(np.linspace(ends[0], ends[1], min(pieces, search.most_pieces) + 1))
        else:
            require_within_limits(min(pieces, search.most_pieces), search.degree)
            return search.best_points(ends, pieces, thorough, tame=self.tol is None)
        if self.tol is None or not isinstance(self.partition, str):
            require_enough(search.distinct.x, points, search.degree, search.shape.smooth)
        return points

    def _measure(self, values: Floats) -> tuple[Floats, float]:
        metric = self.search.metric
        residuals = (self.given.y - values) * metric.factors(self.given.y)
        unit = _unit(residuals)
        error = metric.total(residuals / unit).max() / (
            np.sqrt(self.given.size) if metric.squares else 1
        )
        return residuals, float(np.nan_to_num(error * unit, nan=np.inf))
