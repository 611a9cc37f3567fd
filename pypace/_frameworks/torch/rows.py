"""Softmax and the norms: one kernel for the value, and the tables' derivatives for gradients.

The rules recompute what they need from the inputs, with differentiable operations. So they hold to
any order, and are exactly those of the approximation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch.elementwise import evaluate, total
from pypace._frameworks.torch.operands import plan_source, read_settings
from pypace._frameworks.torch.operator import Operator, batch_first
from pypace._runtime import launch
from pypace._spec.dtypes import arithmetic_dtype


class Step:
    """A table as the rules use it. A hardware table's plan is that of its `widened` twin."""

    def __init__(self, plan: torch.Tensor, settings: str) -> None:
        self.plan, self.settings = plan, settings

    @property
    def dtype(self) -> str:
        return plan_source(self.plan, self.settings).description.dtype

    def __call__(self, x: torch.Tensor, order: int = 0) -> torch.Tensor:
        argument, settings = x, self.settings
        if read_settings(settings).modes.arithmetic.is_hardware:
            rounded = x.detach().to(getattr(torch, self.dtype))
            argument, settings = rounded + (x - x.detach()).float(), f"{settings} dtype=float32"
        result: torch.Tensor = evaluate(argument, None, self.plan, None, None, settings, order)
        return result.to(x.dtype)


def _in_arithmetic_dtype(x: torch.Tensor, *steps: Step) -> torch.Tensor:
    dtype = arithmetic_dtype(dtype_name(x.dtype), *(step.dtype for step in steps))
    return x.to(getattr(torch, dtype))


class _SoftmaxParts:
    """y = weights * scale, where weights = exp(x - max) and scale = reciprocal(sum of weights).

    An approximate exp does not cancel the maximum, so that has its share of the gradient.
    """

    def __init__(self, args: Sequence[Any]) -> None:
        x, _, _, exp_plan, reciprocal_plan, exp_settings, reciprocal_settings, self.axis = args
        exp, reciprocal = Step(exp_plan, exp_settings), Step(reciprocal_plan, reciprocal_settings)
        x = _in_arithmetic_dtype(x, exp, reciprocal)
        differences = x - x.amax(self.axis, keepdim=True)
        self.is_greatest = differences == 0
        masked = differences < read_settings(exp_settings).cutoff
        differences = torch.where(masked, 0, differences)
        self.weights = torch.where(masked, 0, exp(differences))
        self.slopes = torch.where(masked, 0, exp(differences, 1))
        sums = self.sum(self.weights)
        self.scale, self.scale_slope = reciprocal(sums), reciprocal(sums, 1)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.sum(self.axis, keepdim=True)

    def at_greatest(self, values: torch.Tensor) -> torch.Tensor:
        """The values where x is greatest, shared among ties, and 0 elsewhere."""
        return torch.where(self.is_greatest, values / self.sum(self.is_greatest), 0)


class Softmax(Operator):
    """`axis` is negative."""

    schema = (
        "softmax(Tensor x, Tensor exp, Tensor reciprocal, Tensor exp_step, Tensor reciprocal_step, "
        "str exp_settings, str reciprocal_settings, int axis) -> Tensor"
    )
    tensor_count = 5

    def launch(self, *args: Any) -> Any:
        x, exp, reciprocal, _, _, exp_settings, reciprocal_settings, axis = args
        tables = plan_source(exp, exp_settings), plan_source(reciprocal, reciprocal_settings)
        return launch.softmax(*tables, x, axis)

    def fake(self, *args: Any) -> Any:
        return torch.empty_like(args[0])

    def backward(self, args: Sequence[Any], wanted: Sequence[bool], grad: Any) -> Sequence[Any]:
        if grad.numel() == 0:
            return (grad,)
        p = _SoftmaxParts(args)
        of_weights = grad * p.scale + p.sum(grad * p.weights) * p.scale_slope
        of_differences = of_weights * p.slopes
        return ((of_differences - p.at_greatest(p.sum(of_differences))).to(grad.dtype),)

    def tangent(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        if args[0].numel() == 0:
            return tangents[0].clone()
        p = _SoftmaxParts(args)
        of_x = tangents[0].to(p.weights.dtype)
        of_weights = (of_x - p.sum(p.at_greatest(of_x))) * p.slopes
        of_scale = p.sum(of_weights) * p.scale_slope
        return (of_weights * p.scale + p.weights * of_scale).to(args[0].dtype)

    def batched(self, size: int, args: Sequence[Any], dims: Sequence[int | None]) -> Any:
        return self(batch_first(args[0], dims[0], size), *args[1:])


class _NormParts:
    """Before its weight and bias, y = deviations * scale, where scale = rsqrt(variance + eps)."""

    def __init__(self, args: Sequence[Any]) -> None:
        x, _, _, _, plan, settings, eps, self.centred = args
        rsqrt = Step(plan, settings)
        x = _in_arithmetic_dtype(x, rsqrt)
        # The first mean takes out a large offset, which would spoil the second.
        self.deviations = self.centre(self.centre(x))
        variance = self.deviations.square().mean(-1, keepdim=True) + eps
        self.scale, self.scale_slope = rsqrt(variance), rsqrt(variance, 1)

    def centre(self, values: torch.Tensor) -> torch.Tensor:
        return values - values.mean(-1, keepdim=True) if self.centred else values

    def normalized(self) -> torch.Tensor:
        return self.deviations * self.scale

    def times_jacobian(self, values: torch.Tensor) -> torch.Tensor:
        """It is symmetric, so this serves both modes."""
        values = self.centre(values.to(self.scale.dtype))
        of_variance = 2 * (values * self.deviations).mean(-1, keepdim=True)
        return values * self.scale + self.deviations * (of_variance * self.scale_slope)


class Normalize(Operator):
    """Layer normalisation if centred, else RMS normalisation."""

    schema = (
        "normalize(Tensor x, Tensor? weight, Tensor? bias, Tensor rsqrt, Tensor rsqrt_step, "
        "str settings, float eps, bool centred) -> Tensor"
    )
    tensor_count = 5

    def launch(self, *args: Any) -> Any:
        x, weight, bias, rsqrt, _, settings, eps, centred = args
        return launch.normalize(plan_source(rsqrt, settings), x, weight, bias, eps, centred)

    def fake(self, *args: Any) -> Any:
        x, weight, bias = args[:3]
        for name, vector in (("weight", weight), ("bias", bias)):
            if vector is not None and vector.shape != x.shape[-1:]:
                raise ValueError(
                    f"{name} has shape {tuple(vector.shape)}; expected {tuple(x.shape[-1:])}"
                )
        return torch.empty_like(x)

    def backward(self, args: Sequence[Any], wanted: Sequence[bool], grad: Any) -> Sequence[Any]:
        x, weight, bias = args[:3]
        p = _NormParts(args)
        grad = grad.to(p.scale.dtype)
        grad_x = grad_weight = grad_bias = None
        if wanted[0]:
            grad_x = p.times_jacobian(grad if weight is None else grad * weight).to(x.dtype)
        if wanted[1]:
            grad_weight = (grad * p.normalized()).sum_to_size(weight.shape).to(weight.dtype)
        if wanted[2]:
            grad_bias = grad.sum_to_size(bias.shape).to(bias.dtype)
        return grad_x, grad_weight, grad_bias

    def tangent(self, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, weight), (of_x, of_weight, of_bias) = args[:2], tangents[:3]
        p, terms = _NormParts(args), []
        if of_x is not None:
            terms.append(p.times_jacobian(of_x) * (1 if weight is None else weight))
        if of_weight is not None:
            terms.append(p.normalized() * of_weight)
        if of_bias is not None:
            terms.append(torch.zeros_like(x) + of_bias)
        return total(terms).to(x.dtype)

    def batched(self, size: int, args: Sequence[Any], dims: Sequence[int | None]) -> Any:
        if any(dim is not None for dim in dims[1:]):
            return super().batched(size, args, dims)
        return self(batch_first(args[0], dims[0], size), *args[1:])


softmax, normalize = Softmax(), Normalize()
