"""Gathers where a model's tables are read, and how much its output depends on each place.

The model runs with its exact functions. A backward pass then gives the gradient of the output with
respect to each value that a table would have given, and its square is added to the bin of the
table's argument.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pypace._spec.fixed import Fixed
from pypace._spec.reductions import REDUCED_RANGES
from pypace.torch._attention import attention_with
from pypace.torch._models.fixed_point import with_fraction_bits
from pypace.torch._models.settings import Settings
from pypace.torch._models.tables import EXACT, Tables, widened

BINS = 1024
_HALF_WAY = 6.0
"""Half of the bins of the whole line lie within this distance of 0."""

# A share of the weight is spread over all bins, for the inputs that the batches lack. A reduced
# argument can fall anywhere on other data, while an activation's rarely leaves its range.
_SPREAD, _SPREAD_IF_REDUCED = 1e-5, 0.1


def _sums(bins: Tensor, values: Tensor) -> Tensor:
    """The sum of the float64 values in each bin, with the same bits on every run."""
    if bins.is_cpu:
        return torch.bincount(bins, values, BINS)
    # A GPU adds in any order, which only integers can bear.
    unit = values.sum().clamp(min=1e-280) / 2**61
    whole = (values / unit).round().long()
    return whole.new_zeros(BINS).index_add_(0, bins.int(), whole) * unit


class Histogram:
    """The sensitivity to one table's error, by the table's argument.

    Attributes:
        reduced: The range that the table's argument is reduced to, or None for the whole line.
        squares: (BINS,): the sum of the squared gradients, or None before the first.
    """

    def __init__(self, function: str, arithmetic: str | Fixed) -> None:
        is_reduced = function != "exp" or arithmetic == "wide"
        self.function, self.reduced = function, REDUCED_RANGES.get(function) if is_reduced else None
        self.squares: Tensor | None = None

    def edges(self) -> NDArray[np.float64]:
        """(BINS + 1,): where the bins meet. The outer two of the whole line are finite too."""
        if self.reduced is not None:
            return np.linspace(*self.reduced, BINS + 1)
        squashed = np.linspace(-1, 1, BINS + 1).clip(1 / BINS - 1, 1 - 1 / BINS)
        return np.asarray(_HALF_WAY * squashed / (1 - np.abs(squashed)))

    def bins(self, x: Tensor) -> Tensor:
        """The bin of the table's argument, for each input of the function."""
        x = x.detach().float()
        if self.reduced is None:
            share = (x / x.abs().add_(_HALF_WAY)).add_(1).mul_(0.5)
        elif self.function == "exp":
            share = (x / math.log(2)).add_(0.5).remainder_(1)
        else:
            low, high = self.reduced
            share = (x.abs().log2().remainder(math.log2(high)).exp2() - low) / (high - low)
        return share.mul_(BINS).nan_to_num_(0).clamp_(0, BINS - 1).short()

    def add(self, bins: Tensor, gradient: Tensor) -> None:
        """The gradient is with respect to the table's value, or if it is reduced, its logarithm."""
        sums = _sums(bins.flatten(), gradient.detach().flatten().double().square())
        self.squares = sums if self.squares is None else self.squares + sums.to(self.squares)


class Weight:
    """The density that `fit` takes, from some histograms of one function. It is a step function."""

    def __init__(self, histograms: list[Histogram]) -> None:
        first = histograms[0]
        self._edges = edges = first.edges()
        mass = sum((h.squares.cpu().numpy() for h in histograms if h.squares is not None), 0.0)
        self.total = float(np.sum(mass))
        self._masses = mass if self.total else np.abs(edges[1:]) < _HALF_WAY
        spread = _SPREAD if first.reduced is None else _SPREAD_IF_REDUCED
        self._density = (mass / (self.total or 1) + spread / BINS) / np.diff(edges)
        self._function, self._is_reduced = first.function, first.reduced is not None

    def settled(self, arithmetic: str | Fixed) -> str | Fixed:
        """The arithmetic, with the fraction bits that it leaves open and `fit` cannot choose."""
        if self._is_reduced or isinstance(arithmetic, str) or not isinstance(arithmetic.x, int):
            return arithmetic
        return with_fraction_bits(arithmetic, self._function, self._edges, np.asarray(self._masses))

    def __call__(self, x: NDArray[np.float64], repeats: int = 1) -> NDArray[np.float64]:
        """With `repeats`, each of that many even parts of the range gets the weight of them all."""
        low, width = self._edges[0], (self._edges[-1] - self._edges[0]) / repeats
        places = (
            [x]
            if repeats == 1
            else np.add.outer(low + width * np.arange(repeats), (x - low) % width)
        )
        density = self._density[np.searchsorted(self._edges[1:-1], places, "right")].sum(0)
        if self._is_reduced:  # Its histogram is for the relative error.
            density = density / EXACT[self._function](torch.tensor(x)).numpy() ** 2
        return np.asarray(density)


class GatheringTables(Tables):
    """Computes the exact functions, and fills histograms in the backward pass.

    Attributes:
        histograms: Those of this module, by function.
    """

    def __init__(self, settings: Settings, module: str) -> None:
        super().__init__(settings)
        self.module = module
        self.histograms: dict[str, Histogram] = {}

    def _histogram(self, function: str) -> Histogram:
        return self.histograms.setdefault(
            function, Histogram(function, self.settings.fitted.size.arithmetic)
        )

    def _check(self, function: str, x: Tensor) -> None:
        if x.numel() and x.detach().max().isnan():
            raise ValueError(f"the input of {function} in {self.module or 'the model'} holds NaN")

    def apply(self, function: str, x: Tensor) -> Tensor:
        self._check(function, x)
        y, histogram = _in_graph(EXACT[function](x)), self._histogram(function)
        if y.requires_grad and y.numel():
            # The hardware's exp covers x <= 0, and gives the rest by a reciprocal.
            is_mirrored = function == "exp" and histogram.reduced is None
            bins = histogram.bins(-x.abs() if is_mirrored else x)
            factor = None if histogram.reduced is None else y.detach().clone()
            if is_mirrored:
                factor = y.detach().clamp(min=1).square()
            _on_gradient(y, lambda g: histogram.add(bins, g if factor is None else g * factor))
        return y

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        self._check("softmax", x)
        y = _in_graph(x.softmax(dim))
        if y.requires_grad and y.numel():
            scores = x.detach().clone()
            _on_gradient(y, lambda gradient: self._add_softmax(scores, gradient, dim))
        return y

    def _add_softmax(self, scores: Tensor, gradient: Tensor, dim: int) -> None:
        scores, gradient = widened(scores), widened(gradient)
        differences = scores - scores.amax(dim, keepdim=True)
        terms = differences.exp()
        total = terms.sum(dim, keepdim=True)
        mean = (gradient * terms).sum(dim, keepdim=True) / total
        exp, reciprocal = self._histogram("exp"), self._histogram("reciprocal")
        # A hidden key gives 0 whatever the table is.
        factor = terms > 0 if exp.reduced is None else terms
        exp.add(exp.bins(differences), (gradient - mean).mul_(factor).div_(total))
        reciprocal.add(reciprocal.bins(total), mean)

    def attention(self, *args: Any) -> Tensor:
        query, *others = args
        return attention_with(
            lambda x: self.softmax(x, -1), _in_graph(query), *others, recompute=True
        )

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, centred: bool) -> Tensor:
        self._check("a norm", x)
        wide = widened(x)
        if centred:
            wide = wide - wide.mean(-1, keepdim=True)
        y = wide * self.apply("rsqrt", wide.square().mean(-1, keepdim=True) + eps)
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).to(x.dtype)


def _on_gradient(y: Tensor, hook: Callable[[Tensor], None]) -> None:
    y.register_hook(hook)  # type: ignore[no-untyped-call]


def _in_graph(x: Tensor) -> Tensor:
    """x as a backward pass will reach it, although no parameter before it wants a gradient."""
    if x.requires_grad or not torch.is_grad_enabled():
        return x
    return x.detach().requires_grad_().clone()
