"""One column of the user's function, with values that are checked to be finite."""

import numpy as np

from pypace.fitting._types import Floats
from pypace.fitting.survey.limits import Patch, find_patch
from pypace.fitting.survey.source import Source, Undefined


class Sampler:
    """A column of a `Source`, as a function that acts on each element of any array."""

    def __init__(self, source: Source, column: int = 0) -> None:
        self.source, self._column = source, column
        self._patches: list[Patch] = []

    def __call__(self, x: Floats) -> Floats:
        """The values, in x's shape. Raises ValueError unless they are all finite."""
        flat = np.ravel(x)
        if self._patches:
            y, needed = (
                np.zeros(flat.size),
                ~np.any([patch.covers(flat) for patch in self._patches], axis=0),
            )
            y[needed] = self.source(flat[needed])[:, self._column]
        else:
            y = self.source(flat)[:, self._column]
        for patch in self._patches:
            patch.apply(flat, y)
        if not np.isfinite(y).all():
            at = np.argmin(np.isfinite(y))
            raise ValueError(
                f"{self.source.name} is {y[at]} at x = {flat[at]}; it must be finite on the domain"
            )
        return y.reshape(np.shape(x))

    @property
    def doubt(self) -> float:
        """How far the values near a limit may be from the true function's."""
        return max((patch.doubt for patch in self._patches), default=0.0)

    def take_limits(self) -> None:
        """Where the function is NaN or undefined at an end of the domain, use its limit there."""
        source = self.source

        def quietly(x: Floats) -> Floats:
            try:
                return source(x)[:, self._column]
            except Undefined:
                return np.full(x.shape, np.nan)

        for end, other in ((source.low, source.high), (source.high, source.low)):
            if np.isnan(quietly(np.array([end]))[0]):
                # This raises if f is NaN away from the end too.
                self(np.array([end + (other - end) * 0.0137]))
                if (patch := find_patch(quietly, end, other)) is None:
                    raise ValueError(f"f is nan at x = {end}, and has a pole or no limit there")
                self._patches.append(patch)
