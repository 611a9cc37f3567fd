"""What `approximate` replaced, what it left exact, and the inputs that the tables saw."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pypace._frameworks.torch._private import have_memory

KINDS = ("activation", "softmax", "norm")
_MOST_PENDING = 256


class Site(NamedTuple):
    module: str
    """The innermost module's name in `named_modules()`, which is "" for the model itself."""
    kind: str
    function: str


class Squaring(NamedTuple):
    """The inputs are `factor * values**2 + offset`, which is worked out for the bounds alone."""

    factor: float
    offset: float


def are_plain(*tensors: torch.Tensor) -> bool:
    """Whether they hold their own values: not fake, sharded or under a transform."""
    return have_memory(tensors) and not torch._C._are_functorch_transforms_active()


class _Range:
    """Bounds that stay on their device until someone asks, so that no call waits for the GPU."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[torch.device, Squaring | None], list[torch.Tensor]] = {}

    def include(self, x: torch.Tensor, squaring: Squaring | None) -> None:
        if not x.numel():
            return
        bounds = self._bounds.setdefault((x.device, squaring), [])
        bounds += x.detach().aminmax()
        if len(bounds) > _MOST_PENDING:
            bounds[:] = torch.stack(bounds).aminmax()

    def values(self) -> list[torch.Tensor]:
        found = []
        for (_, squaring), bounds in self._bounds.items():
            values = torch.stack(bounds).double().cpu()
            found.append(squaring.factor * values**2 + squaring.offset if squaring else values)
        return found


def _span(ranges: list[_Range]) -> tuple[float, float] | None:
    values = [values for one in ranges for values in one.values()]
    if not values:
        return None
    low, high = torch.cat(values).aminmax()
    return float(low), float(high)


class Report:
    """The record of an `approximate` block. It fills as the model runs; print it for a summary.

    >>> from pypace.torch import approximate
    >>> with approximate(model := torch.nn.Tanh()) as report:
    ...     y = model(torch.tensor([-1.0, 2.0]))
    >>> report.ranges
    {'tanh': (-1.0, 2.0)}
    """

    def __init__(self, unused_tables: Collection[str] = ()) -> None:
        self._unused_tables = unused_tables  # shrinks as the model runs
        self._calls: collections.Counter[Site] = collections.Counter()
        self._ranges: dict[Site, _Range] = collections.defaultdict(_Range)
        self._exact: collections.Counter[tuple[str, str]] = collections.Counter()

    def add_replaced(
        self,
        site: Site,
        operand: torch.Tensor,
        inputs: Callable[[], torch.Tensor],
        squaring: Squaring | None,
    ) -> None:
        self._calls[site] += 1
        bounds = self._ranges[site]
        if not are_plain(operand):
            return
        # A selective checkpoint finds its saved results by counting calls, and must miss these.
        is_seen = torch._C._len_torch_dispatch_stack()
        with (
            _disable_current_modes() if is_seen else contextlib.nullcontext(),
            torch._C.DisableTorchFunction(),
        ):
            bounds.include(inputs(), squaring)

    def add_exact(self, function: str, reason: str) -> None:
        self._exact[function, reason] += 1

    @property
    def replaced(self) -> dict[str, int]:
        """The number of calls that were approximated, for "activation", "softmax" and "norm"."""
        return {
            kind: sum(calls for site, calls in self._calls.items() if site.kind == kind)
            for kind in KINDS
        }

    @property
    def left_exact(self) -> dict[str, int]:
        """The non-linear functions that ran as they are, and how often. Printing says why."""
        counts: collections.Counter[str] = collections.Counter()
        for (function, _), calls in self._exact.items():
            counts[function] += calls
        return dict(counts)

    @property
    def unused_tables(self) -> list[str]:
        """The keys of `tables` that no call needed, such as "gelu" for a model of "gelu_tanh"."""
        return sorted(self._unused_tables)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The least and greatest input of each function that was approximated.

        For a softmax these are the scores; for a norm, the argument of its root.
        """
        spans = {
            name: _span([one for site, one in self._ranges.items() if site.function == name])
            for name in dict.fromkeys(site.function for site in self._calls)
        }
        return {name: span for name, span in spans.items() if span is not None}

    @property
    def sites(self) -> list[dict[str, Any]]:
        """A record for each place that was approximated, ready for `pandas.DataFrame`."""
        records = []
        for site, calls in self._calls.items():
            low, high = _span([self._ranges[site]]) or (None, None)
            records.append({**site._asdict(), "calls": calls, "min": low, "max": high})
        return records

    def __repr__(self) -> str:
        counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for site, calls in self._calls.items():
            counts[site.function, site.kind] += calls
        ranges = self.ranges
        lines = ["Replaced: " + ", ".join(f"{n} {kind}" for kind, n in self.replaced.items())]
        for (function, kind), calls in counts.items():
            lines.append(f"  {function} ({kind}) x {calls}")
            if function in ranges:
                lines[-1] += ", inputs in [{:.4g}, {:.4g}]".format(*ranges[function])
        lines.append("Left exact:" if self._exact else "Left exact: nothing")
        lines += [f"  {name} x {calls}: {why}" for (name, why), calls in self._exact.items()]
        if self.unused_tables:
            lines.append(f"Your tables that were not used: {', '.join(self.unused_tables)}")
        return "\n".join(lines)
