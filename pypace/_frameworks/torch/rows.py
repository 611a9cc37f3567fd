"""The derivatives of softmax and the norms, which are exactly those of the approximation.

These rules recompute what they need from the inputs with differentiable operations, so they hold
to any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypace import _ops
from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch.autograd import Call
from pypace._frameworks.torch.elementwise import evaluate, total
from pypace._frameworks.torch.operator import Operator
from pypace._ops import Operation, Options
from pypace._runtime.sources import Source


def _value_and_slope(table: Source, role: str, x: torch.Tensor) -> list[torch.Tensor]:
    return [evaluate((table,), (x, None), Options(order, role)) for order in (0, 1)]


def _wide_x(operation: Operation, call: Call) -> Any:
    """The call's x in the dtype that the operation computes in."""
    x = call.arrays[0]
    return x.to(getattr(torch, operation.plan_dtype(dtype_name(x.dtype), call.tables)))


class _SoftmaxParts:
    """y = weights * scale, where weights = exp(x - max) and scale = reciprocal(sum of weights).

    An approximate exp does not cancel the maximum, so that has its share of the gradient.
    """

    def __init__(self, call: Call) -> None:
        x, self.axis, (exp, reciprocal) = _wide_x(_ops.SOFTMAX, call), call.options.axis, call[0]
        differences = x - x.amax(self.axis, keepdim=True)
        self.is_greatest = differences == 0
        self.weights, self.slopes = _value_and_slope(exp, "exp", differences)
        sums = self.sum(self.weights)
        self.scale, self.scale_slope = _value_and_slope(reciprocal, "reciprocal", sums)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.sum(self.axis, keepdim=True)

    def at_greatest(self, values: torch.Tensor) -> torch.Tensor:
        """The values where x is greatest, shared among ties, and 0 elsewhere."""
        return torch.where(self.is_greatest, values / self.sum(self.is_greatest), 0)


class Softmax(Operator):
    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        (grad,) = grads
        if grad.numel() == 0:
            return (grad,)
        p = _SoftmaxParts(call)
        of_weights = grad * p.scale + p.sum(grad * p.weights) * p.scale_slope
        of_differences = of_weights * p.slopes
        return ((of_differences - p.at_greatest(p.sum(of_differences))).to(grad.dtype),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        if tangents[0].numel() == 0:
            return tangents[0].clone()
        p = _SoftmaxParts(call)
        of_x = tangents[0].to(p.weights.dtype)
        of_weights = (of_x - p.sum(p.at_greatest(of_x))) * p.slopes
        of_scale = p.sum(of_weights) * p.scale_slope
        return (of_weights * p.scale + p.weights * of_scale).to(call.arrays[0].dtype)


class _NormParts:
    """Before its weight and bias, y = deviations * scale, where scale = rsqrt(variance + eps)."""

    def __init__(self, operation: Operation, call: Call) -> None:
        self.is_centred = operation is _ops.LAYER_NORM
        # The first mean takes out a large offset, which would spoil the second.
        self.deviations = self.centre(self.centre(_wide_x(operation, call)))
        variance = self.deviations.square().mean(-1, keepdim=True) + call.options.eps
        self.scale, self.scale_slope = _value_and_slope(call.tables[0], "rsqrt", variance)

    def centre(self, values: torch.Tensor) -> torch.Tensor:
        return values - values.mean(-1, keepdim=True) if self.is_centred else values

    def normalized(self) -> torch.Tensor:
        return self.deviations * self.scale

    def times_jacobian(self, values: torch.Tensor) -> torch.Tensor:
        """The Jacobian is symmetric, so this serves both forward and reverse mode."""
        values = self.centre(values.to(self.scale.dtype))
        of_variance = 2 * (values * self.deviations).mean(-1, keepdim=True)
        return values * self.scale + self.deviations * (of_variance * self.scale_slope)


class Norm(Operator):
    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        x, weight, bias = call.arrays[0], call.arrays[1], call.arrays[-1]  # RMS norm has no bias.
        p = _NormParts(self.operation, call)
        grad = grads[0].to(p.scale.dtype)
        grad_x = grad_weight = grad_bias = None
        if wanted[0]:
            grad_x = p.times_jacobian(grad if weight is None else grad * weight).to(x.dtype)
        if wanted[1]:
            grad_weight = (grad * p.normalized()).sum_to_size(weight.shape).to(weight.dtype)
        if wanted[2]:
            grad_bias = grad.sum_to_size(bias.shape).to(bias.dtype)
        return grad_x, grad_weight, grad_bias

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        (x, weight), (of_x, of_weight, of_bias) = call.arrays[:2], tangents[:3]
        p, terms = _NormParts(self.operation, call), []
        if of_x is not None:
            terms.append(p.times_jacobian(of_x) * (1 if weight is None else weight))
        if of_weight is not None:
            terms.append(p.normalized() * of_weight)
        if of_bias is not None:
            terms.append(torch.zeros_like(x) + of_bias)
        return total(terms).to(x.dtype)


softmax, layer_norm, rms_norm = Softmax(_ops.SOFTMAX), Norm(_ops.LAYER_NORM), Norm(_ops.RMS_NORM)
