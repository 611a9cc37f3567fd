"""`fit` and the checks on its arguments."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from pypace._runtime.compilers import not_compiled
from pypace._spec.arguments import checked_count, dtype_name
from pypace._spec.dtypes import require_supported
from pypace._spec.floats import FORMATS
from pypace._spec.shapes import MAX_DEGREE, MAX_PIECES, require_within_limits
from pypace._spec.subnormals import keeping_subnormals
from pypace._table import Table
from pypace.fitting._fitter import Fitter
from pypace.fitting._progress import Progress
from pypace.fitting._task import Task, describe_task
from pypace.fitting._tolerance import meet_tolerance
from pypace.hardware._words import check_unit

_DEFAULT_PIECES = 16
_DEFAULT_DEGREE = 3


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
    arithmetic: str = "wide",
) -> Table:
    """The table with the least error for its size, or a quick one that meets a tolerance.

    Args:
        f: A callable written for NumPy, `math`, SciPy or PyTorch, or a name: gelu, gelu_tanh, silu,
            sigmoid, tanh, erf, softplus, mish, elu, relu, leaky_relu, hardswish, exp, reciprocal,
            sqrt or rsqrt.
        domain: (a, b); f is never called beyond it. Without one, a name is fitted on the whole
            real line, with asymptotic tails or range reduction.
        pieces: At most this many: 16 by default, and with `tol` a cap.
        degree: 3 by default. With `tol`, giving it asks for the fewest pieces.
        tol: A bound for the table's `max_error`.
        error: "abs" or "rel" (minimax), or "l2". The default is "rel" with range reduction, else
            "abs".
        partition: "optimal", "uniform", or the (P+1,) points themselves.
        continuous: Make neighbouring pieces meet.
        outside: What x beyond the domain gets: "nan" (the default), "extend", "clamp" or
            "periodic".
        dtype: Of the stored table. The default is float32, or float64 where float32 cannot meet
            `tol` or hold the domain or f.
        arithmetic: "wide", or "pace" for a table of the PACE hardware unit.

    Raises:
        ValueError: f is not finite on the domain, `tol` cannot be met, or an option is wrong. The
            message says where and why.

    >>> gelu = fit("gelu", pieces=16, degree=3)
    >>> gelu.max_error < 2e-5
    True
    >>> fit(math.sin, (0, 10), tol=1e-12).dtype
    'float64'
    """
    task = describe_task(f, domain, error, partition, continuous, outside, arithmetic)
    if tol is not None and not hasattr(tol, "__float__"):
        raise TypeError(f"tol is {tol!r}; expected a number")
    if tol is not None and not 0 < tol < math.inf:
        raise ValueError(f"tol is {tol}; expected a positive, finite number")
    if not isinstance(task.partition, str):
        given = task.partition.size - 1
        if pieces is not None and (pieces < given or (pieces > given and tol is None)):
            raise ValueError(f"pieces is {pieces}, but the points in partition make {given}")
        pieces = given
    if tol is None:
        pieces = _DEFAULT_PIECES if pieces is None else pieces
        degree = _DEFAULT_DEGREE if degree is None else degree
    pieces = None if pieces is None else checked_count(pieces, "pieces", 1, MAX_PIECES)
    degree = None if degree is None else checked_count(degree, "degree", 0, MAX_DEGREE)
    _check_room(task, pieces, degree)
    if tol is None:
        require_within_limits(pieces or 1, degree or 0)
    if task.arithmetic.is_hardware:
        dtype = "float32" if dtype is None else dtype
        check_unit(dtype_name(dtype), pieces or 1)
    form = None if dtype is None else FORMATS[require_supported(dtype_name(dtype), "the table")]

    with closing(Progress()) as progress, np.errstate(all="ignore"):
        fitter = Fitter(task, progress)
        forms = fitter.default_formats() if form is None else [form]
        if reason := fitter.refuse_format(forms[0]):
            raise ValueError(reason)
        if tol is not None:
            fitted = meet_tolerance(fitter, float(tol), pieces, degree, forms)
        else:
            assert pieces is not None
            assert degree is not None
            fitted = fitter.best_fit(pieces, degree, forms)
        curve = fitter.curve(fitted.definition)
    if not math.isfinite(fitted.max_error):
        raise ValueError(f"the table overflows {fitted.definition.dtype} at x = {fitted.where}")
    return Table.from_definition(fitted.definition, task.metric.name, fitted.max_error, curve)


def _check_room(task: Task, pieces: int | None, degree: int | None) -> None:
    if pieces is not None and pieces < task.min_pieces:
        raise ValueError(
            f"pieces={pieces} leaves no room for the tails, which count among the pieces; "
            "allow more, or give a domain"
        )
    if degree is not None and degree < task.min_degree:
        if task.continuous:
            raise ValueError("continuous=True needs a degree of 1 or more")
        raise ValueError("degree=0 leaves no room for a sloping tail; raise it, or give a domain")
