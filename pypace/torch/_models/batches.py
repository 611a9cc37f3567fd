"""Runs a model on the user's batches, and leaves both as they were."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def listed(batches: Any) -> Iterable[Any]:
    """The batches, also if a single tensor or mapping was given for them."""
    return [batches] if isinstance(batches, torch.Tensor | Mapping) else batches


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class _Cloning(TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, too."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def run(model: torch.nn.Module, batch: Any) -> Any:
    """The output for a copy of the batch, which an in-place activation or a cache would change."""
    copies: dict[int, Any] = {id(module): module for module in model.modules()}

    def copied(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(copied, value))
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        try:
            with _Cloning():
                return copy.deepcopy(value, copies)
        except Exception:  # The runs share what cannot be copied, such as an open file.
            return value

    if isinstance(batch, Mapping):
        return model(**{name: copied(value) for name, value in batch.items()})
    return model(*map(copied, batch)) if isinstance(batch, tuple | list) else model(copied(batch))


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns gradients and training mode off, since dropout would swamp the tables' errors."""
    training = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, was_training in training.items():
            if module.training != was_training:
                module.train(was_training)  # This may do more, such as unmerge LoRA's weights.
        for module, was_training in training.items():
            module.training = was_training


@contextlib.contextmanager
def same_noise(model: torch.nn.Module, seed: int | None = None) -> Iterator[None]:
    """Rewinds the generators afterwards, for models that draw random numbers even in eval mode."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    with torch.random.fork_rng(list(gpus)):
        if seed is not None:
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                generator.manual_seed(seed)
        yield


def with_progress(steps: Iterable[Any], name: str, total: int | None, show: bool) -> Iterable[Any]:
    if show:
        with contextlib.suppress(ImportError):
            from tqdm.auto import tqdm

            steps = tqdm(steps, name, total, unit="run")
    return steps
