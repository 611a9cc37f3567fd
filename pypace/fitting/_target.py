"""The user's callable, as a checked function from float64 arrays to float64 arrays."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pypace.fitting._progress import Progress
from pypace.fitting._types import Floats

_Caller = Callable[[Callable[..., Any], Floats], Any]


def _call_with_array(function: Callable[..., Any], x: Floats) -> Any:
    return function(x.copy())  # it may write to its argument


def _call_with_tensor(function: Callable[..., Any], x: Floats) -> Any:
    torch = sys.modules["torch"]
    weights = function.parameters() if isinstance(function, torch.nn.Module) else iter(())
    like = next(weights, torch.empty(0, dtype=torch.float64, device="cpu"))
    with torch.no_grad():
        y = function(torch.tensor(x, dtype=like.dtype, device=like.device)).cpu()
    return (y if y.is_complex() else y.double()).numpy()


def _call_with_floats(function: Callable[..., Any], x: Floats) -> Any:
    values = []
    for point in x.tolist():
        try:
            values.append(function(point))
        except (ArithmeticError, ValueError) as error:
            raise ValueError(f"f is undefined at x = {point!r}: {error}") from error
    return values


def _choose_caller(function: Callable[..., Any], probe: Floats) -> _Caller:
    callers = [_call_with_array, _call_with_tensor][: 1 + ("torch" in sys.modules)]
    for caller in callers:
        try:
            if np.asarray(caller(function, probe)).shape == probe.shape:
                return caller
        except Exception:  # the wrong kind of argument; a real fault recurs with floats
            continue
    return _call_with_floats


class Target:
    """A function written for NumPy, `math` or PyTorch, to be sampled within [low, high]."""

    def __init__(
        self, function: Callable[..., Any], low: float, high: float, progress: Progress
    ) -> None:
        self.low, self.high = low, high
        self.progress = progress
        self._function = function
        probe = low + (high - low) * np.linspace(0.11, 0.93, 7)
        self._caller = _choose_caller(function, probe)
        self._batch_size = 256 if self._caller is _call_with_floats else 16384
        first, second = self(probe), self(probe)
        if not np.allclose(first, second, rtol=1e-6, atol=0):
            at = np.argmax(np.abs(first - second))
            raise ValueError(
                f"f is not repeatable: at x = {probe[at]} it gave {first[at]}, then {second[at]}"
            )
        part = self(probe[:4])
        if not np.allclose(first[:4], part, rtol=0, atol=1e-3 * np.abs(first).max()):
            at = np.argmax(np.abs(first[:4] - part))
            raise ValueError(
                f"f must act on each x alone, but at x = {probe[at]} it gave {first[at]} in one "
                f"array and {part[at]} in another"
            )

    def on(self, low: float, high: float) -> "Target":
        """The same function on another domain."""
        other = copy.copy(self)
        other.low, other.high = low, high
        return other

    def __call__(self, x: Floats) -> Floats:
        """f(x), of x's shape. An x that rounding has pushed out of the domain is pulled back."""
        flat = np.clip(x, self.low, self.high).ravel()
        y = np.empty(flat.shape)
        for start in range(0, flat.size, self._batch_size):
            batch = slice(start, start + self._batch_size)
            y[batch] = self._sample(flat[batch])
            self.progress.advance(flat[batch].size)
        if not np.isfinite(y).all():
            at = np.argmin(np.isfinite(y))
            raise ValueError(f"f is {y[at]} at x = {flat[at]}; it must be finite on the domain")
        return y.reshape(x.shape)

    def _sample(self, x: Floats) -> Floats:
        result = self._caller(self._function, x)
        y = np.asarray(result.filled(np.nan) if np.ma.isMaskedArray(result) else result)
        if y.size != x.size:
            raise ValueError(f"f must give one number for each x, but gave {y.size} for {x.size}")
        if y.dtype.kind in "SU" or (y.dtype == object and y.flat[0] is None):
            raise TypeError(
                f"f must give numbers, but at x = {x[0]} it gave {y.ravel().tolist()[0]!r}"
            )
        y = y.reshape(x.shape)
        if np.iscomplexobj(y):
            if y.imag.any():
                at = np.argmax(y.imag != 0)
                raise ValueError(f"f is {y[at]} at x = {x[at]}; it must be real on the domain")
            y = y.real
        return y.astype(np.float64, copy=False)
