"""Gradients of every order, in both modes."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import pypace
from torch_cases import Recorder, arrays, assert_equal, gradients, reference, table, torch, values

assert_close = torch.testing.assert_close


@pytest.fixture
def device(torch_library):
    return torch_library.device


def check_to_second_order(function, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options = {"check_batched_grad": True, "nondet_tol": 1e-10}
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("layout", ["aos", "soa", "flat", "flat soa"])
def test_gradcheck_for_x_and_coefficients(device, layout):
    coeffs, points = arrays(device, degree=2)
    coeffs = coeffs.t().contiguous() if "soa" in layout else coeffs
    coeffs = coeffs.flatten() if "flat" in layout else coeffs
    x = values((2, 3), device)
    check_to_second_order(lambda x, c: pypace.pwpa(x, c, points, "soa" not in layout), x, coeffs)


@pytest.mark.parametrize("outside", ["extend", "clamp", "periodic"])
def test_gradcheck_for_a_table_with_a_gate(device, outside):
    t = table(origins=[-2, 0, 1, 3], outside=outside)
    x, gate = 2 * values(7, device), values(7, device, seed=2)
    check_to_second_order(lambda x, gate: t(x, gate=gate), x, gate)


def test_gradcheck_for_a_gated_module(device):
    module = pypace.torch.PwPA(table(origins=[-2, 0, 1, 3]), trainable=True).to(device)

    def call(x, gate, coeffs):
        return torch.func.functional_call(module, {"coeffs": coeffs}, (x, gate))

    inputs = values(4, device), values(4, device, seed=2), module.coeffs.detach().clone()
    check_to_second_order(call, *inputs)


@pytest.mark.parametrize("call", [pypace.pwpa, pypace.pwpa_base])
def test_gradients_in_every_dtype(device, dtype, call):
    coeffs, points = arrays(device, torch.float32)
    x = values((50, 7), device, getattr(torch, dtype)).t()
    y, grad_x, grad_coeffs = gradients(lambda x, c: call(x, c, points), x, coeffs)
    weights = values(x.shape, device, x.dtype, seed=9).double()
    _, pull = torch.func.vjp(lambda x, c: reference(x, c, points), x.double(), coeffs.double())
    expected_x, expected_coeffs = pull(weights)
    assert_equal(y, call(x, coeffs, points))
    assert_close(grad_x, expected_x.to(x.dtype), rtol=2 * torch.finfo(x.dtype).eps, atol=1e-4)
    assert_close(grad_coeffs, expected_coeffs.float(), rtol=1e-4, atol=1e-3)


def test_the_gradient_is_not_dropped_beside_another(device):
    x = values(5, device).requires_grad_()
    (x + pypace.pwpa(x, [[1, 0], [1, 0]], np.array([-1, 0, 1]))).sum().backward()
    assert x.grad.tolist() == [2] * 5


def test_a_numpy_table_may_change_before_the_backward_pass(device):
    x, coeffs = values(3, device).requires_grad_(), np.array([[3.0, 0.0]])
    y = pypace.pwpa(x, coeffs, [-1, 1])
    coeffs[:] = 0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3] * 3


@pytest.mark.gpu
def test_host_coefficients_get_their_gradient_on_the_host():
    (coeffs, points), x = arrays(), values(99)
    results = gradients(lambda x, c: pypace.pwpa(x, c, points), x.cuda(), coeffs)
    assert results[2].device.type == "cpu"
    expected = gradients(lambda x, c: reference(x, c, points), x, coeffs)
    assert_close(results, expected, check_device=False)


@pytest.mark.gpu
def test_a_cupy_table_serves_under_autograd():
    cupy = pytest.importorskip("cupy")
    (coeffs, points), x = arrays("cuda"), values(99, "cuda")
    backwards = cupy.asarray(coeffs.flip(0))[::-1]
    results = gradients(lambda x: pypace.pwpa(x, backwards, cupy.asarray(points)), x)
    assert_close(results, gradients(lambda x: reference(x, coeffs, points), x))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_gradients_of_scalars_and_empty_tensors(device, shape):
    (coeffs, points), x = arrays(device), values(shape, device)
    assert_close(
        gradients(lambda x, c: pypace.pwpa(x, c, points), x, coeffs),
        gradients(lambda x, c: reference(x, c, points), x, coeffs),
    )


def test_third_derivative(device):
    x = y = values(9, device).requires_grad_()
    y = table()(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    coeffs, points = arrays(device)
    assert_close(y, reference(x, 6 * coeffs[:, :1], points))


def test_layout_changes_are_differentiable(device):
    coeffs, _ = arrays(device, degree=2)
    check_to_second_order(lambda c: pypace.aos2soa(c) ** 2, coeffs)
    flat = coeffs.detach().t().flatten().requires_grad_()
    assert_equal(pypace.soa2aos(flat, degree=2), coeffs)


def test_partition_points_have_no_gradient(device):
    (coeffs, points), x = arrays(device), values(5, device)
    asks = [
        lambda: pypace.pwpa(x, coeffs, points.clone().requires_grad_()),
        lambda: torch.func.grad(lambda p: pypace.pwpa(x, coeffs, p).sum())(points),
        lambda: torch.func.jvp(lambda p: pypace.pwpa(x, coeffs, p), (points,), (points,)),
    ]
    for ask in asks:
        with pytest.raises(RuntimeError, match="partition_points"):
            ask()
    with torch.no_grad():
        assert_close(pypace.pwpa(x, coeffs, points.requires_grad_()), reference(x, coeffs, points))


@pytest.mark.parametrize("needing", ["x", "coeffs", "out"])
def test_out_is_refused_under_autograd(device, needing):
    coeffs, points = arrays(device)
    given = {"x": values(5, device), "coeffs": coeffs, "out": torch.zeros(5).to(coeffs)}
    given[needing].requires_grad_()
    with pytest.raises(RuntimeError, match="out= does not support autograd"):
        pypace.pwpa(partition_points=points, **given)
    assert not given["out"].any()


def test_out_carries_the_tangent_in_forward_mode(device):
    forward_ad, t, x = torch.autograd.forward_ad, table(), values(5, device)
    with forward_ad.dual_level():
        dual, out = forward_ad.make_dual(x, torch.ones_like(x)), torch.empty_like(x)
        t(dual, out=out)
        assert_equal(forward_ad.unpack_dual(out).tangent, forward_ad.unpack_dual(t(dual)).tangent)


def test_changes_in_place_take_effect_on_the_next_call(device):
    (coeffs, points), x = arrays(device), values(9, device)
    coeffs.requires_grad_()
    for change in (lambda: coeffs.data.mul_(2), lambda: points.data.add_(0.5), lambda: None):
        for grad_mode in (torch.enable_grad, torch.no_grad):
            with grad_mode():
                assert_close(pypace.pwpa(x, coeffs, points), reference(x, coeffs, points))
        change()


@pytest.mark.parametrize("count", [9, 2**18])
def test_steps_that_repeat_give_their_own_gradients(device, count):
    coeffs, points = arrays(device)
    for seed in range(3):
        x = values(count, device, seed=seed)
        coeffs.mul_(-2)
        expected = gradients(lambda x, c: reference(x, c, points), x, coeffs)
        assert_close(gradients(lambda x, c: pypace.pwpa(x, c, points), x, coeffs), expected)
        assert_close(gradients(lambda x: pypace.pwpa(x, coeffs, points), x), expected[:2])
        assert_close(gradients(lambda c: pypace.pwpa(x, c, points), coeffs), expected[::2])  # noqa: B023


def test_a_change_before_the_backward_pass_is_noticed(device):
    (coeffs, points), x = arrays(device), values(9, device).requires_grad_()
    y = pypace.pwpa(x, coeffs, points)
    coeffs.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_the_backward_pass_keeps_only_inputs_alive(device):
    x = values(9, device).requires_grad_() * 1
    y = table()(x)
    loss, input_memory, result = y.sum(), weakref.ref(x.untyped_storage()), weakref.ref(y)
    del x, y
    gc.collect()
    assert result() is None
    assert input_memory() is not None
    loss.backward()
    assert input_memory() is None


def test_each_way_is_one_operator(device):
    (coeffs, points), x = arrays(device), values((4, 5), device).t().requires_grad_()
    weights = torch.ones((), dtype=x.dtype, device=device).expand(x.shape)
    for inputs, backward in [([x], "evaluate"), ([x, coeffs], "differentiate")]:
        coeffs.requires_grad_(len(inputs) == 2)
        with Recorder() as recorder:
            torch.autograd.grad(pypace.pwpa(x, coeffs, points), inputs, weights)
        assert recorder.names() == ["pypace::evaluate", f"pypace::{backward}"]


def test_deterministic_mode_repeats_the_coefficient_gradient(device):
    coeffs, points = arrays(device, torch.float32)
    x = values(300_000, device, torch.float32)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [gradients(lambda c: pypace.pwpa(x, c, points), coeffs)[1] for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_a_table_first_used_in_inference_mode_still_trains(device):
    t, x = table(), values(9, device)
    with torch.inference_mode():
        assert t(x).is_inference()
        with Recorder():
            assert t(x).is_inference()
    assert_close(gradients(t, x), gradients(lambda x: reference(x, *arrays(device)), x))


def test_autocast_keeps_the_dtype_of_x_and_the_precision_of_the_table(device):
    coeffs, points = arrays(device, torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        x = values(99, device, dtype)
        expected = gradients(lambda x, c: pypace.pwpa(x, c, points), x, coeffs)
        with torch.autocast(device, torch.bfloat16):
            results = gradients(lambda x, c: pypace.pwpa(x, c, points), x, coeffs)
        assert_equal(results[:2], expected[:2])
        assert_close(results[2], expected[2], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    t, x = table(), values(9, device).requires_grad_()
    checkpoint(lambda x: t(x.sin()), x, use_reentrant=reentrant).sum().backward()
    assert_equal(x.grad, torch.autograd.grad(t(x.sin()).sum(), x)[0])


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_be_watched_one_way_only(device, watched):
    from torch.utils.checkpoint import checkpoint

    t, x = table(), values(9, device).requires_grad_()
    with Recorder() if watched == "forward" else contextlib.nullcontext():
        y = checkpoint(lambda x: t(x.sin()).cos(), x, use_reentrant=False)
    with Recorder() if watched == "backward" else contextlib.nullcontext():
        y.sum().backward()
    assert_equal(x.grad, torch.autograd.grad(t(x.sin()).cos().sum(), x)[0])


def test_a_tangent_that_would_be_dropped_is_refused():
    forward_ad, (coeffs, points) = torch.autograd.forward_ad, arrays()
    with torch.inference_mode():
        points = points.clone()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(coeffs, coeffs)
        with pytest.raises(ValueError, match="coeffs has a tangent"):
            pypace.Table(dual, points)
        with pytest.raises(ValueError, match="coeffs has a tangent"):
            pypace.pwpa(np.ones(3), dual, points)
        assert pypace.Table(dual.detach(), points)(1.0) == table()(1.0)


def test_zero_gradients_without_memory_are_read_as_zeros(device):
    t, x = table(), values(9, device).requires_grad_()
    zeros = torch.autograd.grad(x.sgn().sum(), x)[0][3:]
    expected = t(torch.zeros(6).to(zeros))  # a call that can be repeated
    assert_equal(t(zeros), expected)
    assert pypace.Table(zeros, [0, 1])(5.0) == 0
