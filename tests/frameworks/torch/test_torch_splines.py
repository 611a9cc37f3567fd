"""`Spline` and `KANLinear` beside SciPy's B-splines."""

import copy

import numpy as np
import pytest
from scipy.interpolate import BSpline

import pypace
from torch_cases import assert_equal, gradients, torch, values

assert_close = torch.testing.assert_close


def even_knots(low, high, pieces, degree):
    return low + (high - low) / pieces * np.arange(-degree, pieces + degree + 1)


@pytest.mark.parametrize("degree", [0, 1, 3, 4])
def test_a_spline_is_its_control_values_and_goes_on_straight(torch_library, degree):
    spline = pypace.torch.Spline("tanh", 3, axis=0, domain=(-2, 3), pieces=6, degree=degree)
    spline.to(torch_library.device).double()
    torch.nn.init.normal_(spline.control)
    control = spline.control.detach().cpu().numpy().reshape(-1, 3)
    exact = BSpline(even_knots(-2, 3, 6, degree), control, degree)
    x = np.linspace(-9, 9, 200)
    inside = x.clip(-2, 3)
    expected = exact(inside) + (exact(inside, 1) if degree else 0) * (x - inside)[:, None]
    y = spline(torch.tensor(x, device=torch_library.device).expand(3, -1))
    np.testing.assert_allclose(y.detach().cpu().T, expected, atol=1e-11)
    np.testing.assert_allclose(spline.to_table()(x), expected, atol=1e-11)


@pytest.mark.parametrize("init", ["gelu", lambda x: np.sin(x), pypace.Table([[2.0, 1]], [0, 1])])
def test_a_spline_starts_as_its_function(init):
    x = np.linspace(-4, 4, 99, dtype="float32")
    expected = (pypace.fit(init) if isinstance(init, str) else init)(x)
    spline = pypace.torch.Spline(init, pieces=16)
    np.testing.assert_allclose(spline(torch.tensor(x)).detach(), expected, atol=3e-3)


def test_the_default_spline_stays_near_gelu_far_beyond_its_domain():
    x = torch.linspace(-50, 50, 999)
    assert_close(pypace.torch.Spline()(x), torch.nn.functional.gelu(x), rtol=0, atol=0.06)


def test_a_spline_stays_smooth_under_training(torch_library):
    spline, x = pypace.torch.Spline().to(torch_library.device), values(500, torch_library.device)
    optimizer = torch.optim.Adam(spline.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (loss := (spline(x) - x.sign()).square().mean()).backward()
        optimizer.step()
    assert loss < 0.2
    table, knots = spline.to_table(), np.linspace(-4, 4, 9)
    for order in (0, 1):
        sides = [table.derivative(order)(knots + step) for step in (-1e-9, 1e-9)]
        np.testing.assert_allclose(*sides, atol=1e-4)


@pytest.mark.parametrize(("pieces", "degree"), [(5, 3), (13, 2), (1, 0)])
def test_a_kan_layer_follows_its_formula(torch_library, pieces, degree):
    layer = pypace.torch.KANLinear(4, 3, domain=(-1, 2), pieces=pieces, degree=degree).double()
    x, knots = values((2, 30, 4)), even_knots(-1, 2, pieces, degree)
    splines = [
        BSpline.basis_element(knots[k : k + degree + 2], False) for k in range(pieces + degree)
    ]
    basis = torch.tensor(np.nan_to_num(np.stack([spline(x) for spline in splines], -1)))
    expected = torch.nn.functional.silu(x) @ layer.base_weight.T
    expected = expected + torch.einsum("oik,...ik->...o", layer.weight, basis)
    layer, x = layer.to(torch_library.device), x.to(torch_library.device)
    assert_close(layer(x).cpu(), expected)
    assert torch.autograd.gradcheck(layer, x[0, :2].clone().requires_grad_())
    assert_close(layer.float()(x.float()).cpu(), expected.float())


MODULES = {
    "spline": lambda: pypace.torch.Spline(),
    "channels": lambda: pypace.torch.Spline("silu", 4),
    "kan": lambda: pypace.torch.KANLinear(4, 2),
}


@pytest.mark.parametrize("name", MODULES)
def test_they_are_ordinary_modules(torch_library, name):
    device = torch_library.device
    module, x = MODULES[name]().to(device), values((5, 4), device, torch.float32)
    expected = gradients(module, x)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, x), expected)
    assert_close(torch.export.export(module, (x,)).module()(x), expected[0])
    assert_equal(copy.deepcopy(module)(x), expected[0])
    with torch.device("meta"):
        empty = MODULES[name]()
    empty.to_empty(device=device).load_state_dict(module.state_dict())
    assert_equal(empty(x), expected[0])
    assert_close(module.bfloat16()(x.bfloat16()).float(), expected[0], rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pypace.torch.Spline(domain=(1, 1)), "domain"),
        (lambda: pypace.torch.Spline(pypace.fit(np.sin, (0, 1))), "not finite"),
        (lambda: pypace.torch.Spline(channels=3)(torch.ones(2, 4)), r"\(2, 4\).* 3"),
        (lambda: pypace.torch.KANLinear(3, 1)(torch.ones(2, 6)), r"\(2, 6\).* 3"),
        (lambda: pypace.torch.KANLinear(3, 1, pieces=10**5), "limit"),
    ],
)
def test_bad_input(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
