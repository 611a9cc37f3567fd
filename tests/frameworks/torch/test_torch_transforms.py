"""torch.func, against the same function made of PyTorch's own operators."""

import pytest

import pypace
from torch_cases import arrays, assert_equal, reference, table, torch, values

func = torch.func
BOTH = (0, 1)


def total(function):
    return lambda *inputs: function(*inputs).sin().sum()


def along_itself(function):
    return lambda *inputs: func.jvp(function, inputs, inputs)[1]


TRANSFORMS = {
    "grad": lambda f: func.grad(total(f), BOTH),
    "jvp": along_itself,
    "jvp of jvp": lambda f: along_itself(along_itself(f)),
    "grad of jvp": lambda f: func.grad(total(along_itself(f)), BOTH),
    "jacrev": lambda f: func.jacrev(f, BOTH),
    "jacfwd": lambda f: func.jacfwd(f, BOTH),
    "hessian": lambda f: func.hessian(total(f), BOTH),
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(total(f), BOTH), BOTH),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(total(f), BOTH), BOTH),
    "vmap": lambda f: func.vmap(f, (1, None), 1),
    "nested vmap": lambda f: func.vmap(func.vmap(f, (0, None)), (1, None)),
    "grad of vmap": lambda f: func.grad(total(func.vmap(f, (0, None))), BOTH),
    "per-sample gradients": lambda f: func.vmap(func.grad(total(f), BOTH), (0, None)),
    "ensemble": lambda f: lambda x, c: func.vmap(f, (None, 2))(x, torch.stack([c, -2 * c], 2)),
    "no_grad inside grad of grad": lambda f: func.grad(
        total(func.grad(total(lambda x, c: x * torch.no_grad()(f)(x, c))))
    ),
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_pwpa(torch_library, name):
    (coeffs, points), x = arrays(torch_library.device), values((3, 2), torch_library.device)
    pypace.pwpa(x, coeffs, points)  # a call that can be repeated must not hide later ones
    torch.testing.assert_close(
        TRANSFORMS[name](lambda x, c: pypace.pwpa(x, c, points))(x, coeffs),
        TRANSFORMS[name](lambda x, c: reference(x, c, points))(x, coeffs),
    )


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "ensemble"])
def test_transforms_of_a_new_table_with_a_gate(torch_library, name):
    t, device = table(), torch_library.device
    x, scale = values((3, 2), device), values((), device, seed=3)
    coeffs, points = arrays(device)
    torch.testing.assert_close(
        TRANSFORMS[name](lambda x, s: t(x, gate=x.cos() * s))(x, scale),
        TRANSFORMS[name](lambda x, s: reference(x, coeffs, points) * x.cos() * s)(x, scale),
    )
    torch.testing.assert_close(t(x.requires_grad_()), reference(x, coeffs, points))


def test_a_transform_around_a_call_that_it_does_not_reach(torch_library):
    t, x = table(), values(4, torch_library.device)
    y = t(x)
    assert_equal(func.grad(lambda w: (w * t(x)).sum())(x), y)
    assert_equal(func.vmap(lambda w: w * t(x))(x), x[:, None] * y)


def test_vmap_over_the_gate_alone_and_over_points(torch_library):
    t, x = table(), values(4, torch_library.device)
    gates = values((3, 4), torch_library.device)
    assert_equal(func.vmap(lambda gate: t(x, gate=gate))(gates), t(x) * gates)
    coeffs, points = arrays(torch_library.device)
    many = torch.stack([points, points + 1])
    expected = torch.stack([pypace.pwpa(x, coeffs, one) for one in many])
    assert_equal(func.vmap(lambda one: pypace.pwpa(x, coeffs, one))(many), expected)


def test_a_pullback_outlives_its_transform(torch_library):
    t, x = table(), values(4, torch_library.device)
    _, pull = func.vjp(t, x)
    assert_equal(pull(torch.ones_like(x))[0], func.grad(lambda x: t(x).sum())(x))


def test_vmap_over_no_tables(torch_library):
    (coeffs, points), x = arrays(torch_library.device), values(3, torch_library.device)
    ensemble = func.vmap(lambda c: pypace.pwpa(x, c, points))
    assert_equal(ensemble(coeffs[None][:0]), x[None][:0])


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize():
    t, x = table(), values(4)
    assert_equal(func.linearize(t, x)[1](x), func.jvp(t, (x,), (x,))[1])
