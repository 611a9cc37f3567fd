"""Any shape, strides, offset and alignment, for x, `out` and the table."""

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import LARGE, MEDIUM, SMALL, STEPS, check, check_view, each_way, evaluator, main_ways
from helpers import assert_same_bits, random_table, random_values


def shifted_bytes(flat, shift, stride):
    return np.ndarray((len(flat) // 2,), flat.dtype, flat, shift, (stride,))


def sliced_cube(flat):
    """No two of its axes can be merged."""
    ndim = int(np.log(len(flat)) / np.log(3))
    return flat[: 3**ndim].reshape([3] * ndim)[(slice(1, 3),) * ndim]


# Views of a flat array of 3 * 2^k elements, k >= 9.
VIEWS = {
    "shifted": lambda flat: flat[1:-2],
    "step 2": lambda flat: flat[::2],
    "reversed": lambda flat: flat[::-1],
    "reversed rows": lambda flat: flat.reshape(-1, 24)[::-1, 1:],
    "reversed columns": lambda flat: flat.reshape(-1, 24)[:, ::-3],
    "transposed": lambda flat: flat.reshape(-1, 48).T,
    "channels last": lambda flat: flat.reshape(2, -1, 8, 3).transpose(0, 3, 1, 2),
    "aligned rows": lambda flat: flat.reshape(-1, 96)[:, 32:],
    "odd rows": lambda flat: flat.reshape(-1, 96)[:, 3:94],
    "column": lambda flat: flat.reshape(-1, 3)[:, 1:2],
    "unit axes": lambda flat: flat.reshape(1, -1, 1, 6)[:, :, :, :5],
    "8 dimensions": lambda flat: flat.reshape(-1, 3, *[2] * 6).T[(slice(None, None, -1),) * 3],
    "sliced in every dimension": sliced_cube,
    "misaligned": lambda flat: shifted_bytes(flat, 1, flat.itemsize),
    "odd byte stride": lambda flat: shifted_bytes(flat, 0, flat.itemsize + 1),
}
BROADCASTS = {
    "broadcast rows": lambda flat: np.broadcast_to(flat[:96], (len(flat) // 96, 96)),
    "broadcast columns": lambda flat: np.broadcast_to(flat[:96, None], (96, len(flat) // 96)),
    "broadcast scalar": lambda flat: np.broadcast_to(flat[5:6], (len(flat),)),
}
FLAT_SIZES = 3 * 2**9, 3 * 2**17


def filled(view_of, rng, size, dtype, table):
    """A view, and the table's values on it. Bytes around it are arbitrary."""
    flat = np.resize(random_values(rng, 997, dtype), size).copy()
    view = view_of(flat)
    # Few distinct values, so the oracle has little to do.
    unsigned = f"u{flat.itemsize}"
    distinct, inverse = np.unique(view.view(unsigned), return_inverse=True)
    return view, oracle.evaluate(distinct.view(dtype), *table)[inverse].reshape(view.shape)


@pytest.mark.parametrize("name", [*VIEWS, *BROADCASTS])
def test_views_of_x(library, rng, dtype, name):
    table = random_table(rng, 11, 3)
    for size in FLAT_SIZES:
        x, expected = filled({**VIEWS, **BROADCASTS}[name], rng, size, dtype, table)
        for way in ("aos", "base", "table"):
            check_view(library, evaluator(way, library, *table), x, expected)


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_out(library, rng, dtype, name):
    table = random_table(rng, 11, 3)
    for size, way in zip(FLAT_SIZES, rng.permutation(["aos", "table"]), strict=True):
        x, expected = filled(VIEWS[name], rng, size, dtype, table)
        for source in (x, np.array(x, order="C")):
            out = VIEWS[name](np.full(size, 77, dtype))
            check_view(library, evaluator(way, library, *table), source, expected, out)


@main_ways
@pytest.mark.parametrize("count", [1, 37, MEDIUM, LARGE])
def test_x_and_out_shifted_from_a_16_byte_boundary(backend, rng, way, dtype, count):
    table = random_table(rng, 16, 3)
    function, pattern = evaluator(way, backend, *table), random_values(rng, 997, dtype)
    flat = np.resize(pattern, count + 16).copy()
    answers = np.resize(oracle.evaluate(pattern, *table), count + 16)
    shifts = (
        [(1, 1), (3, 0)] if count == LARGE else [(0, 1), (1, 0), (1, 1), (2, 6), (7, 3), (4, 0)]
    )
    for x_shift, out_shift in shifts:
        window = slice(x_shift, x_shift + count)
        out = np.full(count + 16, 77, dtype)[out_shift : out_shift + count]
        check_view(backend, function, flat[window], answers[window], out)


@main_ways
def test_lengths_around_vectors_and_tiles(backend, rng, way, dtype):
    table = random_table(rng, 16, 3)
    function, pattern = evaluator(way, backend, *table), random_values(rng, 997, dtype)
    answers = oracle.evaluate(pattern, *table)
    for count in [*range(1, 20), *(2**k + step for k in range(5, 19) for step in (-1, 0, 1))]:
        out = np.full(count + 64, 77, dtype)[:count]
        check_view(backend, function, np.resize(pattern, count), np.resize(answers, count), out)


@main_ways
def test_large_strided_16_bit_input(backend, rng, way):
    table = random_table(rng, 16, 3)
    pattern = random_values(rng, 997, "float16")
    shape = (1250, 3500)  # rows of 3420 values start on 8-byte boundaries only
    x = np.resize(pattern, shape).copy()[:, 4:3424]
    expected = np.resize(oracle.evaluate(pattern, *table), shape)[:, 4:3424]
    check_view(backend, evaluator(way, backend, *table), x, expected)


@each_way
@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (2, 3, 4), (1,) * 20 + (3,)], ids=str)
def test_shapes(library, rng, way, shape):
    check(library, random_values(rng, shape), *random_table(rng, 4, 2), [way])


@each_way
def test_read_only_x(way):
    x = np.frombuffer(np.float32([0.5, 2.5]).tobytes(), "float32")
    y = evaluator(way, libraries.get("numpy"), *STEPS)(x)
    assert y.tolist() == [10, 30]
    assert y.flags.writeable


@pytest.mark.parametrize("count", [SMALL, MEDIUM])
@pytest.mark.parametrize("kind", ["sliced", "reversed", "transposed", "misaligned", "broadcast"])
def test_views_of_the_table(library, rng, kind, count):
    coeffs, points = random_table(rng, 6, 3)

    def view(values):
        if kind == "misaligned":
            result = np.ndarray(values.shape, "float32", np.zeros(200, "uint8"), 3)
        else:
            room = np.zeros(
                np.multiply(values.shape, 2)[:: -1 if kind == "transposed" else 1], "f4"
            )
            every_other = slice(None, None, -2 if kind == "reversed" else 2)
            result = (room.T if kind == "transposed" else room)[(every_other,) * values.ndim]
        result[...] = values
        return result

    views = [view(coeffs), view(points)]
    if kind == "broadcast":
        views[0] = np.broadcast_to(coeffs.copy()[:, :1], coeffs.shape)
    x = random_values(rng, 997)
    expected = np.resize(oracle.evaluate(x, *views), count)
    array = library.array(np.resize(x, count))
    for table in (views, [library.mirror(each)[0] for each in views]):
        assert_same_bits(library.numpy(pypace.pwpa(array, *table)), expected)
        assert_same_bits(library.numpy(pypace.pwpa(array, table[0].T, table[1], False)), expected)
        assert_same_bits(library.numpy(pypace.Table(*table)(array)), expected)
