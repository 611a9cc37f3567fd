"""Tables of every kind for the printers, inputs for them, and what they must give."""

import dataclasses
import zlib

import numpy as np

import fixed_cases
import oracle
import pypace
from helpers import every_value, probes, random_table
from pypace._spec.arithmetics import PACE
from pypace._spec.definition import Definition
from pypace._spec.modes import Modes


def _plain(pieces, degree, dtype="float32", spacing="uneven", points_dtype=None, **options):
    def make(rng):
        coeffs, points = random_table(rng, pieces, degree, dtype, spacing, points_dtype)
        if degree:
            coeffs[[0, -1], 0] = 0  # which must not spoil the limit at infinity
        origins = rng.normal(size=pieces).astype("float32") if "outside" in options else None
        return pypace.Table(coeffs, points, origins=origins, **options)

    return make


def _with_modes(dtype, inner_points, **modes):
    def make(rng):
        points = np.array([-np.inf, *inner_points, np.inf])
        coeffs = oracle.wide(oracle.round_to(rng.uniform(0.1, 0.9, (len(points) - 1, 3)), dtype))
        definition = Definition(coeffs, points.astype("float32"), None, dtype, Modes(**modes))
        return pypace.Table.from_definition(definition)

    return make


def _with_ties(rng):
    """A bfloat16 unit whose products are often ties, which a far smaller addend must break."""
    definition = _with_modes("bfloat16", [0], arithmetic=PACE)(rng).definition
    coeffs = np.array([[0, 1.5, 2.0**-100], [0, 1.5, -(2.0**-100)]])
    return pypace.Table.from_definition(dataclasses.replace(definition, coeffs=coeffs))


_UNIT = {"arithmetic": PACE, "eps": 2.0**-20, "eps_const": 100.0}
CASES = {
    "one constant": _plain(1, 0),
    "steps": _plain(5, 0, spacing="repeated"),
    "cubics": _plain(8, 3, spacing="infinite"),
    "many pieces": _plain(70, 1, spacing="signed-log", points_dtype="float64"),
    "float16": _plain(3, 2, "float16"),
    "float64": _plain(7, 2, "float64"),
    **{
        outside: _plain(6, 2, points_dtype="float64", outside=outside)
        for outside in ("clamp", "nan", "zero", "periodic")
    },
    "float64 periodic": _plain(2, 2, "float64", outside="periodic"),
    **{
        f"{dtype} {name}": _with_modes(dtype, inner, reduction=name)
        for name, inner in {"exp": [0], "reciprocal": [1.5], "sqrt": [2], "rsqrt": [2, 3]}.items()
        for dtype in ("float32", "float64")
    },
    **{
        f"{dtype} unit": _with_modes(dtype, [-1, -0.0, 0.0, 2], arithmetic=PACE)
        for dtype in ("float16", "bfloat16", "float32")
    },
    "bfloat16 unit with ties": _with_ties,
    "float16 unit reciprocal": _with_modes("float16", [1.5], reduction="reciprocal", **_UNIT),
    "bfloat16 unit rsqrt": _with_modes("bfloat16", [2], reduction="rsqrt", **_UNIT),
    "float32 unit sqrt": _with_modes("float32", [2], reduction="sqrt", **_UNIT),
    "fixed": lambda rng: fixed_cases.random_table(
        rng, 5, 3, ends=(-9000, 7000), bounds=(-9, 30000)
    ),
    "float64 fixed": lambda rng: fixed_cases.random_table(rng, 3, 2, guard=13),
    "fixed constant": lambda rng: fixed_cases.random_table(rng, 1, 0, ends=(0, 99), guard=0),
    "fixed rsqrt": lambda _: fixed_cases.fitted("rsqrt"),
}


def table_of(case):
    return CASES[case](np.random.default_rng(zlib.crc32(case.encode())))


@np.errstate(all="ignore")
def inputs_for(table, dtype):
    """Every value of a 16-bit dtype; else ties, special values, and all sizes."""
    if dtype in ("float16", "bfloat16"):
        return every_value(dtype)
    rng = np.random.default_rng(0)
    reach = np.finfo(dtype).maxexp + 24
    parts = [
        probes(rng, oracle.wide(table.partition_points), dtype),
        rng.normal(size=2000) * 2.0 ** rng.integers(-reach, reach - 24, 2000),
        rng.uniform(-1, 1, 2000) * reach * 0.75,
    ]
    if table.arithmetic == "pace" and table.dtype != "float32":
        parts.append(every_value(table.dtype))
    if table.fixed:  # Ties between codes.
        parts.append((np.arange(-3000, 3000) + 0.5) * table.fixed.x.place)
    return np.concatenate([part.astype(dtype) for part in parts])


@np.errstate(all="ignore")
def expected(table, x):
    """The oracle's result. libpace, which is tested on its own, stands in where that has none."""
    if table.arithmetic == "pace":
        return oracle.round_to(table(oracle.round_to(x, table.dtype)), x.dtype)
    if table.reduction or table.fixed or table.outside == "periodic":
        return table(x)
    arrays = table.local_coeffs, table.partition_points
    return oracle.evaluate(x, *arrays, origins=table.origins, outside=table.outside)


@np.errstate(all="ignore")
def assert_equal_to_rounding(actual, table, x):
    """For targets that lack a fused multiply-add. Infinities and NaN must still be the same."""
    assert actual.dtype == x.dtype
    coarsest = {x.dtype.name, table.dtype if table.arithmetic == "pace" else x.dtype.name}
    tolerances = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-13}
    tolerance = max(tolerances[dtype] for dtype in coarsest)
    floor = 1e-7 if "float16" in coarsest else 1e-37
    np.testing.assert_allclose(
        oracle.wide(actual),
        oracle.wide(expected(table, x)),
        rtol=tolerance,
        atol=floor if table.reduction else tolerance,
    )
