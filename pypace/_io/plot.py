"""A picture of a table: its values, its points and its error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.floats import FORMATS
from pypace._spec.polynomials import Polynomials
from pypace._spec.reductions import REDUCED_RANGES
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

_SAMPLES = 1024
_MAX_MARKED_POINTS = 512
_MAX_COLUMNS = 32  # Further columns are not drawn.


class Curve(NamedTuple):
    """What a table was fitted to, at some ascending x."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    weight: NDArray[np.float64] | None = None
    measured: bool = False
    """Whether these are the user's samples. Otherwise each x is exact in the table's dtype."""


def plot_inputs(
    definition: Definition, domain: tuple[float, float] | None = None
) -> NDArray[np.float64]:
    """Inputs spread over the domain and over each piece, and a little way into infinite ones."""
    points = definition.points.astype(np.float64)
    finite = points[np.isfinite(points)]
    if domain is None and definition.modes.reduction is not None:
        domain = REDUCED_RANGES[definition.modes.reduction]
    if domain is None:
        low, high = (finite[0], finite[-1]) if finite.size else (0.0, 0.0)
        margins = (high / 4 - low / 4 if high - low > 1e-3 else 1) * np.isinf(points[[0, -1]])
        domain = low - margins[0], high + margins[1]
        if fitted_on := definition.modes.domain:
            domain = tuple(np.where(np.isfinite(fitted_on), fitted_on, domain))
    edges = np.union1d(finite.clip(*domain), domain)
    by_piece = np.interp(np.linspace(0, edges.size - 1, 3 * _SAMPLES), np.arange(edges.size), edges)
    form = FORMATS[definition.dtype]
    x = np.append(by_piece, np.linspace(*domain, _SAMPLES)).clip(-form.largest, form.largest)
    return np.unique(form.nearest(x).clip(form.up(domain[0]), form.down(domain[1])))


@keeping_subnormals()
def plot(
    definition: Definition,
    title: str,
    relative: bool,
    fitted: Curve | None,
    function: Callable[[Any], Any] | None,
) -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install 'pypace[plot]'") from error

    x = plot_inputs(definition) if fitted is None or fitted.measured else fitted.x
    if definition.value_shape:
        coeffs = definition.coeffs.reshape(*definition.coeffs.shape[:2], -1)
        if (count := coeffs.shape[2]) > _MAX_COLUMNS:
            title += f", the first {_MAX_COLUMNS} of {count} columns"
        definition = replace(definition, coeffs=coeffs[..., :_MAX_COLUMNS])
    values = _columns(evaluate_in_dtype(definition, x))
    if function is not None:
        fitted = Curve(x, np.asarray(function(x.copy()), np.float64))

    rows = 1 if fitted is None else 2 if fitted.weight is None else 3
    figure = pyplot.figure(figsize=(8, 2 + 2 * rows), layout="constrained")
    panels = figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
    if fitted is not None:
        ours = Polynomials.of(definition, "residuals").at(fitted.x).T if fitted.measured else values
        _compare(panels, fitted._replace(y=_columns(fitted.y)), _columns(ours), relative)
    panels[0].plot(x, values, label="table")
    points = definition.points.astype(np.float64)
    points = points[(points >= x[0]) & (points <= x[-1])]
    if points.size <= _MAX_MARKED_POINTS:
        for column in values.T:
            panels[0].plot(points, np.interp(points, x, column), ".", color="0.2", label="points")
        for panel in panels:
            panel.vlines(
                points, 0, 1, "0.9", lw=0.6, zorder=0, transform=panel.get_xaxis_transform()
            )
    panels[0].set_title(title, fontsize="small", wrap=True)
    # The legend shows each label once.
    lines = {line.get_label(): line for line in reversed(panels[0].lines)}
    panels[0].legend(handles=[*lines.values()][::-1])
    panels[-1].set_xlabel("x")
    return figure


def _columns(values: NDArray[Any]) -> NDArray[np.float64]:
    """Values (N, *V) as the columns (N, C) that are drawn."""
    return values.reshape(len(values), -1)[:, :_MAX_COLUMNS].astype(np.float64)


def _compare(panels: Any, fitted: Curve, values: NDArray[np.float64], relative: bool) -> None:
    """Draws what the table was fitted to, how far its `values` are from that, and the weight."""
    with np.errstate(all="ignore"):
        errors = (values - fitted.y) / (np.abs(fitted.y) if relative else 1)
    if fitted.measured:
        style: dict[str, Any] = {"linestyle": "", "marker": ".", "markersize": 3}
        panels[0].plot(fitted.x, fitted.y, color="0.7", label="samples", **style)
        name, errors = "residual", -errors
    else:
        name, style = "error", {"linewidth": 0.8}
        panels[0].plot(fitted.x, fitted.y, color="0.8", linewidth=4, label="function")
    panels[1].plot(fitted.x, errors, **style)
    panels[1].set_ylabel(f"relative {name}" if relative else name)
    if fitted.weight is not None:
        weight = np.where(fitted.weight > 0, fitted.weight, np.nan)
        panels[2].semilogy(fitted.x, weight, color="C2", **style)
        panels[2].set_ylabel("weight")
