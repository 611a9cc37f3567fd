"""The CPU takes rows one at a time or side by side, and a row's bits do not depend on which."""

import numpy as np
import pytest

import pypace
from helpers import assert_same_bits, random_values


@pytest.fixture(scope="module")
def tables():
    return {name: pypace.fit(name) for name in ("exp", "reciprocal", "rsqrt")}


@pytest.mark.parametrize("format_", ["float16", "bfloat16"])
def test_a_hardware_exp_is_the_same_on_few_rows_and_on_many(tables, rng, dtype, format_):
    exp = pypace.fit("exp", pieces=4, degree=1, dtype=format_, arithmetic="pace")
    x = random_values(rng, (300, 500), dtype)
    x[::3, ::7] = -np.inf
    many, few = (pypace.softmax(v, exp=exp, reciprocal=tables["reciprocal"]) for v in (x, x[:20]))
    assert_same_bits(many[:20], few)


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
