"""A Table's plans: one for each dtype of x, with a copy on each GPU that has used it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pypace._arrays import Library, View
from pypace._binding import CPU, check, lib
from pypace._runtime.compilers import not_traced
from pypace._runtime.site import Site
from pypace._runtime.sources import Planned
from pypace._spec.definition import Definition
from pypace._spec.dtypes import CODES

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PER_THREAD_STREAM = 2  # one handle for many streams

_MOST_RETIRED_BYTES = 2**25  # on each GPU
_LEAST_BYTES = 2**12  # that a copy counts as, which also bounds their number


class PlanTensors:
    """The plans as PyTorch operands, each an attribute that is made when it is first read.

    A compiled graph's guards read attributes too, so one graph serves all tables of one form.
    """

    make: ClassVar[Callable[[Plans, str], Any]]
    """Set by the PyTorch operators."""

    def __init__(self, plans: Plans) -> None:
        self._plans = weakref.ref(plans)

    def __getattr__(self, name: str) -> Any:
        plans = None if name.startswith("_") else self._plans()
        if plans is None:
            raise AttributeError(name)
        return vars(self).setdefault(name, PlanTensors.make(plans, name))

    @not_traced
    def fill(self, name: str) -> None:
        getattr(self, name)


class _Retired:
    """One GPU's dropped copies that a kernel may still be reading.

    Waiting for the whole device stalls every stream and fails any capture, so they are let pile up.
    """

    def __init__(self) -> None:
        self.views: list[View] = []  # any thread may append, also from a finalizer
        self._freeing = threading.Lock()
        self._counted = self._bytes = 0

    def free_if_many(self, site: Site) -> None:
        with self._freeing:
            for view in self.views[self._counted :]:
                self._counted += 1
                self._bytes += max(view.shape[0], _LEAST_BYTES)
            if self._bytes > _MOST_RETIRED_BYTES:
                check(lib.pace_synchronize(site.context, True))
                del self.views[: self._counted]
                self._counted = self._bytes = 0


_retired: dict[int, _Retired] = {}


class _DeviceCopy:
    """Memory pools reuse a freed block at once, in the order of the stream that allocated it.

    So a copy that another stream has used is retired, not freed. Nothing needs recording on a call,
    nor a handle that may be gone by then.
    """

    def __init__(self, site: Site, plan: NDArray[np.uint8]) -> None:
        self._safe_to_free = True
        self._view = site.upload(plan, "call this Table once, on such an x, before the capture")
        self._home_stream = site.stream
        self._retired = _retired.setdefault(site.device, _Retired())
        check(lib.pace_synchronize(site.context, False))
        self._retired.free_if_many(site)

    def pointer_for(self, site: Site) -> int:
        at_home = site.stream == self._home_stream != _PER_THREAD_STREAM
        if site.library.is_foreign or not at_home:
            self._safe_to_free = False
        return self._view.pointer

    def lend(self) -> Any:
        """The array itself, for use on any stream."""
        self._safe_to_free = False
        return self._view.owner

    def __del__(self) -> None:
        if not self._safe_to_free:
            self._retired.views.append(self._view)


class Plans(Planned):
    """Prepares and uploads on first use. Threads that race to do so end up sharing one result."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.description = definition.description
        self.repeats, self.recordings = {}, {}
        self._token = object()  # unlike an id, it is never another table's
        self.tensors = PlanTensors(self)
        self._on_host: dict[str, NDArray[np.uint8]] = {}
        self._copies: dict[Hashable, _DeviceCopy] = {}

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

    def bind(self, site: Site, dtype: str) -> Any:
        if site.device == CPU:
            pointer = self.on_host(dtype).ctypes.data
        else:
            pointer = self._copy_at(site, dtype).pointer_for(site)
            site.context.flags |= lib.PACE_PLAN_AT_REST
        return self.description.new_struct(plan=pointer, plan_dtype=CODES[dtype])

    def lend(self, site: Site, dtype: str) -> Any:
        """The plan as a uint8 array of the site's library, on its GPU."""
        return self._copy_at(site, dtype).lend()

    def _copy_at(self, site: Site, dtype: str) -> _DeviceCopy:
        key = site.library.name, site.device, dtype
        copy = self._copies.get(key)
        if copy is None:
            copy = self._copies.setdefault(key, _DeviceCopy(site, self.on_host(dtype)))
        return copy

    @not_traced
    def check(self, require: Callable[[Definition, str], None], role: str) -> None:
        """Calls `require`, out of torch.compile's sight."""
        require(self.definition, role)

    def table_key(self, library: Library) -> Hashable | None:
        return self._token

    def repeat_key(self, library: Library, x: Any) -> Hashable | None:
        """A plan wants no workspace for a small x, so one key serves every size."""
        return library.call_key(x)
