"""The ways to evaluate a table, which must all give the same bits."""

import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits

WAYS = ["aos", "soa", "host", "base", "table"]
each_way = pytest.mark.parametrize("way", WAYS)
main_ways = pytest.mark.parametrize("way", ["aos", "table"])

# Element counts on either side of where the GPU back end changes kernel.
SMALL, MEDIUM, LARGE = 1001, 2**17 + 3, 2**22 + 5

# Three constant pieces, so that the result names the piece.
STEPS = np.array([[10.0], [20.0], [30.0]], "float32"), np.array([0, 1, 2, 3], "float32")


def evaluator(way, library, coeffs, points):
    """A function of x, and of the keywords `out` and `stream`."""
    if way == "table":
        return pypace.Table(coeffs, points)
    function = pypace.pwpa_base if way == "base" else pypace.pwpa
    if way == "soa":
        coeffs = coeffs.T
    if way != "host":
        coeffs, points = library.array(coeffs), library.array(points)
    return lambda x, **options: function(x, coeffs, points, AoS=way != "soa", **options)


def values(way, library, x, coeffs, points):
    """NumPy in and out, by way of `library`."""
    return library.numpy(evaluator(way, library, coeffs, points)(library.array(x)))


def check(library, x, coeffs, points, ways=WAYS, counts=(None,)):
    """Compares each way with the oracle, on x repeated up to each count."""
    expected = oracle.evaluate(x, coeffs, points)
    functions = {way: evaluator(way, library, coeffs, points) for way in ways}
    for count in counts:
        shape = x.shape if count is None else max(count, x.size)
        inputs, outputs = np.resize(x, shape), np.resize(expected, shape)
        array = library.array(inputs)
        for way, function in functions.items():
            try:
                assert_same_bits(library.numpy(function(array)), outputs, inputs)
            except AssertionError as error:
                raise AssertionError(f"{way}, shape {shape}: {error}") from None


def check_view(library, function, x, expected, out=None):
    """Calls on a copy of the view x, and into a copy of the view `out`, with their layouts.

    Nothing but the result may be written.
    """
    array, memory = library.mirror(x)
    before = library.numpy(memory).copy()
    if out is None:
        assert_same_bits(library.numpy(function(array)), expected, x)
    else:
        target, target_memory = library.mirror(out)
        assert function(array, out=target) is target
        out[...] = expected
        written = library.numpy(target_memory)
        offset = out.ctypes.data - out.base.ctypes.data
        result = np.ndarray(out.shape, out.dtype, written, offset, out.strides)
        assert_same_bits(result, expected, x)
        result[...] = expected
        assert written.tobytes() == out.base.tobytes(), "memory around `out` was written"
    assert np.array_equal(library.numpy(memory), before), "x was written"
