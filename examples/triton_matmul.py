"""Fuses a table into a matrix product, in Triton. Without a GPU it runs in the interpreter."""

import os

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import pypace  # noqa: E402
import pypace.triton  # noqa: E402

TILE = 64


@triton.jit
def linear(x, w, y, K: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr, activation: tl.constexpr):
    """y = activation(x @ w), for contiguous matrices whose sizes are multiples of the tile's."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        inner = start + tl.arange(0, TILE)
        left = tl.load(x + rows * K + inner[None, :])
        right = tl.load(w + inner[:, None] * N + columns)
        total = tl.dot(left, right, total)
    tl.store(y + rows * N + columns, activation(total))


gelu = pypace.fit("gelu", pieces=8, degree=2)

m, k, n = 128, 256, 192
x = torch.randn(m, k, dtype=torch.float16, device=device)
w = torch.randn(k, n, dtype=torch.float16, device=device) / k**0.5
y = torch.empty(m, n, dtype=torch.float16, device=device)
linear[m // TILE, n // TILE](x, w, y, k, n, TILE, pypace.triton.function(gelu))

torch.testing.assert_close(y, gelu(x.float() @ w.float()).half(), rtol=2e-3, atol=4e-3)
print(y[0, :4].tolist())
