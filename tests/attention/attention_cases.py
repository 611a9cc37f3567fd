"""What attention must give, spelled out in float64, and inputs for it."""

import functools
import math

import torch

import pypace


@functools.cache
def fitted(pieces=2, degree=1, **options):
    """Coarse by default, so that a result with the exact exp would be far off."""
    names = ("exp", "reciprocal")
    return {name: pypace.fit(name, pieces=pieces, degree=degree, **options) for name in names}


def reference(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, **tables):
    q, k, v = q.double(), k.double(), v.double()
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return pypace.softmax(scores.masked_fill(blind, 0), **tables).masked_fill(blind, 0) @ v


def tensors(*shapes, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def with_gradients(function, *inputs):
    """The result, then its gradient for each floating input."""
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    result = function(*inputs)
    (grad,) = tensors(result.shape, dtype=torch.bfloat16, device=result.device)
    wanted = [t for t in inputs if t.requires_grad]
    return result.detach(), *torch.autograd.grad(result, wanted, grad.to(result.dtype))


def boolean_mask(*shape):
    """Its second row sees no key."""
    mask = tensors(shape)[0] > -0.5
    mask[..., 1:2, :] = False
    return mask


def additive_mask(*shape):
    return tensors(shape)[0].masked_fill(~boolean_mask(*shape), -math.inf)
