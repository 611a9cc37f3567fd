"""`out=`: in place, overlapping, and refused."""

import numpy as np
import pytest

import libraries
import oracle
import pypace
from calls import LARGE, MEDIUM, SMALL, STEPS, each_way, evaluator, main_ways
from helpers import assert_same_bits, random_table, random_values


@each_way
@pytest.mark.parametrize("count", [SMALL, MEDIUM])
def test_in_place(library, rng, way, dtype, count):
    table, x = random_table(rng, 9, 2), random_values(rng, 997, dtype)
    array = library.array(np.resize(x, count))
    assert evaluator(way, library, *table)(array, out=array) is array
    assert_same_bits(library.numpy(array), np.resize(oracle.evaluate(x, *table), count))


@main_ways
def test_in_place_on_a_large_shifted_array(backend, rng, way, dtype):
    table, x = random_table(rng, 9, 2), random_values(rng, 997, dtype)
    array = backend.array(np.resize(x, LARGE))
    evaluator(way, backend, *table)(array[1:], out=array[1:])
    expected = np.resize(oracle.evaluate(x, *table), LARGE)
    expected[0] = x[0]
    assert_same_bits(backend.numpy(array), expected)


OVERLAPS = {
    "ahead": lambda a: (a[:-1], a[1:]),
    "behind": lambda a: (a[1:], a[:-1]),
    "last element": lambda a: (a[:1000], a[999:1999]),
    "spread": lambda a: (a[: len(a) // 2], a[::2]),
    "transposed": lambda a: (a.reshape(300, 300), a.reshape(300, 300).T),
}


@main_ways
@pytest.mark.parametrize("name", OVERLAPS)
def test_overlap_is_refused(library, rng, way, name):
    table, expected = random_table(rng, 9, 2), random_values(rng, 300 * 300)
    array = library.array(expected)
    x, out = OVERLAPS[name](array)
    with pytest.raises(ValueError, match="overlap"):
        evaluator(way, library, *table)(x, out=out)
    assert_same_bits(library.numpy(array), expected)


@main_ways
def test_interleaved_views_do_not_overlap(library, way):
    array = library.array(np.float32([0.5, 0, 2.5, 0]))
    evaluator(way, library, *STEPS)(array[::2], out=array[1::2])
    assert library.numpy(array).tolist() == [0.5, 10, 2.5, 30]


@main_ways
def test_adjacent_halves_do_not_overlap(library, way):
    array = library.array(np.float32([0.5, 2.5, 0, 0]))
    evaluator(way, library, *STEPS)(array[:2], out=array[2:])
    assert library.numpy(array).tolist() == [0.5, 2.5, 10, 30]


@pytest.mark.parametrize("target", [0, 1], ids=["coeffs", "points"])
def test_out_on_top_of_the_table_is_refused(library, rng, target):
    table = [part.ravel() for part in random_table(rng, 5000, 1)]
    arrays = [library.array(part) for part in table]
    expected, x = table[target], random_values(rng, table[target].size)
    with pytest.raises(ValueError, match="overlap"):
        pypace.pwpa(library.array(x), *arrays, out=arrays[target])
    assert_same_bits(library.numpy(arrays[target]), expected)


@main_ways
@pytest.mark.parametrize("strides", [(0, 4), (4, 4)], ids=["broadcast", "sliding"])
def test_out_that_overlaps_itself_is_refused(library, way, strides):
    memory = library.buffer(np.zeros(12, "float32"))
    out = library.view(memory, "float32", (3, 4), strides, 0)
    with pytest.raises(ValueError, match="out"):
        evaluator(way, library, *STEPS)(library.array(np.ones((3, 4), "float32")), out=out)
    assert not library.numpy(memory).any()


@each_way
@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [((3, 2), "float32", "shape"), ((6,), "float32", "shape"), ((2, 3), "float64", "float64")],
)
def test_mismatched_out_is_refused(library, way, shape, dtype, cause):
    x, out = library.array(np.ones((2, 3), "float32")), library.array(np.zeros(shape, dtype))
    with pytest.raises(ValueError, match=cause):
        evaluator(way, library, *STEPS)(x, out=out)
    assert not library.numpy(out).any()


@each_way
def test_read_only_out_is_refused(way):
    out = np.zeros(3, "float32")
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-only|writ"):
        evaluator(way, libraries.get("numpy"), *STEPS)(np.ones(3, "float32"), out=out)
    assert not out.any()


@main_ways
@pytest.mark.parametrize("out", [[0.0, 0.0], np.zeros(2, "int64"), np.zeros(2, ">f8")], ids=repr)
def test_out_is_never_converted(way, out):
    """The result would go to a temporary copy, and be lost."""
    with pytest.raises((TypeError, ValueError)):
        evaluator(way, libraries.get("numpy"), *STEPS)(np.ones(2), out=out)


@main_ways
def test_out_on_another_device_is_refused(gpu_library, way):
    on_host, on_gpu = np.ones(3, "float32"), gpu_library.array(np.ones(3, "float32"))
    with pytest.raises(ValueError, match=r"(?i)device|GPU|CPU"):
        evaluator(way, gpu_library, *STEPS)(on_gpu, out=on_host)
    with pytest.raises(ValueError, match=r"(?i)device|GPU|CPU"):
        evaluator(way, libraries.get("numpy"), *STEPS)(on_host, out=on_gpu)
    assert on_host.tolist() == gpu_library.numpy(on_gpu).tolist() == [1, 1, 1]
