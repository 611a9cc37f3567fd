"""`Scope`: what happens to the non-linear calls of one module."""

from __future__ import annotations

from typing import Any

import torch

from pypace.torch._models import spelled_out
from pypace.torch._models.report import CallSite, Report
from pypace.torch._models.rules import FLOATS, Call, is_dense
from pypace.torch._models.tables import Tables
from pypace.torch._models.threads import thread


class Scope:
    """The tables of one module, under one recipe.

    Attributes:
        module: The module's name in `named_modules()`.
        tables: What computes the calls that are replaced.
        kinds: The kinds of call to replace.
        report: Where calls are recorded, if anywhere.
        is_lasting: Whether it comes from `convert`, rather than from a block.
        only: If it is not None, calls to any other function stay exact.
        whole: What replaces the `forward` of a module that computes one function, or None.
    """

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        tables: Tables,
        report: Report | None = None,
        is_lasting: bool = False,
        only: str | None = None,
    ) -> None:
        self.module, self.tables, self.kinds = name, tables, tables.settings.kinds
        self.report, self.is_lasting = report, is_lasting
        self.only = only
        self.whole = spelled_out.recognize(module, self.kinds)

    def record(self, kind: str, operand: torch.Tensor, call: Call) -> None:
        """Tells the report, if there is one, of a call that was replaced."""
        if self.report is not None and call.function and not thread.is_recomputing:
            self.report.add_replaced(CallSite(self.module, kind, call.function), operand, call)

    def run_whole(self, module: torch.nn.Module, x: Any) -> torch.Tensor | None:
        """The result of `whole`, or None if the module's own `forward` has to run."""
        assert self.whole is not None
        if not is_dense(x) or x.dtype not in FLOATS:
            return None
        call = Call(self.tables)
        y = self.whole(call, module, x)
        if self.report is not None:
            self.record(self.whole.kind, x, call)
        return y
