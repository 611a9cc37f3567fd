"""What the row operations refuse."""

import numpy as np
import pytest

import pypace

X = np.ones((3, 4), "float32")


@pytest.fixture(scope="module")
def tables():
    names = ("exp", "reciprocal", "rsqrt", "sqrt", "gelu", "tanh")
    tables = {name: pypace.fit(name, pieces=8, degree=2) for name in names}
    tables["exp, far from 0"] = pypace.fit("exp", (-9, -1), pieces=4)
    tables["rsqrt, on a domain"] = pypace.fit("rsqrt", (0.1, 9), pieces=4)
    return tables


@pytest.mark.parametrize("name", ["rsqrt", "gelu", "tanh", "exp, far from 0", "rsqrt, on a domain"])
def test_a_table_that_is_not_exp(tables, name):
    with pytest.raises(ValueError, match="cannot serve as exp"):
        pypace.softmax(X, exp=tables[name], reciprocal=tables["reciprocal"])


@pytest.mark.parametrize("name", ["exp", "sqrt", "gelu", "exp, far from 0"])
def test_a_table_that_is_not_a_scale(tables, name):
    with pytest.raises(ValueError, match="cannot serve as reciprocal"):
        pypace.softmax(X, exp=tables["exp"], reciprocal=tables[name])
    with pytest.raises(ValueError, match="cannot serve as rsqrt"):
        pypace.rms_norm(X, rsqrt=tables[name])


def test_a_table_on_a_domain_serves_there(tables):
    y = pypace.rms_norm(2 * X, rsqrt=tables["rsqrt, on a domain"])
    np.testing.assert_allclose(y, 1, atol=0.02)


def test_not_a_table():
    with pytest.raises(TypeError, match="rsqrt is a ufunc; expected a Table"):
        pypace.layer_norm(X, rsqrt=np.sqrt)


@pytest.mark.parametrize("axis", [2, -3, 2**40])
def test_bad_axis(tables, axis):
    with pytest.raises(ValueError, match=f"axis {axis} is out of bounds"):
        pypace.softmax(X, axis, exp=tables["exp"], reciprocal=tables["reciprocal"])


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("shape", [(3,), (3, 4), (1,), ()])
def test_mismatched_vectors(tables, name, shape):
    with pytest.raises(ValueError, match=rf"{name} has shape .* expected \(4,\)"):
        pypace.layer_norm(X, rsqrt=tables["rsqrt"], **{name: np.ones(shape, "float32")})


@pytest.mark.parametrize("eps", [-1.0, np.nan, np.inf])
def test_bad_eps(tables, eps):
    with pytest.raises(ValueError, match="eps"):
        pypace.rms_norm(X, eps=eps, rsqrt=tables["rsqrt"])


def test_no_axis_to_normalise(tables):
    with pytest.raises(ValueError, match="axis -1 is out of bounds"):
        pypace.layer_norm(np.float32(1), rsqrt=tables["rsqrt"])
