"""Tables for the PyTorch tests, and the same functions from PyTorch's own operators."""

import numpy as np
import pytest

import pypace

torch = pytest.importorskip("torch")

POINTS = [-4.0, -1.0, 0.25, 1.5, 4.0]


def arrays(device="cpu", dtype=None, seed=0, degree=3):
    """(coeffs, points) of four unrelated pieces."""
    dtype = dtype or torch.float64
    coeffs = np.random.default_rng(seed).normal(size=(len(POINTS) - 1, degree + 1))
    return (torch.tensor(values, dtype=dtype, device=device) for values in (coeffs, POINTS))


def table(seed=0, dtype=None, **options):
    return pypace.Table(*arrays(seed=seed, dtype=dtype), **options)


def values(shape, device="cpu", dtype=None, seed=1):
    data = np.random.default_rng(seed).normal(0, 2, shape)
    return torch.tensor(data, dtype=dtype or torch.float64, device=device)


def reference(x, coeffs, points):
    piece = (x.unsqueeze(-1) >= points[1:-1]).sum(-1)
    y = torch.zeros_like(x)
    for column in coeffs.unbind(1):
        chosen = piece.unsqueeze(-1) == torch.arange(len(column), device=x.device)
        y = y * x + (chosen * column).sum(-1)
    return y


def gradients(function, *inputs):
    """The result, then the gradient of a fixed weighted sum of it for each input."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, values(y.shape, y.device, y.dtype, seed=9))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Lists the operators that are called, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))

    def names(self):
        return [operator.name() for operator, _ in self.calls if not operator.is_view]


def check_operators(function, *inputs):
    """Runs `opcheck` on our calls in the forward and backward passes, and returns their names."""
    with Recorder() as recorder:
        gradients(function, *inputs)
    ours = [call for call in recorder.calls if call[0].namespace == "pypace"]
    for operator, args in ours:
        leaves = [
            arg.detach().requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg
            for arg in args
        ]
        torch.library.opcheck(operator, tuple(leaves))
    return {operator.name() for operator, _ in ours}
