"""Random fixed-point tables, and their datapath as docs/hardware.md states it."""

import functools

import numpy as np

import pypace
from pypace._spec.arithmetics import FIXED
from pypace._spec.circuit import Circuit
from pypace._spec.definition import Definition
from pypace._spec.fixed import Datapath
from pypace._spec.modes import Modes
from pypace.hardware import Fixed


@functools.cache
def fitted(name, pieces=4, degree=1, x=(12, 8), y=(12, 8)):
    return pypace.fit(name, pieces=pieces, degree=degree, arithmetic=Fixed(x, y))


def random_table(rng, pieces, degree, x=(16, 11), y=(16, 11), ends=None, slices=None, **options):
    """Unrelated pieces, whose results reach beyond y's format. `slices` is their even length."""
    first, last = ends or (-(2 ** (x[0] - 1)), 2 ** (x[0] - 1) - 1)
    inner = np.sort(rng.choice(np.arange(first + 1, last + 1), pieces - 1, replace=False))
    starts = first + slices * np.arange(pieces) if slices else np.append(first, inner)
    shift = int(np.diff(starts, append=last + 1).max() - 1).bit_length()
    guard, half = options.get("guard", 3), 2 ** (y[0] - 1)
    coeffs = rng.integers(-half << guard, half << guard, (degree + 1, pieces))
    zeros = np.array(options.get("zeros", [0] * (degree + 1)))[:, None]
    coeffs = np.where(zeros < 0, 0, coeffs >> abs(zeros) << abs(zeros))
    path = Datapath(*x, *y, guard, shift, *options.get("bounds", (-half, half - 1)))
    reduction = options.get("reduction")
    modes = Modes("extend" if reduction else "clamp", reduction, FIXED, fixed=path)
    numbers = Circuit(path, starts, last, coeffs).numbers()
    return pypace.Table.from_definition(Definition(*numbers, modes))


def datapath(table, codes):
    """The code of y for each code of x, in integers."""
    _, x_fraction, _, y_fraction, guard, shift, least, most = table.definition.modes.fixed
    points = np.ldexp(table.partition_points, x_fraction).astype(np.int64)
    codes = np.clip(codes, points[0], points[-1])
    piece = np.searchsorted(points[1:-1], codes, side="right")
    total = 0
    for power, column in zip(range(table.degree, -1, -1), table.local_coeffs.T, strict=True):
        whole = np.ldexp(column.astype(float), y_fraction + guard + power * (shift - x_fraction))
        total = (total * (codes - points[piece]) >> shift) + whole.astype(np.int64)[piece]
    return np.clip((2 * total + 2**guard) >> (guard + 1), least, most)


@np.errstate(all="ignore")
def expected(table, x):
    """The float64 result at any x, which has to be finite and positive for a reduced table."""
    x, scale = x.astype(np.float64), 1.0
    if table.reduction:
        exponent = np.frexp(x)[1] - 1
        exponent -= exponent % 2 * (table.reduction != "reciprocal")
        power = {"reciprocal": -1, "sqrt": 0.5, "rsqrt": -0.5}[table.reduction]
        x, scale = np.ldexp(x, -exponent), 2.0 ** (power * exponent)
    codes = np.rint(np.ldexp(np.nan_to_num(x), table.fixed.x.fraction).clip(-(2**20), 2**20))
    y = np.ldexp(np.float64(datapath(table, codes.astype(np.int64))), -table.fixed.y.fraction)
    return np.where(np.isnan(x), np.nan, y * scale)


def every_input(table):
    """Each code of the table's domain, as a float64."""
    first, last = table.partition_points[[0, -1]].astype(np.float64)
    place = 2.0**-table.fixed.x.fraction
    return np.arange(first, last + place / 2, place)
