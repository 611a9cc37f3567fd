"""`fit` and the checks on its arguments."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from pypace._runtime.compilers import not_compiled
from pypace._spec.accuracy import checked_tolerance
from pypace._spec.arguments import dtype_name
from pypace._spec.arithmetics import checked_arithmetic
from pypace._spec.dtypes import require_supported
from pypace._spec.fixed import Fixed
from pypace._spec.floats import FORMATS
from pypace._spec.shapes import MAX_DEGREE, require_within_limits
from pypace._spec.subnormals import keeping_subnormals
from pypace._table import Table
from pypace.fitting._fitter import Fitter
from pypace.fitting._progress import Progress
from pypace.fitting._task import Task, checked_shape, describe_task
from pypace.fitting._tolerance import meet_tolerance
from pypace.fitting.fixed import fit_fixed
from pypace.hardware._words import check_unit


@not_compiled
@keeping_subnormals()
def fit(
    f: Callable[..., Any] | str,
    domain: Sequence[float] | None = None,
    *,
    pieces: int | None = None,
    degree: int | None = None,
    tol: float | None = None,
    error: str | None = None,
    partition: Any = "optimal",
    continuous: bool = False,
    outside: str | None = None,
    dtype: Any = None,
    arithmetic: str | Fixed = "wide",
    weight: Callable[..., Any] | None = None,
    smooth: int = 0,
    monotone: bool = False,
    exact_at: Any = (),
    max_calls: int | None = None,
) -> Table:
    """The table with the least error for its size, or a quick one that meets a tolerance.

    Args:
        f: A callable written for NumPy, `math`, SciPy or PyTorch, or a name: gelu, gelu_tanh, silu,
            sigmoid, tanh, erf, softplus, mish, elu, relu, leaky_relu, hardswish, exp, reciprocal,
            sqrt or rsqrt. A callable that gives (N, *V) for N inputs makes a table with columns.
        domain: (a, b); f is never called beyond it. Without one, a name is fitted on the whole
            real line, with asymptotic tails or range reduction.
        pieces: At most this many: 16 by default, and with `tol` a cap.
        degree: 3 by default. With `tol`, giving it asks for the fewest pieces.
        tol: A bound for the table's `max_error`.
        error: "abs" or "rel" (minimax), or "l2". The default is "rel" with range reduction, else
            "abs".
        partition: "optimal", "uniform", or the (P+1,) points themselves.
        continuous: Make neighbouring pieces meet.
        outside: What x beyond the domain gets: "nan" (the default), "extend", "clamp", "zero"
            or "periodic".
        dtype: Of the stored table. The default is float32, or float64 where float32 cannot meet
            `tol` or hold the domain or f.
        arithmetic: "wide", "pace" for a table of the PACE hardware unit, or a `hardware.Fixed`.
            Without a domain a fixed-point table covers every code of x, and it always clamps.
        weight: A callable w(x) >= 0. "l2" then minimises the integral of w e^2, and the other
            metrics the largest w |e|. `max_error` and `tol` stay unweighted.
        smooth: Make the value and this many derivatives continuous.
        monotone: Never turn against f's direction. f must be monotone itself.
        exact_at: Points at which the table gives f, correctly rounded.
        max_calls: Evaluate f at no more points than this, and never twice at one.

    Raises:
        ValueError: f is not finite on the domain, `tol`, `max_calls` or a constraint cannot be
            met, or an option is wrong. The message says where and why.

    >>> gelu = fit("gelu", pieces=16, degree=3)
    >>> gelu.max_error < 2e-5
    True
    >>> fit(math.sin, (0, 10), tol=1e-12).dtype
    'float64'
    """
    options: dict[str, Any] = {
        "error": error,
        "partition": partition,
        "outside": outside,
        "shape": checked_shape(continuous, smooth, monotone),
        "monotone": bool(monotone),
        "exact_at": exact_at,
        "weight": weight,
        "max_calls": max_calls,
    }
    arithmetic, tol = checked_arithmetic(arithmetic), checked_tolerance(tol)
    if isinstance(arithmetic, Fixed):
        return fit_fixed(f, domain, arithmetic, pieces, degree, tol, dtype, **options)
    task = describe_task(f, domain, arithmetic=arithmetic, **options)
    pieces, degree = task.sized(pieces, degree, tol)
    _check_room(task, pieces, degree)
    if tol is None:
        require_within_limits(pieces or 1, degree or 0)
    if task.modes.arithmetic.is_hardware:
        dtype = "float32" if dtype is None else dtype
        check_unit(dtype_name(dtype), pieces or 1)
    form = None if dtype is None else FORMATS[require_supported(dtype_name(dtype), "the table")]

    with closing(Progress()) as progress, np.errstate(all="ignore"):
        fitter = Fitter(task, progress, form, tol)
        forms = fitter.default_formats() if form is None else [form]
        if reason := fitter.refuse_format(forms[0]):
            raise ValueError(reason)
        if tol is None:
            assert pieces is not None
            assert degree is not None
            require_within_limits(pieces, degree, fitter.source.columns)
            search = partial(fitter.best_fit, pieces, degree, forms)
        else:
            search = partial(meet_tolerance, fitter, tol, pieces, degree, forms)
        fitted = fitter.checked(search)
        curve = fitter.curve(fitted.definition)
    if not math.isfinite(fitted.max_error):
        raise ValueError(f"the table overflows {fitted.definition.dtype} at x = {fitted.where}")
    return Table.from_definition(fitted.definition, task.metric.name, fitted.max_error, curve)


def _check_room(task: Task, pieces: int | None, degree: int | None) -> None:
    if pieces is not None and pieces < task.min_pieces(MAX_DEGREE if degree is None else degree):
        raise ValueError(
            f"pieces={pieces} leaves no room for the tails, which count among the pieces; "
            "allow more, or give a domain"
        )
    if degree is not None and degree < task.min_degree:
        if (smooth := task.shape.smooth) >= 0:
            asked = f"smooth={smooth}" if smooth else "continuous=True"
            raise ValueError(f"{asked} needs a degree of {smooth + 1} or more")
        raise ValueError("degree=0 leaves no room for a sloping tail; raise it, or give a domain")
