"""Tables with columns under autograd, `vmap` and the compilers."""

import numpy as np
import pytest

import pypace
from torch_cases import POINTS, Recorder, assert_equal, check_operators, gradients, torch, values

assert_close = torch.testing.assert_close


def reference(x, coeffs, axis):
    """PyTorch's own gather and Horner, in float64, with the left points as origins."""
    points, columns = torch.tensor(POINTS, device=x.device).double(), coeffs.shape[2]
    column = torch.arange(columns, device=x.device)
    x = x[..., None] if axis is None else x.movedim(axis, -1)
    piece, y = torch.bucketize(x.double().contiguous(), points[1:-1], right=True), 0
    for terms in coeffs.double().unbind(1):
        y = y * (x - points[piece]) + terms[piece, column]
    return y if axis is None else y.movedim(-1, axis)


def ours(x, coeffs, axis):
    origins = torch.tensor(POINTS[:-1], dtype=coeffs.dtype, device=x.device)
    return pypace.pwpa(x, coeffs, torch.tensor(POINTS, device=x.device), origins=origins, axis=axis)


each_use = pytest.mark.parametrize("axis", [None, 0, 1])


@each_use
def test_derivatives_of_every_kind(torch_library, axis):
    inputs = [values(s, torch_library.device).requires_grad_() for s in ((3, 3), (4, 4, 3))]
    for leaves in (inputs, [inputs[0], inputs[1].detach()], [inputs[0].detach(), inputs[1]]):
        options = {"nondet_tol": 1e-10, "fast_mode": True}
        assert torch.autograd.gradcheck(ours, (*leaves, axis), check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(
            ours, (*leaves, axis), check_fwd_over_rev=True, **options
        )


LARGE = [
    *(((20011, 70), 1, 70), ((9, 5, 3001), 1, 5), ((301, 33, 49), 1, 33), ((3, 100_003), 0, 3)),
    *(((50021,), None, 3), ((30011,), None, 8), ((10007,), None, 13), ((5003,), None, 67)),
]


@pytest.mark.parametrize(("shape", "axis", "columns"), LARGE, ids=str)
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("ordered", [False, True])
def test_gradients_on_many_elements(torch_library, shape, axis, columns, x_dtype, ordered):
    x = values(shape, torch_library.device, getattr(torch, x_dtype)).requires_grad_()
    coeffs = values((4, 4, columns), x.device, torch.float32, seed=2).requires_grad_()
    y = ours(x, coeffs, axis)
    grad = values(y.shape, x.device, x.dtype, seed=3)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x, coeffs)]
    expected = torch.autograd.grad(reference(*wide, axis), wide, grad.double())
    torch.use_deterministic_algorithms(ordered)
    try:
        found = [torch.autograd.grad(y, (x, coeffs), grad, retain_graph=True) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    alone = torch.autograd.grad(ours(x, coeffs.detach(), axis), x, grad)
    for result, wanted in zip((*found[0], *alone), (*expected, expected[0]), strict=True):
        tolerance = max(1e-5, torch.finfo(result.dtype).eps)
        assert_close(result.double(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
    if ordered:
        assert_equal(*found)


@pytest.mark.parametrize("x_dim", [None, 1])
@pytest.mark.parametrize("layout", ["aos", "soa", "flat"])
def test_vmap_over_coefficients_is_one_call(torch_library, x_dim, layout):
    x, points = values((6, 5), torch_library.device), torch.tensor(POINTS)
    shape = {"aos": (4, 3), "soa": (3, 4), "flat": (12,)}[layout]
    batch = values((5, *shape), x.device)

    def loss(coeffs, x):
        return pypace.pwpa(x, coeffs, points, layout != "soa").sin().sum()

    gradient = torch.func.grad(loss, (0, 1))
    with Recorder() as recorder:
        found = torch.func.vmap(gradient, (0, x_dim))(batch, x)
    names = [name for name in recorder.names() if name.startswith("pypace")]
    assert names == ["pypace::evaluate_channels", "pypace::differentiate_channels"]
    for index, coeffs in enumerate(batch):
        expected = gradient(coeffs, x if x_dim is None else x[:, index])
        assert_close([each[index] for each in found], list(expected))


@each_use
def test_compilers_and_transforms(torch_library, axis):
    x, coeffs = values((3, 3), torch_library.device), values((4, 4, 3), torch_library.device)
    table = pypace.Table(coeffs, POINTS, origins=POINTS[:-1])
    module = pypace.torch.PwPA(table, trainable=True).to(x.device)

    def function(x, coeffs):
        return ours(x, coeffs, axis) + table(x, axis=axis) + module(x, axis=axis)

    assert_close(function(x, coeffs), 3 * reference(x, coeffs, axis))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, x, coeffs), gradients(function, x, coeffs))
    batch = torch.stack([x, -x])
    assert_close(torch.func.vmap(function, (0, None))(batch, coeffs)[1], function(-x, coeffs))
    np.testing.assert_array_equal(module.to_table().local_coeffs, table.local_coeffs)


@pytest.mark.parametrize("axis", [None, 0])
def test_opcheck(axis):
    checked = check_operators(lambda *a: ours(*a, axis), values((3, 3)).t(), values((4, 4, 3)))
    assert len(checked) == 2
