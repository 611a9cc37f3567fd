"""Learnable layers made of B-splines on even knots: `Spline` and `KANLinear`."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from pypace._frameworks.torch._private import unwatched
from pypace._frameworks.torch.sharded import replicated_like, whole
from pypace._functions import pwpa
from pypace._runtime.compilers import not_traced
from pypace._spec.arguments import checked_count
from pypace._spec.shapes import require_within_limits
from pypace._table import Table

_MOST_DEGREE = 15  # Beyond it, powers of x lose too many digits in float32.


def _checked_sizes(domain: Any, pieces: int, degree: int) -> tuple[tuple[float, float], int, int]:
    ends = tuple(map(float, domain))
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise ValueError(f"domain is {domain!r}; expected two finite, ascending numbers")
    return (
        ends,
        checked_count(pieces, "pieces", 1),
        checked_count(degree, "degree", 0, _MOST_DEGREE),
    )


def _piece_basis(degree: int, width: float, at: float = 0.0) -> NDArray[np.float64]:
    """(D+1, D+1): a column of coefficients for each B-spline that is not zero on one piece.

    They are in powers of the distance from the point that lies `at` of the way along the piece.
    """
    from scipy.interpolate import BSpline

    splines = BSpline(np.arange(-degree, degree + 2.0), np.eye(degree + 1), degree)
    powers = range(degree, -1, -1)
    return np.array([splines(at, k) / math.factorial(k) / width**k for k in powers])


def _spline_arrays(low: float, high: float, pieces: int, degree: int) -> list[NDArray[np.float64]]:
    """A `Spline`'s bases, points and origins, with a straight piece beyond each end."""
    knots, width = np.linspace(low, high, pieces + 1), (high - low) / pieces
    bases = np.array(
        [*[_piece_basis(degree, width)] * (pieces + 1), _piece_basis(degree, width, 1)]
    )
    bases[[0, -1], :-2] = 0
    return [bases, np.r_[-np.inf, knots, np.inf], np.r_[low, knots]]


@not_traced
def _numbers(layout: str, index: int) -> tuple[float, ...]:
    return tuple(_spline_arrays(*json.loads(layout))[index].ravel().tolist())


@functools.cache
def _cached_constant(layout: str, index: int, device: torch.device, dtype: torch.dtype) -> Any:
    with unwatched():
        return torch.tensor(_numbers(layout, index), dtype=dtype, device=device)


def _constant(layout: str, index: int, device: torch.device, dtype: torch.dtype) -> Any:
    """One of `_spline_arrays`, flat. As a buffer, it could be rounded, averaged or left unset."""
    if torch.compiler.is_compiling():
        return torch.tensor(_numbers(layout, index), dtype=dtype, device=device)
    return _cached_constant(layout, index, device, dtype)


class Spline(torch.nn.Module):
    """A learnable activation that stays smooth under training.

    Its parameters are B-spline control values. Beyond its domain it goes on as straight lines.

    Args:
        init: The function to start from: a name or a callable as for `fit`, or a `Table`.
        channels: The length of x along `axis`, for a function of its own in each channel.
        domain, pieces, degree: The domain is cut into even pieces.

    >>> Spline("tanh", pieces=16)(torch.tensor([0.0, 4.0])).detach().round(decimals=2).abs()
    tensor([0., 1.])
    """

    def __init__(
        self,
        init: Any = "gelu",
        channels: int | None = None,
        *,
        axis: int = -1,
        domain: tuple[float, float] = (-4, 4),
        pieces: int = 8,
        degree: int = 3,
    ) -> None:
        super().__init__()
        self.domain, self.pieces, self.degree = _checked_sizes(domain, pieces, degree)
        self.channels = None if channels is None else checked_count(channels, "channels", 1)
        self.axis = axis
        require_within_limits(self.pieces + 2, self.degree, self.channels or 1)
        # As text, torch.compile takes the sizes for constants.
        self._layout = json.dumps([*self.domain, self.pieces, self.degree])
        self._initial = self._fitted_control(init)
        # It is flat, or code that initialises every matrix would take it for a weight.
        self.control = torch.nn.Parameter(
            torch.empty((self.pieces + self.degree) * (channels or 1))
        )
        self.reset_parameters()

    def _fitted_control(self, init: Any) -> NDArray[np.float64]:
        """(pieces + degree, 1 or channels) control values, by least squares."""
        from scipy.interpolate import BSpline
        from scipy.sparse.linalg import spsolve

        from pypace.fitting import fit

        (low, high), pieces, degree = self.domain, self.pieces, self.degree
        if not isinstance(init, Table):
            init = fit(init, self.domain, pieces=max(pieces, 32), dtype="float64")
        if init.value_shape not in ((), (self.channels,)):
            raise ValueError(
                f"init's values have shape {init.value_shape}; expected one for each channel"
            )
        x = np.linspace(low, high, 8 * pieces * (degree + 1) + 1)
        y = init(x.astype(init.dtype) if init.arithmetic != "wide" else x).astype(np.float64)
        if not np.isfinite(y).all():
            raise ValueError(f"init is not finite on all of the domain {self.domain}")
        knots = low + (high - low) / pieces * np.arange(-degree, pieces + degree + 1)
        design = BSpline.design_matrix(x, knots, degree, extrapolate=True)
        # The two samples at each end decide the straight lines, so they count for more.
        weights = np.ones((x.size, 1))
        weights[[0, 1, -2, -1]] = 1e4 if pieces > 3 and degree > 1 else 1
        weighted = design.multiply(weights).T.tocsr()
        control = spsolve((weighted @ design).tocsc(), weighted @ y.reshape(x.size, -1))
        return np.reshape(control, (pieces + degree, -1))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Goes back to `init`."""
        initial = torch.tensor(self._initial, device=self.control.device)
        initial = initial.expand(-1, self.channels or 1).flatten()
        self.control.copy_(replicated_like(initial, self.control))

    def _arrays(self, control: torch.Tensor) -> list[torch.Tensor]:
        """The coefficients, points and origins."""
        dtype = torch.promote_types(control.dtype, torch.float32)
        bases, points, origins = (
            _constant(self._layout, i, control.device, dtype) for i in (0, 1, 2)
        )
        windows = (
            control.to(dtype).view(self.pieces + self.degree, -1).unfold(0, self.degree + 1, 1)
        )
        windows = torch.cat([windows[:1], windows, windows[-1:]])
        # A matrix product could be rounded to 16 bits by autocast, or to TF32.
        coeffs = (bases.view(self.pieces + 2, self.degree + 1, 1, -1) * windows[:, None]).sum(
            -1, dtype=dtype
        )
        return [coeffs[..., 0] if self.channels is None else coeffs, points, origins]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        coeffs, points, origins = self._arrays(self.control)
        axis = None if self.channels is None else self.axis
        return pwpa(x, coeffs, points, origins=origins, axis=axis)  # type: ignore[no-any-return]

    def to_table(self) -> Table:
        """The function as it is now. With channels it has columns: call it with `axis=`."""
        coeffs, points, origins = self._arrays(whole(self.control).detach())
        return Table(coeffs, points, origins=origins)

    def extra_repr(self) -> str:
        channels = "" if self.channels is None else f"channels={self.channels}, axis={self.axis}, "
        return f"{channels}domain={self.domain}, pieces={self.pieces}, degree={self.degree}"


def _basis_table(low: float, high: float, pieces: int, degree: int, dtype: str) -> Table:
    """All B-splines as the columns of one table."""
    width, count = (high - low) / pieces, pieces + 2 * degree
    require_within_limits(count, degree, pieces + degree)
    knots = (low + width * np.arange(-degree, pieces + degree + 1)).astype(dtype)
    coeffs, basis = (
        np.zeros((count, degree + 1, count + degree), dtype),
        _piece_basis(degree, width),
    )
    for piece in range(count):
        coeffs[piece, :, piece : piece + degree + 1] = basis
    return Table(coeffs[..., degree:count], knots, origins=knots[:-1], outside="zero")


class KANLinear(torch.nn.Module):
    """A layer of a Kolmogorov-Arnold network: a learnable spline from each input to each output.

    It gives `silu(x) @ base_weight.T + sum over i, k of weight[o, i, k] * B_k(x_i)`, on any leading
    axes. The `pieces + degree` B-splines have even knots, which run on for `degree` steps beyond
    each end of the domain.

    >>> KANLinear(3, 2)(torch.zeros(7, 3)).shape
    torch.Size([7, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        domain: tuple[float, float] = (-1, 1),
        pieces: int = 5,
        degree: int = 3,
    ) -> None:
        super().__init__()
        self.in_features = checked_count(in_features, "in_features", 1)
        self.out_features = checked_count(out_features, "out_features", 1)
        self.domain, self.pieces, self.degree = _checked_sizes(domain, pieces, degree)
        self._narrow_basis, self._wide_basis = (
            _basis_table(*self.domain, self.pieces, self.degree, dtype)
            for dtype in ("float32", "float64")
        )
        self.base_weight = torch.nn.Parameter(torch.empty(out_features, in_features))
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, pieces + degree))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The base starts as `nn.Linear` does, and the splines as a tenth of that."""
        bound = self.in_features**-0.5
        torch.nn.init.uniform_(self.base_weight, -bound, bound)
        torch.nn.init.uniform_(self.weight, -bound / 10, bound / 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., {self.in_features})")
        rows = x.reshape(-1, self.in_features)
        basis = self._wide_basis if x.dtype == torch.float64 else self._narrow_basis
        base = functional.linear(functional.silu(rows), self.base_weight)
        y = torch.addmm(base, basis(rows).flatten(1), self.weight.flatten(1).t())
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{features}, domain={self.domain}, pieces={self.pieces}, degree={self.degree}"
