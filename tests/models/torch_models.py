"""Small models and settings for the tests of `approximate` and `sweep`."""

import math

import pytest

from torch_cases import torch, values

COARSE, FINE = {"pieces": 4, "degree": 1}, {"pieces": 32, "degree": 3}
NONE = {"activation": 0, "softmax": 0, "norm": 0}
needs_modes_in_graphs = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="its compiler cannot follow a function mode"
)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class HandGELU(torch.nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def data(shape=(2, 4, 6), device="cpu", seed=1):
    return values(shape, device, torch.float32, seed)


class HandNorm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.linspace(0.5, 1.5, width)), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, True) + self.eps).rsqrt()).to(x.dtype)
