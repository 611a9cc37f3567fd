"""A table as the arguments of an operator: tensors, and a line of text for everything else."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pypace._arrays import library_of
from pypace._arrays.torch import dtype_name
from pypace._binding import CPU, VERSION
from pypace._frameworks.steps import softmax_cutoff, widened
from pypace._runtime.plans import Plans, PlanTensors
from pypace._runtime.site import Site, host_values
from pypace._runtime.sources import Arrays, PlanArray, Source
from pypace._spec.description import Description, from_text
from pypace._spec.dtypes import SIZES, arithmetic_dtype, require_supported
from pypace._spec.modes import Modes

_C: Any = torch._C


class Operands(NamedTuple):
    """`table` holds the coefficients; or else a plan, and then there are no points or origins."""

    table: Any
    points: Any
    origins: Any
    settings: str


class Settings(NamedTuple):
    """What the text says. It is made of words such as `outside=clamp` and `soa`; later ones win."""

    modes: Modes
    plan_form: Description | None
    answers: str | None
    """The 16-bit dtype whose answers the plan holds. Its size does not tell the two apart."""
    cutoff: float
    """A softmax's exp gives 0 below it."""
    soa: bool
    linear_scan: bool
    traced: bool


def describe_modes(modes: Modes) -> str:
    return Description(modes=modes).to_text()


@functools.lru_cache(maxsize=1024)
def read_settings(settings: str) -> Settings:
    words = dict(word.partition("=")[::2] for word in settings.split())
    own = [word for word in settings.split() if word.partition("=")[0] in Modes._fields]
    modes = from_text(" ".join(own)).modes
    description = None
    if "plan" in words:
        if words["plan"] != VERSION:
            raise ValueError(
                f"this program holds a table prepared by pypace {words['plan']}, which "
                f"{VERSION} cannot read: export it again"
            )
        description = Description(int(words["pieces"]), int(words["degree"]), words["dtype"], modes)
    flags = (flag in words for flag in ("soa", "linear_scan", "traced"))
    return Settings(
        modes, description, words.get("answers"), float(words.get("cutoff", "-inf")), *flags
    )


def plan_source(plan: torch.Tensor, settings: str) -> PlanArray:
    description = read_settings(settings).plan_form
    if description is None:
        raise ValueError("the table has no partition points, and is not a plan")
    return PlanArray(plan, description)


def source_of(table: Any, points: Any, origins: Any, settings: str) -> Source:
    if points is None:
        return plan_source(table, settings)
    parsed = read_settings(settings)
    return Arrays(table, points, not parsed.soa, origins, parsed.modes)


def operands_of(source: Source, x: torch.Tensor) -> Operands:
    if isinstance(source, Arrays):  # pwpa's, which has neither origins nor modes
        settings = "" if source.aos else "soa"
        settings += " traced" if torch.compiler.is_dynamo_compiling() else ""
        coeffs = as_tensor(source.coeffs, "coeffs")
        points = as_tensor(source.points, "partition_points")
        return Operands(coeffs, points, None, settings)
    assert isinstance(source, Plans)
    dtype = require_supported(dtype_name(x.dtype), "x")
    settings = _attribute(source, "settings") + (f" answers={dtype}" if SIZES[dtype] == 2 else "")
    return Operands(_plan_beside(x, source, "plan", dtype), None, None, settings)


def row_operands(x: torch.Tensor, tables: Sequence[Any], last_is_exp: bool = False) -> list[Any]:
    """For each table: its plan for the kernel, its plan for the derivatives, and its settings."""
    dtype = require_supported(dtype_name(x.dtype), "x")
    dtype = arithmetic_dtype(dtype, *[_attribute(plans, "dtype") for plans in tables])
    operands = []
    for plans in tables:
        settings = _attribute(plans, "settings")
        if last_is_exp and plans is tables[-1]:
            settings += _attribute(plans, f"cutoff_{dtype}")
        plan = step = _plan_beside(x, plans, "plan", dtype)
        if "arithmetic=pace" in settings:
            step = _plan_beside(x, plans, "widened", "float32")
        operands.append((plan, step, settings))
    return operands


def _attribute(plans: Plans, name: str) -> Any:
    """See `_make_attribute`. To a compiled graph, a tensor read here is an input like any other."""
    plans.tensors.fill(name)
    return getattr(plans.tensors, name)


def _plan_beside(x: torch.Tensor, plans: Plans, which: str, dtype: str) -> Any:
    device = x.device
    name = f"{which}_{dtype}_{device.type}_{device.index}"
    if torch.compiler.is_dynamo_compiling():
        return _attribute(plans, name)
    fake_mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) or getattr(x, "fake_mode", 0)
    if not fake_mode:
        return _attribute(plans, name)
    imagined = x.is_cuda and not torch.cuda.is_available()
    plan = _attribute(plans, f"{which}_{dtype}_cpu_None" if imagined else name)
    if imagined or not fake_mode.allow_non_fake_inputs:
        with fake_mode:
            return torch.ops.aten.lift_fresh(plan).to(device)  # as torch.tensor brings in constants
    return plan


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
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
    """`dtype`, `settings`, `cutoff_DTYPE`, `plan_DTYPE_DEVICE_INDEX` or likewise `widened_...`."""
    what, *details = name.split("_")
    if what == "widened":
        plans = widened(plans)
    description = plans.description
    if what == "dtype":
        return description.dtype
    if what == "cutoff":
        return f" cutoff={softmax_cutoff(plans, *details)}"
    if what == "settings":
        sizes = "plan={} pieces={} degree={} dtype={}".format(VERSION, *description)
        return f"{sizes} {describe_modes(description.modes)}".rstrip()
    if what not in ("plan", "widened"):
        raise AttributeError(name)
    dtype, kind, index = details
    with unwatched():
        if kind == "cuda":
            plan = plans.lend(Site(torch.empty(0, device=f"cuda:{index}")), dtype)
            # The copy may date from inference mode, and autograd could then not save it.
            alias = torch.empty(0, dtype=plan.dtype, device=plan.device)
            return alias.set_(plan.untyped_storage(), plan.storage_offset(), plan.shape, (1,))
        if kind not in ("cpu", "meta"):
            raise ValueError(f"x is on the {kind} device; expected cpu or cuda")
        plan = torch.empty(description.plan_bytes(dtype), dtype=torch.uint8, device=kind)
        if kind == "cpu":
            plan.copy_(torch.frombuffer(bytearray(plans.on_host(dtype)), dtype=torch.uint8))
        return plan


PlanTensors.make = _make_attribute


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
