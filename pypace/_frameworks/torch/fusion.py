"""Lets torch.compile fuse a small table with its neighbours.

Dynamo records an evaluation as `evaluate_compiled`. When that is traced further, it becomes
`evaluate_inline` if fusing is quicker, and else `evaluate`. Inductor turns `evaluate_inline` into
the table's expression, and every other back end runs it as `evaluate`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pypace._arrays.torch import dtype_name
from pypace._frameworks.torch import inductor
from pypace._frameworks.torch._private import fake_mode_of
from pypace._frameworks.torch.elementwise import evaluate
from pypace._frameworks.torch.operands import PlanTensor, type_of
from pypace._spec.description import from_text

_LIBRARY: Any = torch.library.Library("pypace", "FRAGMENT")  # type: ignore[no-untyped-call]
_ARGUMENTS = (
    "Tensor x, Tensor? gate, Tensor table, Tensor? points, Tensor? origins, str settings, "
    "int order, str? role, Tensor? numbers"
)


def _choose(*arguments: Any) -> Tensor:
    """`numbers` are a small `Table`'s, as `inductor.flat_numbers` gives them."""
    x, _, table, points, origins, settings, _, role, numbers = arguments
    description, arrays = from_text(settings), (table, points, origins)
    # Only a range-reduced reciprocal or rsqrt plays its role in a row operation as it is.
    modes = description.modes
    is_plain = role in (None, "activation") or (
        role == modes.reduction != "exp" and not modes.arithmetic.is_hardware
    )
    can_fuse = is_plain and fake_mode_of(x)
    if can_fuse and points is not None and _are_fixed_beside(x, arrays):
        description = description.of_arrays(type_of(table), type_of(points))
        if inductor.is_quicker(description, dtype_name(x.dtype), x.device.type):
            numbers = inductor.traced_flat_numbers(description, x, arrays)
    if can_fuse and numbers is not None and inductor.register(_inline, evaluate.overload):
        return _inline(*arguments[:-1], numbers, description.to_text())  # type: ignore[no-any-return]
    return evaluate.overload(*arguments[:-1])  # type: ignore[no-any-return]


def _are_fixed_beside(x: Tensor, tensors: tuple[Any, ...]) -> bool:
    """Whether the tensors are on x's device, with sizes that are no symbols."""
    given = [tensor for tensor in tensors if tensor is not None]
    return all(t.device == x.device and all(type(n) is int for n in t.shape) for t in given)


def _as_operator(*arguments: Any) -> Any:
    return evaluate.overload(*arguments[:-2])


def _record(*arguments: Any) -> Any:
    call = evaluate.unpack(arguments)
    if isinstance(source := call.tables[0], PlanTensor):
        source.numbers = arguments[-2]
    return evaluate.record_call(_inline, call, arguments)


_LIBRARY.define(f"evaluate_compiled({_ARGUMENTS}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_LIBRARY.impl("evaluate_compiled", _choose, "CompositeImplicitAutograd")

_LIBRARY.define(f"evaluate_inline({_ARGUMENTS}, str description) -> Tensor")
_inline = torch.ops.pypace.evaluate_inline.default
for _key in ("CPU", "CUDA"):
    _LIBRARY.impl(_inline, _as_operator, _key)
_LIBRARY.impl(_inline, _record, "Autograd")
torch.library.register_fake(_inline, _as_operator, lib=_LIBRARY)
