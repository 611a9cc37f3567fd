"""What `approximate` replaced, what it left exact, and the inputs that the tables saw."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from pypace._frameworks.torch import _private
from pypace._table import Table
from pypace.torch._models.rules import AS_IT_IS, Call, Rescaling
from pypace.torch._models.settings import KINDS, ROLES, Settings
from pypace.torch._models.tables import Tables

_AS_USUAL = contextlib.nullcontext()
_MOST_PENDING = 64
_MOST_WAITING = 2**13
"""Tensors of up to this many elements are reduced many at a time, which saves launches."""


class CallSite(NamedTuple):
    """A function that a module calls."""

    module: str
    """The module's name in `named_modules()`, which is "" for the model itself."""
    kind: str
    function: str


class _Range:
    """Bounds that stay on their device until someone asks, so that no call waits for the GPU."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[torch.device, Rescaling], list[torch.Tensor]] = {}

    def include(self, x: torch.Tensor, rescaling: Rescaling) -> None:
        """What is to be rescaled was computed for the report, so nothing else will change it."""
        if x.numel():
            pending = self._bounds.setdefault((x.device, rescaling), [])
            can_wait = rescaling is not AS_IT_IS and x.numel() <= _MOST_WAITING
            pending += [x] if can_wait else x.aminmax()
            if len(pending) > _MOST_PENDING:
                pending[:] = _extremes(_joined(pending))

    def values(self) -> list[torch.Tensor]:
        return [
            rescaling.factor * _joined(bounds).double().cpu() ** rescaling.power + rescaling.offset
            for (_, rescaling), bounds in self._bounds.items()
        ]


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _extremes(values: torch.Tensor) -> list[torch.Tensor]:
    """The least and the greatest. A call that saw NaN does not hide what the others saw."""
    is_nan = values.isnan()
    ends = values.masked_fill(is_nan, math.inf).min(), values.masked_fill(is_nan, -math.inf).max()
    return [end.masked_fill(is_nan.all(), math.nan) for end in ends]


def _span(ranges: list[_Range]) -> tuple[float, float] | None:
    values = [values for one in ranges for values in one.values()]
    if not values:
        return None
    low, high = _extremes(torch.cat(values))
    return float(low), float(high)


def _domain(table: Table) -> tuple[float, float]:
    """The inputs that a table was made for."""
    low, high = table.definition.modes.domain or map(float, table.partition_points[[0, -1]])
    if table.reduction is not None or table.outside == "periodic":
        low, high = -math.inf, math.inf
    elif table.arithmetic != "wide" and table.dtype == "float16":
        largest = torch.finfo(torch.float16).max
        low, high = max(low, -largest), min(high, largest)
    return low, high


class WatchedTables(Tables):
    """Notes which tables are used, and the inputs of those that do not cover the whole line."""

    def __init__(self, settings: Settings, module: str, wants_ranges: bool) -> None:
        super().__init__(settings)
        self.module, self._wants_ranges = module, wants_ranges
        self.used: dict[str, Table] = {}
        self.inputs: dict[str, _Range] = {}

    def table(self, function: str) -> Table:
        if function not in self.used:
            table = self.used[function] = super().table(function)
            if function not in ROLES and _domain(table) != (-math.inf, math.inf):
                self.inputs[function] = _Range()
        return self.used[function]

    def wants_bounds(self, query: torch.Tensor) -> bool:
        may_be_fused = query.is_cuda and query.dtype.itemsize == 2
        return (
            not may_be_fused
            and self._wants_ranges
            and _has_values(query)
            and not _private.is_watched()
        )

    def apply(self, function: str, x: torch.Tensor) -> torch.Tensor:
        y = super().apply(function, x)
        if function in self.inputs and _has_values(x):
            with _private.unwatched():
                self.inputs[function].include(x.detach(), AS_IT_IS)
        return y


def _has_values(x: torch.Tensor) -> bool:
    """Whether it holds its own values: it is not fake, sharded or under a transform."""
    return _private.have_memory([x]) and not _private.is_transforming()


class Report:
    """The record of an `approximate` block. It fills as the model runs; print it for a summary.

    >>> from pypace.torch import approximate
    >>> with approximate(model := torch.nn.Tanh()) as report:
    ...     y = model(torch.tensor([-1.0, 2.0]))
    >>> report.ranges
    {'tanh': (-1.0, 2.0)}
    """

    def __init__(self, own_tables: Collection[str] = (), wants_ranges: bool = True) -> None:
        self._own_tables, self._wants_ranges = own_tables, wants_ranges
        self._calls: collections.Counter[CallSite] = collections.Counter()
        self._ranges: dict[CallSite, _Range] = collections.defaultdict(_Range)
        self._exact: collections.Counter[tuple[str, str, str]] = collections.Counter()
        self._tables: list[WatchedTables] = []

    def watch(self, settings: Settings, module: str) -> WatchedTables:
        """The tables for a module, which this report will follow."""
        self._tables.append(WatchedTables(settings, module, self._wants_ranges))
        return self._tables[-1]

    def add_replaced(self, site: CallSite, operand: torch.Tensor, call: Call) -> None:
        self._calls[site] += 1
        if not (self._wants_ranges and _has_values(operand)):
            return
        # A selective checkpoint finds its saved results by counting calls, and must miss these.
        with _private.unwatched() if _private.is_watched() else _AS_USUAL:
            for values, rescaling in call.inputs():
                self._ranges[site].include(values, rescaling)

    def add_exact(self, module: str, function: str, reason: str) -> None:
        self._exact[module, function, reason] += 1

    def uses(self) -> list[tuple[WatchedTables, str, Table]]:
        """Each table that a call needed, with its module's tables and its function."""
        return [(tables, *used) for tables in self._tables for used in tables.used.items()]

    def refuse_nan(self) -> None:
        """Raises `ValueError` if an input beyond a table's domain has made NaN."""
        for record in self.beyond_domain:
            if record["made_nan"]:
                raise ValueError(
                    f"{_describe_excess(record)}: give it a table with a wider domain, or one that "
                    "is fitted without a domain"
                )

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
        for (_, function, _), calls in self._exact.items():
            counts[function] += calls
        return dict(counts)

    @property
    def exact_sites(self) -> list[dict[str, Any]]:
        """A record for each function that a module left exact, with the reason."""
        return [
            {"module": module, "function": function, "calls": calls, "reason": reason}
            for (module, function, reason), calls in self._exact.items()
        ]

    @property
    def used_tables(self) -> list[str]:
        """The functions whose tables the calls needed, such as "exp" for a softmax."""
        return sorted({function for _, function, _ in self.uses()})

    @property
    def unused_tables(self) -> list[str]:
        """The keys of `tables` that no call needed, such as "gelu" for a model of "gelu_tanh"."""
        used = {name for tables, name, _ in self.uses() if name in tables.settings.own}
        return sorted(set(self._own_tables) - used)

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

    @property
    def beyond_domain(self) -> list[dict[str, Any]]:
        """A record for each table of a module that got inputs beyond its domain."""
        records = []
        for tables, function, table in self.uses():
            span = _span([tables.inputs[function]]) if function in tables.inputs else None
            low, high = domain = _domain(table)
            if span is not None and (span[0] < low or span[1] > high):
                with _private.unwatched():
                    ends = torch.tensor(span, dtype=torch.float64, device="cpu")
                    made_nan = bool(Tables(tables.settings).apply(function, ends).isnan().any())
                place = {"module": tables.module, "function": function, "domain": domain}
                records.append({**place, "min": span[0], "max": span[1], "made_nan": made_nan})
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
        if excesses := self.beyond_domain:
            lines += ["Beyond a table's domain:", *(f"  {_describe_excess(r)}" for r in excesses)]
        lines.append("Left exact:" if self._exact else "Left exact: nothing")
        exact = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for (module, function, reason), calls in self._exact.items():
            exact[function, reason][module or "the model"] = calls
        for (function, reason), modules in exact.items():
            lines.append(f"  {function} x {sum(modules.values())}: {reason}")
            lines.append(f"    in {', '.join(modules)}")
        if self.unused_tables:
            lines.append(f"Your tables that were not used: {', '.join(self.unused_tables)}")
        return "\n".join(lines)


def _describe_excess(record: dict[str, Any]) -> str:
    return (
        "{function} in {place} got inputs in [{min:.4g}, {max:.4g}], beyond its table's domain "
        "[{domain[0]:.4g}, {domain[1]:.4g}]{outcome}"
    ).format(
        **record,
        place=record["module"] or "the model",
        outcome=", and gave NaN" if record["made_nan"] else "",
    )
