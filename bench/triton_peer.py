# mypy: ignore-errors
"""A binary search and Horner's rule in one Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _kernel(
    x_ptr,
    y_ptr,
    coeffs_ptr,
    points_ptr,
    count,
    pieces,
    STEPS: tl.constexpr,
    DEGREE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(coeffs_ptr.dtype.element_ty)
    piece = tl.zeros([BLOCK], dtype=tl.int32)
    for step in tl.static_range(STEPS):
        candidate = tl.minimum(piece + (1 << (STEPS - 1 - step)), pieces - 1)
        piece = tl.where(tl.load(points_ptr + candidate) <= x, candidate, piece)
    row = coeffs_ptr + piece * (DEGREE + 1)
    y = tl.load(row)
    for k in tl.static_range(1, DEGREE + 1):
        y = y * x + tl.load(row + k)
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=inside)


def evaluate(x: torch.Tensor, coeffs: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    y, (pieces, terms) = torch.empty_like(x), coeffs.shape
    steps, grid = (pieces - 1).bit_length(), (triton.cdiv(x.numel(), BLOCK),)
    _kernel[grid](x, y, coeffs, points, x.numel(), pieces, steps, terms - 1, BLOCK)
    return y
