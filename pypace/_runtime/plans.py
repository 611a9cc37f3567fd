"""A Table's plans: one for each dtype of x, with a copy on each GPU that has used it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pypace._arrays import Library
from pypace._binding import CPU, check, lib
from pypace._runtime.compilers import not_traced
from pypace._runtime.frame import Frame
from pypace._runtime.memory import DEFAULT_STREAMS, PER_THREAD_STREAM, Use, release_finished
from pypace._runtime.roles import require_serves
from pypace._runtime.sources import Source
from pypace._spec.definition import Definition
from pypace._spec.dtypes import CODES

if TYPE_CHECKING:
    from numpy.typing import NDArray


class PlanTensors:
    """The plans as PyTorch operands, each an attribute that is made when it is first read.

    A compiled graph's guards read attributes too, so one graph serves all tables of one form.
    """

    make: ClassVar[Callable[[Plans, str], Any]]
    """Set by the PyTorch operators."""

    makers: ClassVar[dict[str, Callable[[Plans], Any]]] = {}
    """By name, for attributes that layers above those operators need."""

    def __init__(self, plans: Plans) -> None:
        self._plans = weakref.ref(plans)

    def __getattr__(self, name: str) -> Any:
        plans = None if name.startswith("_") else self._plans()
        if plans is None:
            raise AttributeError(name)
        maker = PlanTensors.makers.get(name)
        return vars(self).setdefault(name, maker(plans) if maker else PlanTensors.make(plans, name))

    @not_traced
    def fill(self, name: str) -> None:
        getattr(self, name)


class DeviceCopy:
    """A plan on one GPU, in an array of one library."""

    def __init__(self, frame: Frame, plan: NDArray[np.uint8]) -> None:
        release_finished()
        self.view = frame.upload(plan, "call this Table once, on such an x, before the capture")
        self._home_stream = frame.stream
        # From here on any stream may read it.
        check(lib.pace_synchronize(frame.context, False))

    def join(self, frame: Frame) -> int:
        """Its address, which stays valid for the frame's work even if this is dropped."""
        frame.context.flags |= lib.PACE_PLAN_AT_REST
        at_home = frame.stream == self._home_stream != PER_THREAD_STREAM
        is_ordered = at_home and not frame.library.is_foreign
        if not (is_ordered and frame.stream in DEFAULT_STREAMS):
            frame.uses.append(Use(self.view, frame.context, is_ordered))
        return self.view.pointer


class Plans(Source):
    """A table that is prepared and uploaded on first use. Threads that race share one result."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.description = definition, definition.description
        self.dtype, self.columns, self.calls = definition.dtype, self.description.columns, {}
        self.value_shape = definition.value_shape
        self.tensors = PlanTensors(self)
        self._token = object()  # Unlike an id, it is never another table's.
        self._on_host: dict[str, NDArray[np.uint8]] = {}
        self._copies: dict[Hashable, DeviceCopy] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, (self.definition,)

    def on_host(self, dtype: str) -> NDArray[np.uint8]:
        """The plan for x of this dtype: read-only bytes, 16-byte aligned."""
        plan = self._on_host.get(dtype)
        if plan is None:
            size = self.description.plan_bytes(dtype)
            memory = np.empty(size + 15, np.uint8)
            plan = memory[-memory.ctypes.data % 16 :][:size]
            struct, _arrays = self.definition.new_struct()
            check(lib.pace_prepare(struct, CODES[dtype], plan.ctypes.data, size))
            plan.flags.writeable = False
            plan = self._on_host.setdefault(dtype, plan)
        return plan

    def on_device(self, frame: Frame, dtype: str) -> DeviceCopy:
        """That plan on the frame's GPU, in an array of the frame's library."""
        key = frame.library.name, frame.device, dtype
        copy = self._copies.get(key)
        return copy or self._copies.setdefault(key, DeviceCopy(frame, self.on_host(dtype)))

    def bind(self, frame: Frame, dtype: str) -> Any:
        if frame.device == CPU:
            pointer = self.on_host(dtype).ctypes.data
        else:
            pointer = self.on_device(frame, dtype).join(frame)
        return self.description.new_struct(plan=pointer, plan_dtype=CODES[dtype])

    @not_traced
    def require_serves(self, role: str) -> None:
        require_serves(self.definition, role)

    def key(self, library: Library) -> Hashable | None:
        return self._token

    def contiguous_key(self, library: Library, x: Any) -> Hashable | None:
        """A plan wants no workspace for a small x, so one key serves every size."""
        return library.contiguous_key(x)
