"""`Recipe`: which tables each module of a model gets."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pypace._io.atomic import write_atomically
from pypace._spec.arguments import require_choice
from pypace._spec.fixed import Fixed
from pypace._table import Table
from pypace.torch._models import recipe_file
from pypace.torch._models.settings import (
    FUNCTIONS,
    Fitted,
    Settings,
    Size,
    checked_kinds,
    checked_size,
    checked_tables,
)

CONVERSION = "_pace_conversion"
"""The attribute in which a converted module keeps its `Conversion`."""

Overrides = Mapping[str, Mapping[str, Any] | None]
_OPTIONS = (*Size._fields, "kinds", "tables")


class Recipe:
    """Which tables each module of a model gets. It is immutable and picklable.

    Args:
        pieces: Of each fitted table, an activation's two tails included.
        degree: Of each fitted table.
        kinds: Which of "activation", "softmax" and "norm" to replace.
        tables: Your own, in place of fitted ones, by the names that `pypace.fit` knows. A softmax
            uses "exp" and "reciprocal", and a norm "rsqrt".
        arithmetic: "pace" fits tables of the PACE hardware unit, which round as it does, and a
            `hardware.Fixed` fits fixed-point ones.
        dtype: Of the fitted tables; float32 by default. Fixed point has none.
        overrides: Maps `fnmatch` patterns of module names to a dict of any of the arguments
            above, or to None for "leave exact". The last match wins. A call belongs to the module
            whose code makes it.

    >>> recipe = Recipe(8, 2, overrides={"*.mlp.*": dict(pieces=16), "head": None})
    >>> recipe.table("silu").pieces, recipe.table("silu", "layer.mlp.act").pieces
    (8, 16)
    """

    def __init__(
        self,
        pieces: int = 8,
        degree: int = 2,
        *,
        kinds: str | Iterable[str] = "all",
        tables: Mapping[str, Table] | None = None,
        arithmetic: str | Fixed = "wide",
        dtype: Any = None,
        overrides: Overrides | None = None,
    ) -> None:
        size = checked_size(pieces, degree, arithmetic, dtype)
        self._fitted = {size: Fitted(size)}
        self._base = Settings(checked_kinds(kinds), checked_tables(tables), self._fitted[size])
        self._overrides: dict[str, dict[str, Any] | None] = {}
        self._settings: dict[str, Settings] = {}
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides is a {type(overrides).__name__}; expected a dict")
        for pattern, options in (overrides or {}).items():
            try:
                self._add_override(pattern, options)
            except (TypeError, ValueError) as error:
                raise type(error)(f"in overrides[{pattern!r}], {error}") from None

    def _add_override(self, pattern: str, options: Mapping[str, Any] | None) -> None:
        base = self._base
        if not isinstance(pattern, str):
            raise TypeError("the key is not a pattern of module names")
        if options is None:
            self._overrides[pattern], self._settings[pattern] = None, Settings((), {}, base.fitted)
            return
        if not isinstance(options, Mapping):
            raise TypeError(f"the value is a {type(options).__name__}; expected a dict or None")
        for name in options:
            require_choice(name, _OPTIONS, "a key")
        size = checked_size(*(options.get(n, v) for n, v in base.fitted.size._asdict().items()))
        kinds = checked_kinds(options.get("kinds", base.kinds))
        tables = checked_tables(options.get("tables"))
        checked = {**size._asdict(), "kinds": kinds, "tables": tables}
        self._overrides[pattern] = {name: checked[name] for name in _OPTIONS if name in options}
        fitted = self._fitted.setdefault(size, Fitted(size))
        self._settings[pattern] = Settings(kinds, {**base.own, **tables}, fitted)

    @property
    def pieces(self) -> int:
        """Of each fitted table."""
        return self._base.fitted.size.pieces

    @property
    def degree(self) -> int:
        """Of each fitted table."""
        return self._base.fitted.size.degree

    @property
    def arithmetic(self) -> str | Fixed:
        """Of each fitted table."""
        return self._base.fitted.size.arithmetic

    @property
    def dtype(self) -> str | None:
        """Of each fitted table, or None for `fit`'s default."""
        return self._base.fitted.size.dtype

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of call that are replaced."""
        return self._base.kinds

    @property
    def tables(self) -> Mapping[str, Table]:
        """The tables that were given or calibrated, by function."""
        return types.MappingProxyType(self._base.own)

    @property
    def overrides(self) -> Overrides:
        """What differs for the modules that match each pattern."""
        return types.MappingProxyType(self._overrides)

    def __repr__(self) -> str:
        options = {**self._options(), "tables": [*self.tables], "overrides": [*self.overrides]}
        return f"Recipe({', '.join(f'{k}={v!r}' for k, v in options.items() if v or v == 0)})"

    def _options(self) -> dict[str, Any]:
        return {
            **self._base.fitted.size._asdict(),
            "kinds": self.kinds,
            "tables": self._base.own,
            "overrides": self._overrides,
        }

    def table(self, function: str, module: str = "") -> Table | None:
        """The table that a call in the module of this name gets, or None if it stays exact.

        >>> Recipe(4, 1).table("gelu_tanh").degree
        1
        """
        require_choice(function, FUNCTIONS, "function")
        settings = self.settings(self.pattern(module))
        return settings.table(function) if settings.covers(function) else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON that holds every table to the bit. A failure keeps the old file.

        >>> Recipe(8, 2).save("recipe.json")  # doctest: +SKIP
        """
        fitted: dict[Size, dict[str, Table]] = {}
        for settings in (self._base, *self._settings.values()):
            tables = fitted.setdefault(settings.fitted.size, {})
            for function in filter(settings.covers, FUNCTIONS):
                if function not in settings.own:
                    with contextlib.suppress(ValueError):  # Not every function fits every size.
                        tables[function] = settings.table(function)
        write_atomically(path, recipe_file.encode(self._options(), fitted))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """The recipe that `save` wrote.

        Raises:
            ValueError: The file is damaged or from a later version. The message says which.
        """
        try:
            options, fitted = recipe_file.read(path)
            return cls(**options)._holding({size: Fitted(size, fitted[size]) for size in fitted})
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None

    @classmethod
    def of(cls, model: torch.nn.Module) -> Recipe:
        """A converted model's recipe, with its trainable tables as they are now."""
        conversions = [vars(m)[CONVERSION] for m in modules_of(model).values() if is_converted(m)]
        recipes = {conversion.recipe for conversion in conversions}
        if len(recipes) != 1:
            fault = "its parts have different recipes" if recipes else "it is not converted"
            raise ValueError(f"the model has no recipe: {fault}")
        trained = {c.scope.module: c.scope.tables.trained_tables() for c in conversions}
        return recipes.pop().with_tables({}, {m: t for m, t in trained.items() if t})  # type: ignore[no-any-return]

    # What follows is for pypace's own modules.

    def pattern(self, *names: str) -> str | None:
        """The last pattern that matches a module, by any of its names."""
        for pattern in reversed(self._settings):
            if any(fnmatch.fnmatchcase(name, pattern) for name in names):
                return pattern
        return None

    def settings(self, pattern: str | None) -> Settings:
        """Those of the modules that match a pattern, or that match none."""
        return self._base if pattern is None else self._settings[pattern]

    def patterns_in(self, model: torch.nn.Module) -> dict[str, str | None]:
        """The pattern that decides for each module of a model, by the module's first name."""
        aliases: dict[int, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            aliases.setdefault(id(module), []).append(name)
        every = [name for names in aliases.values() for name in names]
        for pattern in self._settings:
            if not any(fnmatch.fnmatchcase(name, pattern) for name in every):
                raise ValueError(
                    f"the pattern {pattern!r} in overrides matches no module; the model's have "
                    f"names such as {max(every, key=lambda name: name.count('.'))!r}"
                )
        return {names[0]: self.pattern(*names) for names in aliases.values()}

    def with_tables(
        self,
        by_pattern: Mapping[str | None, Mapping[str, Table]],
        by_module: Mapping[str, Mapping[str, Table]],
    ) -> Recipe:
        """A copy with more tables of its own: for patterns (None for the rest), and for modules."""

        def extended(pattern: str | None, tables: Mapping[str, Table]) -> dict[str, Any]:
            options = {} if pattern is None else overrides[pattern] or {}
            return {**options, "tables": {**options.get("tables", {}), **tables}}

        overrides = dict(self._overrides)
        overrides.update({p: extended(p, t) for p, t in by_pattern.items() if p is not None})
        for module, tables in by_module.items():
            options = extended(self.pattern(module), tables)
            overrides.pop(glob.escape(module), None)
            overrides[glob.escape(module)] = options
        tables = {**self.tables, **by_pattern.get(None, {})}
        options = {**self._options(), "tables": tables, "overrides": overrides}
        return Recipe(**options)._holding(self._fitted)

    def _holding(self, fitted: Mapping[Size, Fitted]) -> Recipe:
        """Takes over tables that have been fitted already."""
        for size in self._fitted.keys() & fitted.keys():
            vars(self._fitted[size]).update(vars(fitted[size]))
        return self


def modules_of(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    return dict(model.named_modules())


def is_converted(module: torch.nn.Module) -> bool:
    return CONVERSION in vars(module)
