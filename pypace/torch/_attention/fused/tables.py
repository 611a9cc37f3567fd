"""An exp and a reciprocal table as the Triton functions that the kernels call."""

from __future__ import annotations

import functools
from typing import Any

from pypace._inline.nodes import argument
from pypace._inline.numbers import MAX_COEFFS, numbers_of
from pypace._inline.roles import exp_role, scaled_role
from pypace._inline.triton import jit, statements
from pypace._spec.definition import Definition
from pypace._spec.subnormals import keeping_subnormals
from pypace.torch._attention.fused.quick_exp import QUICK_FORMS, Form


@functools.lru_cache(maxsize=64)
@keeping_subnormals()
def exp_function(definition: Definition) -> Any:
    """`f(gap, factor)`: softmax's exp at `gap * factor`, and its slope. None if it is too large."""
    gap, factor = argument("gap", "float32"), argument("factor", "float32")
    for attempt in QUICK_FORMS:
        if form := attempt(definition, gap, factor):
            return _function("gap, factor", form)
    if definition.coeffs.size > MAX_COEFFS:
        return None
    results = [exp_role(definition, gap * factor, order) for order in (0, 1)]
    return _function("gap, factor", Form(results, numbers_of(definition, "float32")))


@functools.lru_cache(maxsize=64)
def reciprocal_function(definition: Definition) -> Any:
    """`f(total)`: softmax's reciprocal, and its slope. None if the table is too large."""
    if definition.coeffs.size > MAX_COEFFS:
        return None
    total = argument("total", "float32")
    results = [scaled_role(definition, "reciprocal", total, order) for order in (0, 1)]
    return _function("total", Form(results, numbers_of(definition, "float32")))


def _function(parameters: str, form: Form) -> Any:
    lines, names = statements(*form)
    return jit(parameters, f"{lines}return {', '.join(names)}")
