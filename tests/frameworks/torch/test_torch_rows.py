"""Softmax and the norms under autograd, torch.func and the compilers."""

import functools

import pytest

import pypace
from torch_cases import assert_equal, check_operators, gradients, torch, values

F, assert_close = torch.nn.functional, torch.testing.assert_close


@functools.cache
def tables(pieces=2, degree=2, **options):
    """Coarse by default, so that the exact function's gradient would fail the tests."""
    names = ("exp", "reciprocal", "rsqrt")
    return [pypace.fit(name, pieces=pieces, degree=degree, **options) for name in names]


def operations(exp, reciprocal, rsqrt):
    """Each takes x, a weight and a bias."""
    return {
        "softmax": lambda x, w, b: pypace.softmax(x * w + b, exp=exp, reciprocal=reciprocal),
        "columns": lambda x, w, b: pypace.softmax(x * w, 0, exp=exp, reciprocal=reciprocal) + b,
        "layer_norm": lambda x, w, b: pypace.layer_norm(x, w, b, 1e-3, rsqrt=rsqrt),
        "rms_norm": lambda x, w, b: pypace.rms_norm(x, w, 1e-3, rsqrt=rsqrt) + b,
    }


EXACT = {
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
    "columns": lambda x, w, b: (x * w).softmax(0) + b,
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-3),
    "rms_norm": lambda x, w, b: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * w + b,
}
each_operation = pytest.mark.parametrize("name", EXACT)


def inputs(device="cpu", dtype=None, shape=(3, 4)):
    sizes = shape, shape[-1:], shape[-1:]
    return [values(size, device, dtype, seed) / 2 for seed, size in enumerate(sizes)]


@each_operation
def test_gradients_are_those_of_the_approximation(torch_library, name):
    function = operations(*tables())[name]
    given = [tensor.requires_grad_() for tensor in inputs(torch_library.device)]
    assert torch.autograd.gradcheck(function, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, given, check_fwd_over_rev=True)


@each_operation
def test_fine_tables_give_the_exact_gradients(torch_library, dtype, name):
    given = inputs(torch_library.device, getattr(torch, dtype), (2, 5, 33))
    results = gradients(operations(*tables(16, 4))[name], *given)
    expected = gradients(EXACT[name], *[tensor.double() for tensor in given])
    tolerance = max(1e-4, 8 * torch.finfo(given[0].dtype).eps)
    assert {result.dtype for result in results} == {given[0].dtype}
    assert_close(results, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@each_operation
@pytest.mark.parametrize("unit", ["float16", "float32"])
def test_hardware_tables_give_nearly_the_exact_gradients(torch_library, name, unit):
    x, w, b = inputs(torch_library.device, torch.float32, (5, 33))
    x = x / 100 if "norm" in name else x  # the slope of rsqrt is then large
    results = gradients(operations(*tables(16, 2, arithmetic="pace", dtype=unit))[name], x, w, b)
    for result, expected in zip(results, gradients(EXACT[name], x, w, b), strict=True):
        assert (result - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, -30.0])
def test_masked_entries_get_no_gradient(torch_library, mask):
    exp, reciprocal = pypace.fit("exp", (-20, 0), pieces=32), tables()[1]
    x = values((3, 6), torch_library.device, torch.float32)
    softmax = functools.partial(pypace.softmax, exp=exp, reciprocal=reciprocal)
    x[:, 4:] = mask
    y, grad = gradients(softmax, x)
    tangent = torch.func.jvp(softmax, (x,), (values(x.shape, x.device, x.dtype),))[1]
    for result in (y, grad, tangent):
        assert result[:, :4].isfinite().all()
        assert not result[:, 4:].any()


def test_the_gradient_is_accurate_when_the_mean_is_large(torch_library):
    x, w, b = inputs(torch_library.device, torch.float32, (4, 99))
    results = gradients(operations(*tables(16, 4))["layer_norm"], x + 1e5, w, b)
    expected = gradients(EXACT["layer_norm"], (x + 1e5).double(), w.double(), b.double())
    assert_close(results, expected, rtol=1e-3, atol=1e-4, check_dtype=False)


@each_operation
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3,)])
def test_gradients_of_odd_shapes(name, shape):
    given = inputs(shape=shape)
    results = gradients(operations(*tables(16, 4))[name], *given)
    assert_close(results, gradients(EXACT[name], *given), rtol=1e-4, atol=1e-4)


@each_operation
def test_transforms(torch_library, name):
    function = operations(*tables())[name]
    x, w, b = inputs(torch_library.device, shape=(2, 3, 4))
    weights = torch.stack([w, 2 * w])
    each = [gradients(function, *pair, b) for pair in zip(x, weights, strict=True)]
    assert_close(torch.func.vmap(function, (0, 0, None))(x, weights, b)[1], each[1][0])
    assert_close(torch.func.vmap(function, (2, None, None))(x.movedim(0, 2), w, b)[0], each[0][0])

    def loss(x):
        return function(x, w, b).sin().sum()

    expected = torch.autograd.functional.hessian(loss, x[0])
    assert_close(torch.func.hessian(loss)(x[0]), expected)
    assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(x[0]), expected)


@pytest.mark.parametrize("name", ["columns", "layer_norm"])
def test_opcheck(name):
    x, w, b = inputs()
    checked = check_operators(operations(*tables())[name], x.t().contiguous().t(), w, b)
    operator = "pypace::softmax" if name == "columns" else f"pypace::{name}"
    assert checked == {operator, f"{operator}_backward"}


def test_compiled_with_new_tables_and_dynamic_shapes(torch_library):
    new = [pypace.fit(name, pieces=3, degree=1) for name in ("exp", "reciprocal", "rsqrt")]
    softmax, columns, layer_norm, rms_norm = operations(*new).values()

    def function(*given):
        return softmax(*given) + columns(*given) + layer_norm(*given) + rms_norm(*given)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, shape in enumerate([(3, 4), (5, 7)]):
        given = inputs(torch_library.device, torch.float32, shape)
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            assert_close(gradients(compiled, *given), gradients(function, *given))
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_autocast_gives_the_dtype_that_pytorch_gives(torch_library, name):
    given = inputs(torch_library.device, torch.bfloat16)
    with torch.autocast(torch_library.device, torch.bfloat16):
        y, expected = operations(*tables(16, 4))[name](*given), EXACT[name](*given)
    assert_close(y, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_arguments_are_named_under_autograd(device):
    exp, reciprocal, rsqrt = tables()
    x = values((3, 4), device).requires_grad_()
    with pytest.raises(ValueError, match="axis"):
        pypace.softmax(x, 2, exp=exp, reciprocal=reciprocal)
    with pytest.raises(ValueError, match="cannot serve as exp"):
        pypace.softmax(x, exp=rsqrt, reciprocal=reciprocal)
    with pytest.raises(ValueError, match="weight has shape"):
        pypace.layer_norm(x, values(3, device), rsqrt=rsqrt)
    assert_equal(pypace.rms_norm(x, rsqrt=rsqrt).shape, x.shape)
