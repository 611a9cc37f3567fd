"""A table as the arguments of an operator: tensors, and a line of text for everything else."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pypace._arrays import library_of
from pypace._arrays.torch import dtype_name
from pypace._binding import CPU, lib, text
from pypace._dtypes import require_supported
from pypace._form import Form, Modes
from pypace._plans import Plans, PlanTensors, not_traced
from pypace._site import Site, host_values
from pypace._sources import Arrays, PlanArray, Source

_C: Any = torch._C
_VERSION = text(lib.pace_version())


class Operands(NamedTuple):
    """`table` holds the coefficients; or else a plan, and then there are no points or origins."""

    table: Any
    points: Any
    origins: Any
    settings: str


class Settings(NamedTuple):
    """What the text says. It is made of words such as `outside=clamp` and `soa`."""

    modes: Modes
    plan_form: Form | None
    soa: bool
    linear_scan: bool
    round_input: bool
    """Whether a hardware table takes x of any dtype, as it does in the row operations."""


@not_traced
def describe_modes(*modes: Any) -> str:
    """The words for the fields of a `Modes`."""
    fields = zip(Modes._fields, modes, Modes(), strict=True)
    return " ".join(f"{name}={value}" for name, value, default in fields if value != default)


@functools.lru_cache(maxsize=1024)
def read_settings(settings: str) -> Settings:
    words = dict(word.partition("=")[::2] for word in settings.split())
    given: dict[str, Any] = {name: words[name] for name in Modes._fields if name in words}
    modes = Modes(**{k: float(v) if k.startswith("eps") else v for k, v in given.items()})
    form = None
    if "plan" in words:
        if words["plan"] != _VERSION:
            raise ValueError(
                f"this program holds a table prepared by pypace {words['plan']}, which "
                f"{_VERSION} cannot read: export it again"
            )
        form = Form(int(words["pieces"]), int(words["degree"]), words["dtype"], modes)
    return Settings(modes, form, *(flag in words for flag in Settings._fields[2:]))


def plan_source(plan: torch.Tensor, settings: str) -> PlanArray:
    form = read_settings(settings).plan_form
    if form is None:
        raise ValueError("the table has no partition points, and is not a plan")
    return PlanArray(plan, form)


def source_of(table: Any, points: Any, origins: Any, settings: str) -> Source:
    if points is None:
        return plan_source(table, settings)
    parsed = read_settings(settings)
    return Arrays(table, points, not parsed.soa, origins, parsed.modes)


def operands_of(source: Source, x: torch.Tensor) -> Operands:
    if isinstance(source, Arrays):
        settings = describe_modes(*source.modes) + ("" if source.aos else " soa")
        coeffs = as_tensor(source.coeffs, "coeffs")
        points = as_tensor(source.points, "partition_points")
        return Operands(coeffs, points, as_tensor(source.origins, "origins"), settings)
    assert isinstance(source, Plans)
    return plan_operands(source, require_supported(dtype_name(x.dtype), "x"), x)


def plan_operands(plans: Plans, dtype: str, x: torch.Tensor) -> Operands:
    """The plan for this dtype on x's device. To a compiled graph it is an input like any other."""
    name = f"{dtype}_{x.device.type}_{x.device.index}"
    if torch.compiler.is_dynamo_compiling():
        plans.tensors.fill(name)
        plans.tensors.fill("settings")
        return Operands(getattr(plans.tensors, name), None, None, plans.tensors.settings)

    fake_mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) or getattr(x, "fake_mode", 0)
    if not fake_mode:
        plan = getattr(plans.tensors, name)
    elif x.is_cuda and not torch.cuda.is_available():
        plan = fake_mode.from_tensor(getattr(plans.tensors, f"{dtype}_cpu_None")).to(x.device)
    else:
        plan = getattr(plans.tensors, name)
        if not fake_mode.allow_non_fake_inputs:
            with fake_mode:
                plan = torch.ops.aten.lift_fresh(plan)  # how torch.tensor brings in a constant
    return Operands(plan, None, None, plans.tensors.settings)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Tensors made here are real and ordinary, whatever traces or transforms the caller."""
    nothing = _C.DispatchKeySet(_C.DispatchKey.Undefined)
    defaults = nothing | _C.DispatchKeySet(_C.DispatchKey.BackendSelect)
    with (
        torch.inference_mode(False),
        _C.DisableTorchFunction(),
        _C._ForceDispatchKeyGuard(defaults, nothing),
        _C._DisableTorchDispatch(),
    ):
        yield


def _make_attribute(plans: Plans, name: str) -> Any:
    form = plans.form
    if name == "settings":
        sizes = f"plan={_VERSION} pieces={form.pieces} degree={form.degree} dtype={form.dtype}"
        return f"{sizes} {describe_modes(*form.modes)}".rstrip()
    dtype, kind, index = name.split("_")
    with _unwatched():
        if kind == "cuda":
            return plans.lend(Site(torch.empty(0, device=f"cuda:{index}")), dtype)
        if kind not in ("cpu", "meta"):
            raise ValueError(f"x is on the {kind} device; expected cpu or cuda")
        plan = torch.empty(form.plan_bytes(dtype), dtype=torch.uint8, device=kind)
        if kind == "cpu":
            plan.copy_(torch.frombuffer(bytearray(plans.on_host(dtype)), dtype=torch.uint8))
        return plan


PlanTensors.make = _make_attribute


def as_tensor(value: Any, name: str) -> Any:
    """A tensor or None as it is. Other arrays are copied, as autograd cannot see them change."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    if torch.compiler.is_dynamo_compiling():
        if isinstance(value, list | tuple):
            return torch.tensor(value, dtype=torch.float64)
        tensor = torch.as_tensor(value)
        return tensor if tensor.is_floating_point() else tensor.double()
    library = library_of(value)
    if library.view(library.adopt(value, name), name).device != CPU:
        # CuPy's own copy gets rid of negative strides, which PyTorch cannot hold.
        return torch.from_dlpack(value.copy() if library.name == "cupy" else value).clone()  # type: ignore[attr-defined]
    values, dtype = host_values(value, name)
    return torch.from_numpy(values.copy()).to(getattr(torch, dtype))
