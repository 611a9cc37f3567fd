"""`convert` and `restore`: a model that stays on tables."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, TypeVar

import torch

from pypace.torch._models import batches, entries
from pypace.torch._models.approximate import reporting_block, settings_in
from pypace.torch._models.recipe import CONVERSION, Recipe, is_converted, modules_of
from pypace.torch._models.scope import Scope
from pypace.torch._models.scripts import scripts_in
from pypace.torch._models.settings import ACTIVATIONS
from pypace.torch._models.tables import Tables, TrainedTables
from pypace.torch._module import PwPA

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclasses.dataclass
class Conversion:
    """What `convert` has given one module."""

    recipe: Recipe
    scope: Scope
    entries: list[entries.Entry]
    children: list[str]
    """The names of its trainable tables."""


def convert(
    model: Model, recipe: Recipe | None = None, *, trainable: bool = False, example: Any = None
) -> Model:
    """Puts a model on tables, in place and for good, and returns it.

    It stays an ordinary module, which can be trained, copied, pickled, compiled and exported.

    Args:
        model: Any module, such as one from `torch.nn` or Hugging Face.
        recipe: Which tables each module gets; `Recipe()` by default.
        trainable: Gives each activation of each module a table of its own as a parameter. Else the
            keys of the model's `state_dict` stay as they are.
        example: With `trainable`, a batch on which to find the activations: a tensor, a tuple of
            arguments or a mapping of keyword arguments.

    Raises:
        ValueError: The model is already converted, holds TorchScript, or has no module that
            matches a pattern of the recipe. It is then unchanged.

    >>> model = convert(torch.nn.Tanh(), Recipe(pieces=4, degree=1))
    >>> model(torch.tensor([9.0]))
    tensor([1.])
    """
    recipe = Recipe() if recipe is None else recipe
    settings, modules = settings_in(model, recipe), modules_of(model)
    for name, module in modules.items():
        if isinstance(vars(module).get("forward"), entries.Entry):
            raise ValueError("the model is in an approximate block: convert it after that")
        if settings[name].kinds and (scripts := scripts_in(module, name)):
            raise ValueError(
                f"TorchScript cannot be converted, and {name or 'the model'} runs {scripts[0]}: "
                f"use its Python form, or leave it exact with overrides={{{name!r}: None}}"
            )
    children = _trainable_tables(model, recipe, example) if trainable else {}
    scopes = {
        name: Scope(
            name,
            module,
            TrainedTables(settings[name], children[name])
            if name in children
            else Tables(settings[name]),
            is_lasting=True,
        )
        for name, module in modules.items()
        if module is model or entries.needs_scope(module)
    }

    # Nothing fails from here on.
    for name, scope in scopes.items():
        module, added = modules[name], children.get(name, {})
        conversion = Conversion(recipe, scope, [], [f"pace_{function}" for function in added])
        for child_name, child in zip(conversion.children, added.values(), strict=True):
            module.add_module(child_name, child)
        conversion.entries = entries.install(module) if entries.needs_scope(module) else []
        for entry in conversion.entries:
            entry.lasting = (scope,)
        vars(module)[CONVERSION] = conversion
    return model


def restore(model: Model) -> Model:
    """Makes a converted model exact again, in place, and returns it. Trainable tables are dropped.

    >>> model = restore(convert(torch.nn.Tanh()))
    >>> model(torch.tensor([1.0]))
    tensor([0.7616])
    """
    modules = list(filter(is_converted, modules_of(model).values()))
    if modules and all(vars(module)[CONVERSION].scope.module for module in modules):
        raise ValueError(
            "this is a part of a converted model, whose tables would still reach it: restore the "
            "whole model, and leave the part exact with overrides"
        )
    for module in modules:
        conversion = vars(module).pop(CONVERSION)
        for entry in conversion.entries:
            entry.remove()
        for name in conversion.children:
            delattr(module, name)
    return model


def _trainable_tables(
    model: torch.nn.Module, recipe: Recipe, example: Any
) -> dict[str, dict[str, PwPA]]:
    """A trainable table for each activation that the example reaches, by module and function."""
    if example is None:
        raise ValueError("trainable=True needs example=, a batch on which to find the activations")
    block, report = reporting_block(model, recipe, wants_ranges=False)
    with batches.evaluating(model), batches.same_noise(model), block.entered(alone=True):
        batches.run(model, example)
    found: dict[str, dict[str, PwPA]] = {}
    for tables, function, table in report.uses():
        if function in ACTIVATIONS:
            if isinstance(model.get_submodule(tables.module), torch.nn.Sequential):
                raise ValueError(
                    f"{function} is called by a hook in the Sequential {tables.module!r}, which "
                    "cannot hold a trainable table"
                )
            child = PwPA(table, trainable=True).to(_device(model, tables.module, example))
            found.setdefault(tables.module, {})[function] = child.train(model.training)
    if not found:
        raise ValueError("trainable=True, but the example reaches no activation of the recipe's")
    return found


def _device(model: torch.nn.Module, name: str, example: Any) -> torch.device:
    """Where a module runs: the device of the tensors nearest to it."""
    parts = name.split(".")
    around = [model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1)]
    held = (tensor for m in around for tensor in itertools.chain(m.parameters(), m.buffers()))
    return next(itertools.chain(held, batches.tensors_in(example))).device
