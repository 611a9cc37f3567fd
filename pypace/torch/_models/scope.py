"""`Scope`: what happens to the non-linear calls of one module."""

from __future__ import annotations

import torch

from pypace.torch._models import spelled_out
from pypace.torch._models.report import Report
from pypace.torch._models.tables import Tables


class Scope:
    """The tables of one module, under one recipe.

    Attributes:
        module: The module's name in `named_modules()`.
        tables: What computes the calls that are replaced.
        kinds: The kinds of call to replace.
        report: Where calls are recorded, if anywhere.
        is_lasting: Whether it comes from `convert`, rather than from a block.
        only: If it is not None, calls to any other function stay exact.
        whole: What replaces the `forward` of a module that spells one function out, or None.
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

    def name_of(self, function: str) -> str:
        """A function's name in records. A spelled-out norm goes by the function that it calls."""
        return "rsqrt" if self.whole is not None and function == "rms_norm" else function
