"""The derivatives of vector values.

Vector values are a column for each index along a new axis of x. So their rules are those of
`channels` on x expanded along that axis, and only a first gradient has kernels of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypace import _ops
from pypace._frameworks.torch.autograd import Call
from pypace._frameworks.torch.elementwise import channels, refuse_gradients
from pypace._frameworks.torch.operands import columns_of
from pypace._frameworks.torch.operator import Operator
from pypace._ops import Operation, Options


class _OnExpandedX(Operator):
    """`twin`, at an order that is `extra_order` higher, does this operator's work but for sums."""

    def __init__(self, operation: Operation, twin: Operator, extra_order: int = 0) -> None:
        super().__init__(operation)
        self._twin, self._extra_order = twin, extra_order
        self._sums_x = operation.results[0] == "x"

    def _expanded(self, call: Call, like_x: Any) -> Any:
        if like_x is None:
            return None
        return like_x.unsqueeze(-1).expand(*like_x.shape, columns_of(call.tables[0]))

    def _twin_call(self, call: Call) -> Call:
        arrays = self._expanded(call, call.arrays[0]), call.arrays[1]
        return Call(call.tables, arrays, Options(call.options.order + self._extra_order))

    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        first = self._expanded(call, grads[0]) if self._sums_x else grads[0]
        grad_x, *rest = self._twin.backward(self._twin_call(call), wanted, first, *grads[1:])
        return None if grad_x is None else grad_x.sum(-1), *rest

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Any:
        expanded = self._expanded(call, tangents[0]), *tangents[1:]
        result = self._twin.tangent(self._twin_call(call), expanded)
        if not self._sums_x:
            return result
        return result.sum(-1) if torch.is_tensor(result) else (result[0].sum(-1), result[1])


class _EvaluateValues(_OnExpandedX):
    def backward(self, call: Call, wanted: Sequence[bool], *grads: Any) -> Sequence[Any]:
        refuse_gradients(wanted[3], wanted[4])
        arguments = call.tables, (call.arrays[0], grads[0]), call.options
        if wanted[0] and wanted[2]:
            grad_x, grad_coeffs = _differentiate(*arguments)
            return grad_x, None, grad_coeffs
        return (_sum_slopes(*arguments),) if wanted[0] else (None, None, _sum_terms(*arguments))


_EvaluateValues(_ops.VALUES.evaluate, channels.evaluate)
_sum_slopes = _OnExpandedX(_ops.SUM_SLOPES, channels.evaluate, extra_order=1)
_sum_terms = _OnExpandedX(_ops.VALUES.sum_terms, channels.sum_terms)
_differentiate = _OnExpandedX(_ops.VALUES.differentiate, channels.differentiate)
