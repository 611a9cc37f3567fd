"""Seeded property tests over tables, dtypes and layouts."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import pypace
from calls import MEDIUM, WAYS, check, check_view, evaluator
from helpers import SPACINGS, assert_same_bits, probes, random_table, random_values

dtypes = st.sampled_from(["float16", "bfloat16", "float32", "float64"])
generators = st.integers(0, 2**32).map(np.random.default_rng)
any_float = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-8, 8, width=32)


@given(st.lists(any_float, min_size=2, max_size=40), dtypes, st.integers(0, 5), generators)
def test_any_points(backend, points, dtype, degree, rng):
    points = np.sort(points)
    coeffs = random_values(rng, (len(points) - 1, degree + 1))
    check(backend, probes(rng, points, dtype, 20), coeffs, points, counts=[None, MEDIUM])


@given(
    shape=st.tuples(st.integers(1, 3000), st.integers(0, 15)),
    spacing=st.sampled_from(list(SPACINGS)),
    x_dtype=dtypes,
    table_dtype=dtypes,
    count=st.integers(1, 2**18),
    rng=generators,
)
@settings(max_examples=60)
def test_any_table(backend, shape, spacing, x_dtype, table_dtype, count, rng):
    coeffs, points = random_table(rng, *shape, table_dtype, spacing)
    x = rng.choice(probes(rng, points, x_dtype), 1000)
    check(backend, x, coeffs, points, ["aos", "soa", "table"], [count])


def random_view(rng, shape, dtype):
    """A view of that shape whose axes are permuted, stepped, reversed and padded at random."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 2, -1], len(shape), p=[0.7, 0.1, 0.2])
    padding = rng.choice([0, 1], len(shape), p=[0.7, 0.3])
    room = np.array(shape, int)[order] * abs(steps) + padding
    owner = np.resize(random_values(rng, 997, dtype), room).copy()
    view = owner[(..., *(slice(None, None, step) for step in steps))].transpose(np.argsort(order))
    return view[(..., *map(slice, shape))]


@given(
    shape=st.lists(st.integers(1, 3), max_size=7) | st.lists(st.integers(1, 40), max_size=3),
    dtype=dtypes,
    way=st.sampled_from(WAYS),
    rng=generators,
)
def test_any_layouts(backend, shape, dtype, way, rng):
    table = random_table(rng, 5, 2)
    x, out = random_view(rng, shape, dtype), random_view(rng, shape, dtype)
    check_view(backend, evaluator(way, backend, *table), x, oracle.evaluate(x, *table), out)


@given(dtypes, st.integers(1, 20), st.integers(1, 5), generators)
@settings(max_examples=30)
def test_leading_zeros_and_split_pieces_change_nothing(backend, dtype, pieces, padding, rng):
    coeffs, points = random_table(rng, pieces, 2)
    x = backend.array(probes(rng, points, dtype))
    padded = np.pad(coeffs, [(0, 0), (padding, 0)]).repeat(2, axis=0)
    split = np.sort(np.concatenate([points, (points[1:] + points[:-1]) / 2]))
    assert_same_bits(
        backend.numpy(pypace.pwpa(x, padded, split)), backend.numpy(pypace.pwpa(x, coeffs, points))
    )
