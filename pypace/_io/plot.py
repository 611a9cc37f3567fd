"""A picture of a table: its values, its points and its error."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.floats import FORMATS
from pypace._spec.reductions import REDUCED_RANGES
from pypace._spec.subnormals import keeping_subnormals

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

_SAMPLES = 1024
_MAX_MARKED_POINTS = 512


class Curve(NamedTuple):
    """Samples of the function that a table stands for. Each x is exact in the table's dtype."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]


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

    x = plot_inputs(definition) if fitted is None else fitted.x
    true = None if fitted is None else fitted.y
    if function is not None:
        true = np.asarray(function(x.copy()), np.float64)
    values = evaluate_in_dtype(definition, x).astype(np.float64)

    rows = 1 if true is None else 2
    figure = pyplot.figure(figsize=(8, 2 + 2 * rows), layout="constrained")
    panels = figure.subplots(rows, sharex=True, squeeze=False)[:, 0]
    if true is not None:
        panels[0].plot(x, true, color="0.8", linewidth=4, label="function")
        with np.errstate(all="ignore"):
            errors = (values - true) / (np.abs(true) if relative else 1)
        panels[1].plot(x, errors, color="C3", linewidth=0.8)
        panels[1].set_ylabel("relative error" if relative else "error")
    panels[0].plot(x, values, color="C0", label="table")
    points = definition.points.astype(np.float64)
    points = points[(points >= x[0]) & (points <= x[-1])]
    if points.size <= _MAX_MARKED_POINTS:
        panels[0].plot(points, np.interp(points, x, values), ".", color="C1", label="points")
        for panel in panels:
            panel.vlines(
                points, 0, 1, "0.9", lw=0.6, zorder=0, transform=panel.get_xaxis_transform()
            )
    panels[0].set_title(title, fontsize="small", wrap=True)
    panels[0].legend()
    panels[-1].set_xlabel("x")
    return figure
