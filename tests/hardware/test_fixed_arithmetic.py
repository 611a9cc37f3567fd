"""libpace gives the bits of the fixed-point datapath, through every interface."""

import json
import pickle

import numpy as np
import pytest

import pypace
from fixed_cases import every_input, expected, fitted, random_table
from helpers import assert_same_bits, every_value, neighbours, special_values
from oracle import round_to, wide
from pypace._functions import in_role

SHAPES = {
    "constants": (5, 0, {}),
    "lines": (64, 1, {"guard": 0}),
    "cubics": (8, 3, {"bounds": (0, 2048)}),
    "two words": (3, 6, {"guard": 4}),
    "wide sums": (5, 3, {"guard": 13}),
    "a domain": (7, 2, {"ends": (-3000, 77)}),
    "many": (3000, 2, {}),
    "whole numbers": (4, 2, {"x": (9, -3), "y": (7, -2)}),
    "tiny numbers": (4, 2, {"x": (16, 30), "y": (16, 32)}),
}


def inputs_for(table, dtype):
    """Every code, the ties between them and the floats beside those, and special values."""
    if "16" in dtype:
        return every_value(dtype)
    codes = every_input(table)
    ties = neighbours(codes + (codes[1] - codes[0]) / 2, dtype)
    return np.concatenate([codes, ties, 3 * codes, special_values(dtype)]).astype(dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_code(shape, dtype, backend, rng):
    pieces, degree, options = SHAPES[shape]
    table = random_table(rng, pieces, degree, **options)
    x = inputs_for(table, dtype)
    for part in x, x[rng.integers(x.size, size=50)]:
        y = backend.numpy(table(backend.array(part)))
        assert_same_bits(y, round_to(expected(table, part), dtype), part)


def test_ties_of_x_go_to_even_and_those_of_y_go_up():
    halve = pypace.fit(
        lambda x: x / 2, pieces=1, degree=1, arithmetic=pypace.hardware.Fixed((5, 0), (6, 1))
    )
    assert halve([0.5, 1.5, 2.5, -0.5, -1.5, 99, -np.inf]).tolist() == [0, 1, 1, 0, -1, 7.5, -8]
    table = random_table(np.random.default_rng(0), 1, 0, (4, 0), (4, 0), guard=1)
    for constant, result in (2.5, 3), (-2.5, -2), (7.5, 7):
        fields = {**vars(table.definition), "coeffs": np.float32([[constant]])}
        assert pypace.Table.from_definition(type(table.definition)(**fields))([0.0]) == result


@pytest.mark.parametrize("name", ["reciprocal", "sqrt", "rsqrt"])
def test_a_reduced_table_rounds_the_mantissa(name, backend, rng):
    table = fitted(name)
    x = np.float32(np.append(2.0 ** rng.uniform(-100, 100, 5000), neighbours([1, 2, 4], "float32")))
    assert_same_bits(backend.numpy(table(backend.array(x))), np.float32(expected(table, x)), x)
    special = np.float32([0, np.inf, np.nan, -4])
    truth = pypace.fit(name)(special)
    np.testing.assert_allclose(backend.numpy(table(backend.array(special))), truth, rtol=0.02)


def test_a_gate(backend, rng):
    table, (x, gate) = random_table(rng, 8, 2), np.float32(rng.normal(0, 9, (2, 3000)))
    y = backend.numpy(table(backend.array(x), gate=backend.array(gate)))
    assert_same_bits(y, np.float32(expected(table, x)) * gate)


@pytest.mark.parametrize("width", [7, 300, 5000])
def test_row_operations(backend, width, dtype, rng):
    exp, reciprocal, rsqrt = (fitted(name) for name in ("exp", "reciprocal", "rsqrt"))
    x = round_to(np.rint(rng.normal(0, 3, (9, width)) * 16) / 16, dtype)
    x[0, 1:] = -np.inf
    gaps = wide(x) - wide(x).max(-1, keepdims=True)
    weights = np.where(gaps < -8, 0, expected(exp, gaps))
    y = pypace.softmax(backend.array(x), exp=exp, reciprocal=reciprocal)
    wanted = weights * expected(reciprocal, weights.sum(-1, keepdims=True))
    tolerance = {"rtol": 8e-3 if "16" in dtype else 1e-5, "atol": 6e-8}
    np.testing.assert_allclose(wide(backend.numpy(y)), wanted, **tolerance)
    y, rows = pypace.rms_norm(backend.array(x[1:]), eps=0, rsqrt=rsqrt), wide(x[1:])
    wanted = rows * expected(rsqrt, (rows**2).mean(-1, keepdims=True))
    np.testing.assert_allclose(wide(backend.numpy(y)), wanted, **tolerance)


def test_a_table_on_a_domain_serves_as_the_reciprocal_of_any_sum():
    arithmetic = pypace.hardware.Fixed(12, 12)
    table = pypace.fit("reciprocal", (1, 2), pieces=4, degree=2, arithmetic=arithmetic)
    x = np.geomspace(1e-9, 1e9, 999)
    np.testing.assert_allclose(in_role(table, "reciprocal", x), 1 / x, rtol=2e-3)


@pytest.mark.parametrize("gated", [False, True])
def test_the_gradients_are_those_of_the_unrounded_polynomial(torch_library, gated, rng):
    torch, table = torch_library.torch, random_table(rng, 8, 2, ends=(-9000, 9000))
    x = np.float32(rng.uniform(-6, 6, 2000))
    at, inside = np.rint(x * 2048) / 2048, np.abs(x) <= 9000 / 2048
    module = pypace.torch.PwPA(table, trainable=True).to(torch_library.device)
    for function in table, module:
        tensor, gate = (torch_library.array(each).requires_grad_() for each in (x, x * 0 + 1))
        y = function(tensor, gate=gate if gated else None)
        y.sum().backward()
        assert_same_bits(torch_library.numpy(y.detach()), np.float32(expected(table, x)))
        slopes = table.derivative()(at) * inside
        np.testing.assert_allclose(torch_library.numpy(tensor.grad), slopes, rtol=1e-5, atol=1e-5)
        assert not gated or torch.equal(gate.grad, y.detach())
    at = at.clip(*table.partition_points[[0, -1]])
    piece = np.searchsorted(table.partition_points[1:-1], at, side="right")
    sums = [np.bincount(piece, (at - table.origins[piece]) ** power, 8) for power in (2, 1, 0)]
    np.testing.assert_allclose(module.coeffs.grad.cpu(), np.ravel(sums, "F"), rtol=1e-4)


def test_a_trained_module_is_still_a_circuit(torch_library):
    torch, table = torch_library.torch, fitted("tanh", degree=2)
    module = pypace.torch.PwPA(table, trainable=True).to(torch_library.device)
    with torch.no_grad():
        module.coeffs.mul_(0.77).add_(0.01)
    x, trained = np.float32(every_input(table)), module.to_table()
    y = torch_library.numpy(module(torch_library.array(x)).detach())
    assert_same_bits(y, np.float32(expected(trained, x)))
    assert np.abs(y - table(x)).max() > 0.1
    other = pypace.torch.PwPA(pypace.fit("gelu", pieces=table.pieces, degree=2))
    other.load_state_dict(module.state_dict())
    assert_same_bits(other.half()(torch.tensor(x)).numpy(), y)


def test_under_jax():
    jax, table = pytest.importorskip("jax"), fitted("gelu", degree=2)
    x = np.float32(every_input(table))
    y, slopes = jax.jit(jax.vmap(jax.value_and_grad(table)))(x)
    assert_same_bits(np.asarray(y), table(x))
    np.testing.assert_allclose(slopes, table.derivative()(x), atol=1e-6)


def test_files_pickles_and_plots(tmp_path):
    table, path = fitted("sigmoid", degree=2), tmp_path / "table.json"
    table.save(path)
    x = every_input(table)
    assert json.loads(path.read_text())["version"] == 2
    for again in pypace.load(path), pickle.loads(pickle.dumps(table)):
        assert (repr(again), again.cost) == (repr(table), table.cost)
        assert_same_bits(again(x), table(x))
    errors = table.plot().axes[1].lines[0].get_ydata()
    assert 0.8 * table.max_error < np.abs(errors).max() <= table.max_error
    with pytest.raises(ValueError, match="does not round as the hardware does"):
        table.to_pwpa()


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("fixed", lambda _: None, "must be given together"),
        ("arithmetic", lambda _: "wide", "must be given together"),
        ("fixed", lambda old: old[:5], "expected the small integers x_bits"),
        ("fixed", lambda old: [17, *old[1:]], "x's width is 17"),
        ("fixed", lambda old: [8, *old[1:]], "must be codes of x"),
        ("fixed", lambda old: [*old[:5], 1.5, *old[6:]], "expected the small integers"),
        ("fixed", lambda old: [*old[:5], 999, *old[6:]], "shift is 999"),
        ("fixed", lambda old: [*old[:7], 4000], "two ascending codes of 12 bits"),
        ("outside", lambda _: "nan", "must be clamp"),
        ("origins", lambda _: None, "start at its origin"),
        ("coeffs", lambda old: [[0, 2.0**-40], *old[1:]], "whole in their last place"),
        ("coeffs", lambda old: [[2.0**30, 0], *old[1:]], "must fit in 23 bits"),
        ("coeffs", lambda old: [["nan", 0], *old[1:]], "whole in their last place"),
    ],
)
def test_a_file_that_no_hardware_could_hold_is_refused(field, change, cause, tmp_path):
    fitted("gelu").save(path := tmp_path / "table.json")
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({**fields, field: change(fields[field])}))
    with pytest.raises(ValueError, match=cause):
        pypace.load(path)
