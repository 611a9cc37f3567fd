"""From `fit`'s arguments to a fixed-point table."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np

from pypace._spec.arguments import checked_count, dtype_name
from pypace._spec.arithmetics import FIXED
from pypace._spec.circuit import Circuit
from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.fixed import Datapath, Fixed
from pypace._spec.modes import Modes
from pypace._table import Table
from pypace.fitting._progress import Progress
from pypace.fitting.fixed.by_size import SearchBySize
from pypace.fitting.fixed.by_tolerance import MAX_DEGREE, SearchByTolerance
from pypace.fitting.fixed.codes import Codes, codes_for
from pypace.fitting.fixed.pieces import Fit


def fit_fixed(
    f: Any,
    domain: Any,
    fixed: Fixed,
    pieces: int | None,
    degree: int | None,
    tol: float | None,
    dtype: Any,
    **options: Any,
) -> Table:
    """`fit` in a fixed-point arithmetic. `options` are those of `describe_task`."""
    if dtype is not None and dtype_name(dtype) != "float32":
        raise ValueError(f"dtype is {dtype_name(dtype)}, but a fixed-point table has its formats")
    degree = None if degree is None else checked_count(degree, "degree", 0, MAX_DEGREE)
    with closing(Progress()) as progress, np.errstate(all="ignore"):
        codes = codes_for(f, domain, fixed, progress, **options)
        size: Any = codes.task.sized(pieces, degree, tol)
        if tol is None:
            fit = SearchBySize(codes, fixed.coeff_bits, progress).least_error(*size)
        else:
            fit = SearchByTolerance(codes, fixed.coeff_bits, progress).fewest_pieces(tol, *size)
    return _table(codes, fit)


def _table(codes: Codes, fit: Fit) -> Table:
    """The table, with the error that libpace gives it."""
    lattice, task = fit.lattice, codes.task
    path = Datapath(*codes.x, *codes.y, lattice.guard_bits, lattice.shift, codes.least, codes.most)
    circuit = Circuit(path, codes.first + fit.cuts[:-1], codes.first + codes.size - 1, fit.coeffs)
    reduction = task.modes.reduction
    modes = Modes("extend" if reduction else "clamp", reduction, FIXED, fixed=path)
    definition = Definition(*circuit.numbers(), modes)
    results = evaluate_in_dtype(definition, codes.inputs).astype(np.float64) / codes.y.place
    for index in codes.exact[results[codes.exact] != codes.nearest[codes.exact]]:
        raise ValueError(
            f"the table cannot be exact at x = {codes.inputs[index]}; allow more pieces, a higher "
            "degree or more coeff_bits"
        )
    max_error = float(codes.reported().misses(results).max())
    return Table.from_definition(definition, task.metric.name, max_error, codes.curve())
