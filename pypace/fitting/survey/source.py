"""The user's callable, as a function from a float64 array (N,) to one of (N, columns)."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from pypace.fitting._progress import Progress
from pypace.fitting._types import Floats

_Caller = Callable[[Callable[..., Any], Floats], Any]


_MAX_COLUMNS = 4096  # Each column is surveyed and solved for in turn.


class Undefined(ValueError):
    """A function of one float raised an error."""


def _call_with_array(function: Callable[..., Any], x: Floats) -> Any:
    return function(x.copy())  # The function may write to its argument.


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
            raise Undefined(f"undefined at x = {point!r}: {error}") from error
    return values


class Source:
    """A function written for NumPy, `math` or PyTorch. Errors call it by `name`.

    With `max_calls`, it is evaluated at no more points than that, and never twice at one.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        domain: tuple[float, float],
        progress: Progress,
        max_calls: int | None = None,
    ) -> None:
        self.name, (self.low, self.high) = name, domain
        self.max_calls, self.calls_left = max_calls, max_calls or sys.maxsize
        self._function, self._progress = function, progress
        # This holds every value so far, if calls are limited.
        self._known: dict[float, Floats] = {}
        probe = self.low + (self.high - self.low) * np.linspace(0.11, 0.93, 7)
        self.value_shape = self._choose_caller(probe)
        # If there are no columns, a column of zeros stands in.
        self.columns = max(math.prod(self.value_shape), 1)
        if self.columns > _MAX_COLUMNS:
            raise ValueError(f"{name} has {self.columns} columns; fit takes up to {_MAX_COLUMNS}")
        # The columns mostly ask for the same points, one after the other.
        self._recall = lru_cache(64)(lambda x: self._in_batches(np.frombuffer(x)))
        if max_calls is None:
            self._require_pure(probe)

    def __call__(self, x: Floats) -> Floats:
        """The values, which may be NaN. Raises `Undefined` if a function of one float raises."""
        if self.max_calls is None:
            return self._in_batches(x) if self.columns == 1 else self._recall(x.tobytes())
        new = [point for point in np.unique(x).tolist() if point not in self._known]
        self._spend(len(new))
        # The points stay NaN if f raises.
        self._known.update(dict.fromkeys(new, np.full(self.columns, np.nan)))
        self._known.update(zip(new, self._in_batches(np.array(new)), strict=True))
        return np.array([self._known[point] for point in x.tolist()]).reshape(-1, self.columns)

    def known_points(self) -> Floats:
        return np.array([x for x, y in self._known.items() if np.isfinite(y).all()])

    def too_few_calls(self, detail: str = "") -> ValueError:
        return ValueError(f"max_calls={self.max_calls} is too few to resolve {self.name}{detail}")

    def _choose_caller(self, probe: Floats) -> tuple[int, ...]:
        """Find out what kind of argument the function takes, and return its values' shape."""
        callers = [_call_with_array, _call_with_tensor][: 1 + ("torch" in sys.modules)]
        for k, self._caller in enumerate(callers):
            x = probe if self.max_calls is None else probe[k::2][:3]
            self._spend(x.size)
            try:
                shape = np.shape(self._caller(self._function, x))
            except Exception:
                # The argument may be of the wrong kind. A real fault recurs with floats.
                continue
            if shape[:1] == x.shape:
                return tuple(shape[1:])
            if shape[-1:] == x.shape:
                raise ValueError(
                    f"{self.name} must give one number for each x, or an array whose first axis is "
                    f"x's, but gave shape {shape} for {x.size}; stack columns with axis=-1"
                )
        self._caller = _call_with_floats
        self._spend(1)
        shape = np.shape(self._call(probe[-1:]))[1:]
        return () if math.prod(shape) == 1 else shape

    def _require_pure(self, probe: Floats) -> None:
        first, second, part = map(self._in_batches, (probe, probe, probe[:4]))
        for other, tolerance, complaint in (
            (second, 1e-6 * np.abs(second), "is not repeatable: at x = {} it gave {}, then {}"),
            (
                part,
                1e-3 * np.abs(first).max(axis=0),
                "must act on each x alone, but at x = {} it gave {} in one array and {} in another",
            ),
        ):
            for at in map(tuple, np.argwhere(np.abs(first[: len(other)] - other) > tolerance)):
                raise ValueError(
                    f"{self.name} {complaint.format(probe[at[0]], first[at], other[at])}"
                )

    def _spend(self, calls: int) -> None:
        if calls > self.calls_left:
            raise self.too_few_calls()
        self.calls_left -= calls

    def _call(self, x: Floats) -> Any:
        try:
            return self._caller(self._function, x)
        except Undefined as error:
            raise Undefined(f"{self.name} is {error}") from error.__cause__

    def _in_batches(self, x: Floats) -> Floats:
        y, size = (
            np.zeros((x.size, self.columns)),
            256 if self._caller is _call_with_floats else 16384,
        )
        for start in range(0, x.size * bool(math.prod(self.value_shape)), size):
            batch = slice(start, start + size)
            y[batch] = self._as_floats(x[batch], self._call(x[batch]))
            self._progress.advance(x[batch].size)
        return y

    def _as_floats(self, x: Floats, result: Any) -> Floats:
        name = self.name
        y = np.asarray(result.filled(np.nan) if np.ma.isMaskedArray(result) else result)
        if y.size != x.size * self.columns or y.shape[:1] != x.shape:
            wanted = f"values of shape {self.value_shape}" if self.value_shape else "one number"
            raise ValueError(
                f"{name} must give {wanted} for each x, but gave shape {y.shape} for {x.size}"
            )
        if y.dtype.kind in "SU" or (y.dtype == object and y.flat[0] is None):
            raise TypeError(
                f"{name} must give numbers, but at x = {x[0]} it gave {y.ravel().tolist()[0]!r}"
            )
        y = y.reshape(x.size, -1)
        if np.iscomplexobj(y):
            for row, column in np.argwhere(y.imag != 0):
                raise ValueError(
                    f"{name} is {y[row, column]} at x = {x[row]}; it must be real on the domain"
                )
            y = y.real
        return y.astype(np.float64, copy=False)
