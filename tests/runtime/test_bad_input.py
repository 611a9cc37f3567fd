"""Every refusal names its cause, writes nothing, and leaves the library working."""

import contextlib

import numpy as np
import pytest

import pypace
from calls import LARGE, MEDIUM, SMALL, STEPS, values
from helpers import random_table

INF, NAN = np.inf, np.nan
FUNCTIONS = {
    "pwpa": pypace.pwpa,
    "pwpa_base": pypace.pwpa_base,
    "Table": lambda x, coeffs, points, **options: pypace.Table(coeffs, points)(x, **options),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)

# Points, and a pattern for the indices that may be blamed.
BAD_POINTS = [
    ([0, 2, 1, 3], "[12]"),
    ([3, 2, 1, 0], "[01]"),
    ([0, NAN, 2, 3], "1"),
    ([NAN, 1, 2, 3], "0"),
    ([0, 1, 2, NAN], "3"),
    ([0, 1, 2, 1.5], "[23]"),
    ([0, 1, INF, INF], "2"),
    ([-INF, -INF, 0, 1], "1"),
    ([INF, 1, 2, 3], "[01]"),
]


@contextlib.contextmanager
def refusal(library, error, cause):
    """Yields an x and an `out`, which the block must fail to write."""
    x, out = library.array(np.ones(5, "float32")), library.array(np.zeros(5, "float32"))
    with pytest.raises(error, match=cause):
        yield x, out
    assert not library.numpy(out).any()
    assert library.numpy(pypace.pwpa(x, *STEPS)).tolist() == [20] * 5


@each_function
@pytest.mark.parametrize(("points", "index"), BAD_POINTS, ids=str)
def test_bad_points_on_the_host(library, function, points, index):
    place = np.array if library.on_gpu else library.array
    with refusal(library, ValueError, rf"\b{index}\b") as (x, out):
        function(x, place(STEPS[0]), place(np.float32(points)), out=out)


@each_function
def test_the_index_of_a_bad_point_is_named(function):
    points = np.arange(1001) / 4096
    points[777] = NAN
    with pytest.raises(ValueError, match=r"\b777\b"):
        function([0.0], np.ones((1000, 1)), points)


@each_function
def test_disorder_too_fine_for_the_arithmetic_is_seen(function):
    with pytest.raises(ValueError, match=r"\b[12]\b"):
        function(np.float32([0]), STEPS[0], [0, 1 + 2e-12, 1 + 1e-12, 3])


@pytest.mark.parametrize(("points", "index"), BAD_POINTS, ids=str)
def test_bad_points_on_the_gpu_give_nan(gpu_library, points, index):
    table = [gpu_library.array(np.float32(part)) for part in (STEPS[0], points)]
    for count in (SMALL, MEDIUM):
        x = gpu_library.array(np.linspace(-1, 4, count, dtype="float32"))
        for function in (pypace.pwpa, pypace.pwpa_base):
            assert np.isnan(gpu_library.numpy(function(x, *table))).all()
    with pytest.raises(ValueError, match=rf"\b{index}\b"):
        pypace.Table(*table)


@pytest.mark.parametrize("pieces", [300, 70_000])
@pytest.mark.parametrize("count", [1, MEDIUM, LARGE])
def test_one_bad_point_among_many_on_the_gpu(gpu_library, rng, dtype, pieces, count):
    coeffs, points = random_table(rng, pieces, 1)
    points[-3] = -5
    y = values("aos", gpu_library, np.zeros(count, dtype), coeffs, points)
    assert np.isnan(y).all()


@each_function
@pytest.mark.parametrize("shape", [(2, 3), (4, 2), (2, 2, 1), (3, 0), (0,), (7,), ()], ids=str)
def test_coefficients_of_the_wrong_shape(library, function, shape):
    found = str(shape).replace("(", r"\(").replace(")", r"\)")
    with refusal(library, ValueError, found) as (x, out):
        function(x, library.array(np.ones(shape, "float32")), library.array(STEPS[1]), out=out)


def test_the_expected_shape_follows_the_layout():
    with pytest.raises(ValueError, match=r"\(3, (?!2\))"):
        pypace.pwpa([0.0], np.ones((2, 5)), STEPS[1])
    with pytest.raises(ValueError, match=r", 3\)") as error:
        pypace.pwpa([0.0], np.ones((3, 5)), STEPS[1], AoS=False)
    assert "(3, 5)" in str(error.value)


@each_function
@pytest.mark.parametrize("shape", [(1,), (0,), (), (2, 2), (4, 1)], ids=str)
def test_points_of_the_wrong_shape(library, function, shape):
    with refusal(library, ValueError, "points") as (x, out):
        function(x, library.array(STEPS[0]), library.array(np.ones(shape, "float32")), out=out)


@each_function
@pytest.mark.parametrize(
    ("pieces", "degree"), [(2**20 + 1, 0), (1, 256), (2**20, 16), (2**40, 3), (3, 2**40)]
)
def test_tables_past_the_limits(function, pieces, degree):
    """Broadcast arrays take no memory, unless they are copied before being measured."""
    coeffs = np.broadcast_to(np.float32(1), (pieces, degree + 1))
    with pytest.raises(ValueError, match=r"\d"):
        function([0.0], coeffs, np.broadcast_to(np.float32(0), (pieces + 1,)))


@each_function
@pytest.mark.parametrize("position", range(3), ids=["x", "coeffs", "points"])
@pytest.mark.parametrize("name", ["complex64", "bool", "longdouble", "object", "U3", "float8_e5m2"])
def test_other_numpy_dtypes(function, position, name):
    arguments = [np.ones(3), *STEPS]
    arguments[position] = arguments[position].astype(name)
    with pytest.raises(TypeError, match=str(np.dtype(name))):
        function(*arguments)


@each_function
@pytest.mark.parametrize("name", ["int32", "int64", "uint8", "complex64"])
def test_other_dtypes_of_other_libraries(library, function, name):
    x = library.array(np.ones(4, name))
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        assert function(x, *STEPS).dtype == np.float64
    else:
        with pytest.raises(TypeError, match=name):
            function(x, *STEPS)


@each_function
@pytest.mark.parametrize("thing", [None, "1.5", {1: 2}, [1j], ["a"], object], ids=repr)
def test_things_that_are_not_numbers(function, thing):
    for arguments in [(thing, *STEPS), ([0.0], thing, STEPS[1]), ([0.0], STEPS[0], thing)]:
        with pytest.raises(TypeError):
            function(*arguments)


def test_a_table_on_the_gpu_with_x_on_the_host(gpu_library):
    with pytest.raises(ValueError, match=r"(?i)device|GPU|host"):
        pypace.pwpa(np.ones(3, "float32"), *map(gpu_library.array, STEPS))


@each_function
@pytest.mark.parametrize("stream", ["default", 1.5, object], ids=repr)
def test_things_that_are_not_streams(gpu_library, function, stream):
    with refusal(gpu_library, (TypeError, ValueError), "stream") as (x, out):
        function(x, *STEPS, out=out, stream=stream)
