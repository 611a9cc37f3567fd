"""The CPU takes rows one at a time or side by side, and a row's bits do not depend on which."""

import numpy as np
import pytest

import pypace
from helpers import assert_same_bits, random_values


@pytest.fixture(scope="module")
def tables():
    return {name: pypace.fit(name) for name in ("exp", "reciprocal", "rsqrt")}


@pytest.mark.parametrize("width", [1, 2, 5, 16, 33, 63, 64, 65, 127, 200, 16384 + 7, 40000])
def test_neighbours_and_layout_do_not_matter(tables, rng, dtype, width):
    x = random_values(rng, (133 if width < 1000 else 17, width), dtype)
    weight, bias = random_values(rng, (2, width), dtype)
    padded = np.pad(x, [(0, 0), (0, 3)])
    for operation in (
        lambda v: pypace.softmax(v, exp=tables["exp"], reciprocal=tables["reciprocal"]),
        lambda v: pypace.layer_norm(v, weight, bias, rsqrt=tables["rsqrt"]),
        lambda v: pypace.rms_norm(v, weight, rsqrt=tables["rsqrt"]),
    ):
        alone = np.stack([operation(row) for row in x])
        spread = np.asfortranarray(x.repeat(2, axis=0))[::2]
        for view in (x, np.asfortranarray(x), padded[:, :width], spread):
            assert_same_bits(np.ascontiguousarray(operation(view)), alone)
