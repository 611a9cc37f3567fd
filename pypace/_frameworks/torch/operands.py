"""A table as an operator's arguments: tensors for its numbers, and its `Description` as text."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from pypace._arrays import Library, library_of
from pypace._arrays.torch import LIBRARY, dtype_name
from pypace._binding import CPU
from pypace._frameworks.torch import inductor
from pypace._frameworks.torch._private import (
    IS_BEFORE_2_11,
    fake_mode_of,
    is_transforming,
    unwatched,
)
from pypace._ops.operation import ArrayType
from pypace._runtime.compilers import not_traced
from pypace._runtime.frame import Frame, host_values
from pypace._runtime.plans import DeviceCopy, Plans, PlanTensors
from pypace._runtime.sources import Arrays, Source
from pypace._spec.description import from_text
from pypace._spec.dtypes import require_supported

# By address: the copy behind each plan tensor on a GPU, and the calls that have read it.
_lent: dict[int, tuple[DeviceCopy, dict[Hashable, Any]]] = {}
_NOT_LENT: tuple[None, dict[Hashable, Any]] = None, {}


class PlanTensor(Source):
    """A plan that has come through the dispatcher, as a uint8 tensor on x's device."""

    numbers: torch.Tensor | None = None
    """The table's flat numbers, if its call was fused. Its derivatives then are too."""

    def __init__(self, plan: torch.Tensor, settings: str) -> None:
        description = from_text(settings)
        self.plan, self.settings = plan, settings
        self.dtype, self.columns = description.dtype, description.columns

    @property
    def calls(self) -> dict[Hashable, Any]:  # type: ignore[override]
        return _lent.get(self.plan.data_ptr(), _NOT_LENT)[1]

    def key(self, library: Library) -> Hashable | None:
        plan = library.array_key(self.plan)
        return None if plan is None else (plan, self.settings)

    def bind(self, frame: Frame, dtype: str) -> Any:
        description, view = from_text(self.settings), LIBRARY.view(self.plan, "the plan")
        if description.plan_dtype != dtype:
            raise ValueError(
                f"x has dtype {frame.view.dtype}, but this program holds a Table prepared for "
                f"{description.plan_dtype}: trace it again"
            )
        expected = (description.plan_bytes(dtype),), (1,), "uint8", frame.device
        if (view.shape, view.strides, view.dtype, view.device) != expected:
            raise ValueError(f"the plan was not prepared for this table, {dtype} and x's device")
        copy = _lent.get(view.pointer, _NOT_LENT)[0]
        return description.new_struct(plan=copy.join(frame) if copy else view.pointer)


def source_of(table: Any, points: Any, origins: Any, settings: str) -> Source:
    """The inverse of `operands_of`."""
    if points is None:
        return PlanTensor(table, settings)
    return Arrays((table, points, origins), settings)


def operands_of(source: Source, x: torch.Tensor, dtype: str) -> list[Any]:
    """The coefficients, points, origins and settings; or a plan, None, None and the settings."""
    if isinstance(source, Plans):
        settings = _attribute(source, f"settings_{require_supported(dtype, 'x')}")
        return [_plan_beside(x, source, dtype), None, None, settings]
    if isinstance(source, PlanTensor):
        return [source.plan, None, None, source.settings]
    is_traced = torch.compiler.is_dynamo_compiling()
    return [*source.arrays, _as_traced(source.settings) if is_traced else source.settings]


def may_be_fused(source: Source) -> bool:
    """Whether a call belongs to a graph of torch.compile, or to the backward pass of one."""
    if IS_BEFORE_2_11 or is_transforming() or _is_exporting():
        return False  # Before that version, Inductor's FMA lost subnormal numbers.
    if torch.compiler.is_dynamo_compiling():
        return True
    if isinstance(source, PlanTensor):
        return source.numbers is not None
    return bool(source.arrays) and from_text(source.settings).traced


@not_traced
def _is_exporting() -> bool:
    """In PyTorch 2.11 `is_exporting` is always true if Dynamo traces it, so it must not."""
    return torch.compiler.is_exporting()


def flat_numbers_of(source: Source, x: torch.Tensor, dtype: str) -> Any:
    """The numbers that Inductor needs in order to fuse a `Table`. None if it should not."""
    if isinstance(source, Plans):
        return _attribute(source, f"numbers_{dtype}_{x.device.type}_{x.device.index}")
    return source.numbers if isinstance(source, PlanTensor) else None


@not_traced
def _as_traced(settings: str) -> str:
    return from_text(settings)._replace(traced=True).to_text()


def _attribute(plans: Plans, name: str) -> Any:
    """See `_make_attribute`. To a compiled graph, a tensor read here is an input like any other."""
    plans.tensors.fill(name)
    return getattr(plans.tensors, name)


def _plan_beside(x: torch.Tensor, plans: Plans, dtype: str) -> Any:
    device = x.device
    name = f"plan_{dtype}_{device.type}_{device.index}"
    if torch.compiler.is_dynamo_compiling() or not (fake_mode := fake_mode_of(x)):
        return _attribute(plans, name)
    has_no_such_gpu = x.is_cuda and not torch.cuda.is_available()
    plan = _attribute(plans, f"plan_{dtype}_cpu_None" if has_no_such_gpu else name)
    if has_no_such_gpu or not fake_mode.allow_non_fake_inputs:
        with fake_mode:  # This is how torch.tensor brings in a constant.
            return torch.ops.aten.lift_fresh(plan).to(device)
    return plan


def _make_attribute(plans: Plans, name: str) -> Any:
    """The value of `settings_DTYPE`, `plan_DTYPE_DEVICE_INDEX` or likewise `numbers_...`."""
    what, *details = name.split("_")
    if what == "settings":
        return plans.description._replace(points_dtype="float32", plan_dtype=details[0]).to_text()
    if what not in ("plan", "numbers"):
        raise AttributeError(name)
    dtype, kind, index = details
    with unwatched():
        if what == "numbers":
            if not inductor.is_quicker(plans.description, dtype, kind):
                return None
            numbers = inductor.flat_numbers(plans.definition, dtype)
            return torch.tensor(numbers, device=kind if kind == "cpu" else f"{kind}:{index}")
        if kind == "cuda":
            copy = plans.on_device(Frame(torch.empty(0, device=f"cuda:{index}")), dtype)
            # The copy may date from inference mode, and autograd could then not save it.
            owner: Any = copy.view.owner
            plan = torch.empty(0, dtype=torch.uint8, device=owner.device)
            plan.set_(owner.untyped_storage(), owner.storage_offset(), owner.shape, (1,))
            _lent[plan.data_ptr()] = copy, {}
            weakref.finalize(plan, _lent.pop, plan.data_ptr(), None)
            return plan
        if kind not in ("cpu", "meta"):
            raise ValueError(f"x is on the {kind} device; expected cpu or cuda")
        plan = torch.empty(plans.description.plan_bytes(dtype), dtype=torch.uint8, device=kind)
        if kind == "cpu":
            plan.copy_(torch.frombuffer(bytearray(plans.on_host(dtype)), dtype=torch.uint8))
        return plan


PlanTensors.make = _make_attribute


def columns_of(source: Source) -> int | None:
    if not source.arrays:
        return source.columns
    return source.arrays[0].shape[2] if source.arrays[0].ndim > 2 else None


def type_of(tensor: Any) -> ArrayType | None:
    if tensor is None:
        return None
    return ArrayType(tensor.shape, dtype_name(tensor.dtype), tensor.device)


def as_tensor(value: Any, name: str) -> Any:
    """A tensor or None as it is. Other arrays are copied, as autograd cannot see them change."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    if torch.compiler.is_dynamo_compiling():
        if isinstance(value, (list, tuple, float)):
            return torch.tensor(value, dtype=torch.float64)
        tensor = torch.as_tensor(value)
        return tensor if tensor.is_floating_point() else tensor.double()
    library = library_of(value)
    if library.view(library.adopt(value, name), name).device != CPU:
        # CuPy's own copy gets rid of negative strides, which PyTorch cannot hold.
        return torch.from_dlpack(value.copy() if library.name == "cupy" else value).clone()  # type: ignore[attr-defined]
    values, dtype = host_values(value, name)
    return torch.tensor(values.copy(), dtype=getattr(torch, dtype), device="cpu")
