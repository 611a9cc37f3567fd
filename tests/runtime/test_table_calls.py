"""Constructing and calling a Table: origins, outside modes, the gate, immutability."""

import copy
import pickle

import numpy as np
import pytest

import oracle
import pypace
from calls import LARGE, MEDIUM, SMALL, STEPS
from helpers import assert_same_bits, probes, random_table, random_values

INF, NAN = np.inf, np.nan


def check_table(library, x, coeffs, points, counts=(MEDIUM,), **options):
    table = pypace.Table(coeffs, points, **options)
    expected = oracle.evaluate(x, coeffs, points, **options)
    for count in (len(x), *counts):
        inputs = np.resize(x, count)
        y = library.numpy(table(library.array(inputs)))
        assert_same_bits(y, np.resize(expected, count), inputs)


def test_attributes(rng, dtype):
    coeffs, points = random_table(rng, 5, 2, dtype)
    table = pypace.Table(coeffs, points)
    assert (table.pieces, table.degree, table.dtype) == (5, 2, dtype)
    assert (table.outside, table.arithmetic, table.reduction) == ("extend", "wide", None)
    assert (table.error, table.max_error) == (None, None)
    assert table.local_coeffs.dtype == {"bfloat16": "float32"}.get(dtype, dtype)
    assert table.local_coeffs.tolist() == oracle.wide(coeffs).tolist()
    assert table.partition_points.tolist() == oracle.wide(points).tolist()
    assert table.origins.tolist() == [0] * 5
    assert not hasattr(table, "coeffs")


def test_a_table_is_immutable():
    table = pypace.Table(*STEPS, origins=[0, 1, 2])
    for each in (table, pickle.loads(pickle.dumps(table)), copy.deepcopy(table)):
        for name in ("local_coeffs", "origins", "partition_points"):
            with pytest.raises(ValueError, match="read-only"):
                getattr(each, name)[0] = 5
    for name in ("local_coeffs", "degree", "outside"):
        with pytest.raises(AttributeError):
            setattr(table, name, None)


def test_a_table_copies_its_inputs(library, rng, dtype):
    parts = [*random_table(rng, 5, 2, dtype), random_values(rng, 5, dtype)]
    arrays = [library.array(part) for part in parts]
    table = pypace.Table(*arrays[:2], origins=arrays[2])
    for array, part in zip(arrays, parts, strict=True):
        array[...] = library.array(np.zeros_like(part))
    x = random_values(rng, 100)
    assert_same_bits(table(x), oracle.evaluate(x, *parts[:2], origins=parts[2]))


def test_a_used_table_survives_pickling(library, rng, dtype):
    coeffs, points = random_table(rng, 5, 2, dtype)
    table = pypace.Table(coeffs, points, origins=points[:-1], outside="clamp")
    x = library.array(probes(rng, points, dtype))
    expected = library.numpy(table(x))
    restored = pickle.loads(pickle.dumps(table))
    assert (restored.dtype, restored.outside) == (dtype, "clamp")
    assert_same_bits(library.numpy(restored(x)), expected)


def test_one_table_serves_every_dtype_and_library(library, rng):
    coeffs, points = random_table(rng, 40, 3, points_dtype="float64")
    table = pypace.Table(coeffs, points)
    for dtype in ["float16", "float64", "bfloat16", "float32"] * 2:
        x = probes(rng, points, dtype)
        assert_same_bits(library.numpy(table(library.array(x))), table(x))
        assert_same_bits(table(x), oracle.evaluate(x, coeffs, points))


@pytest.mark.parametrize("table_dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("pieces", "degree"), [(1, 0), (16, 3), (100, 2), (300, 7), (30_000, 4)])
def test_origins(backend, rng, dtype, table_dtype, pieces, degree):
    coeffs, points = random_table(rng, pieces, degree, table_dtype)
    check_table(backend, probes(rng, points, dtype), coeffs, points, origins=points[:-1])


def test_origins_keep_a_far_table_accurate(backend):
    table = pypace.Table(np.float32([[1, 0, 0]]), [1e6, 1e6 + 2], origins=[1e6 + 1])
    y = table(backend.array(np.float32([1e6 + 0.5, 1e6 + 1.25])))
    assert backend.numpy(y).tolist() == [0.25, 0.0625]


@pytest.mark.parametrize("origins", [[0, 1], [0, 1, 2, 3], [[0, 1, 2]], [0, NAN, 2], [0, 1, INF]])
def test_bad_origins(origins):
    with pytest.raises(ValueError, match="origins"):
        pypace.Table(*STEPS, origins=origins)


@pytest.mark.parametrize(
    ("outside", "expected"),
    [
        ("extend", [-INF, -1, 1, 5, 6, 8, 9, INF, NAN]),
        ("clamp", [1, 1, 1, 5, 6, 8, 8, 8, NAN]),
        ("nan", [NAN, NAN, 1, 5, 6, 8, NAN, NAN, NAN]),
        ("periodic", [NAN, 6, 1, 5, 6, 1, 5, NAN, NAN]),
    ],
)
def test_outside_modes(library, dtype, outside, expected):
    table = pypace.Table(np.float32([[1, 0], [1, 3]]), [1, 2, 5], outside=outside)
    x = np.array([-INF, -1, 1, 2, 3, 5, 6, INF, NAN]).astype(dtype)
    assert_same_bits(library.numpy(table(library.array(x))), np.array(expected).astype(dtype), x)


@pytest.mark.parametrize("outside", ["clamp", "nan"])
@pytest.mark.parametrize("table_dtype", ["float32", "float64"])
@pytest.mark.parametrize("spacing", ["uneven", "repeated", "infinite"])
def test_outside_modes_to_the_bit(backend, rng, dtype, outside, table_dtype, spacing):
    coeffs, points = random_table(rng, 19, 3, table_dtype, spacing)
    counts = [MEDIUM, LARGE] if backend.on_gpu and spacing == "uneven" else [MEDIUM]
    options = {"outside": outside, "origins": random_values(rng, 19, table_dtype)}
    check_table(backend, probes(rng, points, dtype), coeffs, points, counts, **options)


def test_an_outer_point_rounded_to_xs_dtype_is_inside(backend, dtype):
    table = pypace.Table([[1.0, 0]], [-0.3, 0.1], outside="nan")
    ends = oracle.round_to([-0.3, 0.1], dtype)
    beyond = (ends.view(f"u{ends.itemsize}") + 1).view(dtype)
    assert_same_bits(backend.numpy(table(backend.array(ends))), ends)
    assert np.isnan(backend.numpy(table(backend.array(beyond)))).all()


def test_periodic_to_the_bit(backend, rng, dtype):
    coeffs, _ = random_table(rng, 4, 3)
    x = (np.arange(-250, 250) / 8).astype(dtype)
    check_table(backend, x, coeffs, np.float32([-1, 0, 0.5, 0.75, 2]), outside="periodic")


def test_periodic_lands_in_the_half_open_interval(backend, rng, dtype):
    identity = pypace.Table(np.float32([[1, 0], [0, -1]]), [0, 3, 3], outside="periodic")
    x = probes(rng, np.arange(-9, 10) * 3.0, dtype)
    y = oracle.wide(backend.numpy(identity(backend.array(x))))
    finite = np.isfinite(oracle.wide(x))
    assert ((y[finite] >= 0) & (y[finite] <= 3)).all()  # the second piece starts at the end
    assert np.isnan(y[~finite]).all()


@pytest.mark.parametrize("points", [[-INF, 1, 2, 3], [0, 1, 2, INF], [1, 1, 1, 1]])
def test_periodic_needs_a_period(points):
    with pytest.raises(ValueError, match=r"(?i)periodic"):
        pypace.Table(STEPS[0], points, outside="periodic")


def test_an_unknown_outside_mode():
    with pytest.raises(ValueError, match="clamp"):
        pypace.Table(*STEPS, outside="wrap")


@pytest.mark.parametrize("table_dtype", ["float32", "float64"])
def test_the_gate_multiplies_the_rounded_value(library, rng, dtype, table_dtype):
    coeffs, points = random_table(rng, 16, 3, table_dtype)
    table, x = pypace.Table(coeffs, points), probes(rng, points, dtype)
    gate = x[rng.permutation(len(x))]
    expected = oracle.evaluate(x, coeffs, points, gate=gate)
    for count in (SMALL, MEDIUM, LARGE)[: 2 + library.on_gpu]:
        y = table(library.array(np.resize(x, count)), gate=library.array(np.resize(gate, count)))
        assert_same_bits(library.numpy(y), np.resize(expected, count))


@pytest.mark.parametrize("width", [64, 37])
@pytest.mark.parametrize("rows", [3, 1100])
def test_x_and_the_gate_as_halves_of_one_array(library, rng, dtype, rows, width):
    coeffs, points = random_table(rng, 16, 3)
    both = random_values(rng, (rows, 2 * width), dtype)
    array = library.array(both)
    y = pypace.Table(coeffs, points)(array[:, :width], gate=array[:, width:])
    expected = oracle.evaluate(both[:, :width], coeffs, points, gate=both[:, width:])
    assert_same_bits(library.numpy(y), expected)


@pytest.mark.parametrize("target", ["x", "gate"])
def test_a_shifted_gate_in_place(library, rng, target):
    coeffs, points = random_table(rng, 16, 3)
    x, gate = random_values(rng, MEDIUM), random_values(rng, MEDIUM + 1)
    arrays = {"x": library.array(x), "gate": library.array(gate)[1:]}
    y = pypace.Table(coeffs, points)(arrays["x"], gate=arrays["gate"], out=arrays[target])
    assert_same_bits(library.numpy(y), oracle.evaluate(x, coeffs, points, gate=gate[1:]))


@pytest.mark.parametrize(("shape", "dtype"), [((3,), "float32"), ((2, 3), "float16")])
def test_a_mismatched_gate(library, shape, dtype):
    x, gate = library.array(np.ones((2, 3), "float32")), library.array(np.ones(shape, dtype))
    with pytest.raises((ValueError, TypeError), match="gate"):
        pypace.Table(*STEPS)(x, gate=gate)


def test_a_gate_on_another_device(gpu_library):
    ones = np.ones(3, "float32")
    with pytest.raises(ValueError, match="gate"):
        pypace.Table(*STEPS)(gpu_library.array(ones), gate=ones)
