"""The user's callable, as a checked function from float64 arrays to float64 arrays."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pypace.fitting._progress import Progress
from pypace.fitting._types import Floats
from pypace.fitting.survey.limits import Patch, find_patch

_Caller = Callable[[Callable[..., Any], Floats], Any]


class _Undefined(ValueError):
    """A function of one float raised an error. The arguments are that float and the error."""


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
            raise _Undefined(point, error) from error
    return values


class Sampler:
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
        self.low, self.high = domain
        self.max_calls, self.calls_left = max_calls, max_calls or sys.maxsize
        self.known: dict[float, float] = {}  # every value so far, if the calls are limited
        self._function, self._name, self._progress = function, name, progress
        self._patches: list[Patch] = []
        probe = self.low + (self.high - self.low) * np.linspace(0.11, 0.93, 7)
        self._caller = self._choose_caller(probe)
        if max_calls is None:
            self._require_pure(probe)

    def __call__(self, x: Floats) -> Floats:
        """The values, in x's shape. Raises ValueError unless they are all finite."""
        flat = np.ravel(x)
        y, covered = np.zeros(flat.shape), [patch.covers(flat) for patch in self._patches]
        needed = ~np.any(covered, axis=0) if covered else slice(None)
        try:
            y[needed] = self._unchecked(flat[needed])
        except _Undefined as undefined:
            point, error = undefined.args
            raise ValueError(f"{self._name} is undefined at x = {point!r}: {error}") from error
        for patch in self._patches:
            patch.apply(flat, y)
        if not np.isfinite(y).all():
            at = np.argmin(np.isfinite(y))
            raise ValueError(
                f"{self._name} is {y[at]} at x = {flat[at]}; it must be finite on the domain"
            )
        return y.reshape(np.shape(x))

    @property
    def doubt(self) -> float:
        """How far the values near a limit may be from the true function's."""
        return max((patch.doubt for patch in self._patches), default=0.0)

    def take_limits(self) -> None:
        """Where the function is NaN or undefined at an end of the domain, use its limit there."""

        def quietly(x: Floats) -> Floats:
            try:
                return self._unchecked(x)
            except _Undefined:
                return np.full(x.shape, np.nan)

        for end, other in ((self.low, self.high), (self.high, self.low)):
            if np.isnan(quietly(np.array([end]))[0]):
                self(np.array([end + (other - end) * 0.0137]))  # names a NaN that is not isolated
                if (patch := find_patch(quietly, end, other)) is None:
                    raise ValueError(
                        f"{self._name} is nan at x = {end}, and has a pole or no limit there"
                    )
                self._patches.append(patch)

    def too_few_calls(self, detail: str = "") -> ValueError:
        return ValueError(f"max_calls={self.max_calls} is too few to resolve {self._name}{detail}")

    def _choose_caller(self, probe: Floats) -> _Caller:
        callers = [_call_with_array, _call_with_tensor][: 1 + ("torch" in sys.modules)]
        for k, caller in enumerate(callers):
            x = probe if self.max_calls is None else probe[k::4]
            self._spend(x.size)
            try:
                if np.asarray(caller(self._function, x)).shape == x.shape:
                    return caller
            except Exception:  # the wrong kind of argument; a real fault recurs with floats
                continue
        return _call_with_floats

    def _require_pure(self, probe: Floats) -> None:
        first, second, part = self(probe), self(probe), self(probe[:4])
        if not np.allclose(first, second, rtol=1e-6, atol=0):
            at = np.argmax(np.abs(first - second))
            raise ValueError(
                f"{self._name} is not repeatable: at x = {probe[at]} it gave {first[at]}, "
                f"then {second[at]}"
            )
        if not np.allclose(first[:4], part, rtol=0, atol=1e-3 * np.abs(first).max()):
            at = np.argmax(np.abs(first[:4] - part))
            raise ValueError(
                f"{self._name} must act on each x alone, but at x = {probe[at]} it gave "
                f"{first[at]} in one array and {part[at]} in another"
            )

    def _spend(self, calls: int) -> None:
        if calls > self.calls_left:
            raise self.too_few_calls()
        self.calls_left -= calls

    def _unchecked(self, x: Floats) -> Floats:
        if self.max_calls is None:
            return self._in_batches(x)
        new = [point for point in np.unique(x).tolist() if point not in self.known]
        self._spend(len(new))
        self.known.update(zip(new, self._in_batches(np.array(new)).tolist(), strict=True))
        return np.array([self.known[point] for point in x.tolist()])

    def _in_batches(self, x: Floats) -> Floats:
        y, size = np.empty(x.shape), 256 if self._caller is _call_with_floats else 16384
        for start in range(0, x.size, size):
            batch = slice(start, start + size)
            y[batch] = self._as_floats(x[batch], self._caller(self._function, x[batch]))
            self._progress.advance(x[batch].size)
        return y

    def _as_floats(self, x: Floats, result: Any) -> Floats:
        name = self._name
        y = np.asarray(result.filled(np.nan) if np.ma.isMaskedArray(result) else result)
        if y.size != x.size:
            raise ValueError(
                f"{name} must give one number for each x, but gave {y.size} for {x.size}"
            )
        if y.dtype.kind in "SU" or (y.dtype == object and y.flat[0] is None):
            raise TypeError(
                f"{name} must give numbers, but at x = {x[0]} it gave {y.ravel().tolist()[0]!r}"
            )
        y = y.reshape(x.shape)
        if np.iscomplexobj(y):
            if y.imag.any():
                at = np.argmax(y.imag != 0)
                raise ValueError(f"{name} is {y[at]} at x = {x[at]}; it must be real on the domain")
            y = y.real
        return y.astype(np.float64, copy=False)
