"""aos2soa and soa2aos."""

import numpy as np
import pytest

import pypace
from helpers import assert_same_bits, random_values

each_direction = pytest.mark.parametrize("transpose", [pypace.aos2soa, pypace.soa2aos])


@each_direction
@pytest.mark.parametrize("shape", [(1, 1), (5, 4), (1, 7), (33, 1), (255, 130)], ids=str)
def test_the_result_is_a_new_contiguous_transpose(library, rng, dtype, transpose, shape):
    coeffs = random_values(rng, shape, dtype)
    array = library.array(coeffs)
    result = transpose(array)
    array[...] = library.array(np.zeros_like(coeffs))
    assert library.numpy(result).flags.c_contiguous
    assert_same_bits(library.numpy(result), coeffs.T)


def test_many_pieces_there_and_back(backend, rng):
    coeffs = random_values(rng, (100_003, 3))
    soa = pypace.aos2soa(backend.array(coeffs), 2)
    assert_same_bits(backend.numpy(soa), coeffs.T)
    assert_same_bits(backend.numpy(pypace.soa2aos(soa, 2)), coeffs)


def test_flat_input(library, rng):
    coeffs = random_values(rng, (6, 4))
    assert_same_bits(library.numpy(pypace.aos2soa(library.array(coeffs.ravel()), 3)), coeffs.T)
    flat_soa = library.array(coeffs.T.ravel())
    assert_same_bits(library.numpy(pypace.soa2aos(flat_soa, degree=3)), coeffs)


@each_direction
@pytest.mark.parametrize("step", [2, -2])
def test_strided_input(library, rng, transpose, step):
    coeffs = random_values(rng, (12, 9)).copy()[::step, 1:].T
    assert_same_bits(library.numpy(transpose(library.mirror(coeffs)[0])), coeffs.T)


def test_lists_count_as_float64():
    assert_same_bits(pypace.aos2soa([[1, 2, 3]]), np.array([[1.0], [2.0], [3.0]]))


@each_direction
@pytest.mark.parametrize(
    ("shape", "degree"), [((12,), None), ((12,), 4), ((12,), -1), ((3, 4), 6), ((2, 2, 2), None)]
)
def test_shapes_that_do_not_fit(library, transpose, shape, degree):
    with pytest.raises(ValueError, match=r"degree|shape"):
        transpose(library.array(np.ones(shape, "float32")), degree)
