"""Evaluates a piecewise polynomial with PyTorch, on the GPU if there is one."""

import torch

import pypace

device = "cuda" if torch.cuda.is_available() else "cpu"

# Hardswish, exactly: 0, then x (x + 3) / 6, then x. A row is a piece, highest power first.
coeffs = torch.tensor([[0, 0, 0], [1 / 6, 1 / 2, 0], [0, 1, 0]], device=device)
points = torch.tensor([-torch.inf, -3, 3, torch.inf], device=device)

x = 2 * torch.randn(1024, 1024, device=device)
y = pypace.pwpa(x, coeffs, points)
torch.testing.assert_close(y, torch.nn.functional.hardswish(x))

# Views are read in place, and 16-bit input is computed in float32 and rounded once.
hardswish = pypace.Table(coeffs, points)
values, gate = x.bfloat16().chunk(2, dim=1)
assert torch.equal(hardswish(values, gate=gate), hardswish(values) * gate)
print(hardswish(torch.tensor([-4, -1.5, 1.5, 4], device=device)))
