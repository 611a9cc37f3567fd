"""Piecewise polynomials on the GPU as they are written without pypace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import pypace
from bench.harness import Bench, Row
from bench.tables import Array, on_device

Tensor = torch.Tensor


def in_pytorch(x: Tensor, columns: Tensor, interior: Tensor) -> Tensor:
    """`columns` is (degree + 1, pieces)."""
    t = x.to(columns.dtype)
    piece = torch.bucketize(t, interior, right=True, out_int32=True)
    y = columns[0][piece]
    for power in range(1, len(columns)):
        y = torch.addcmul(columns[power][piece], y, t)
    return y.to(x.dtype)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised on its shapes. Past a few of them torch.compile would fall back to eager."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def _pytorch(x: Tensor, coeffs: Tensor, points: Tensor, compile: bool) -> Callable[[], Any]:
    function = compiled(in_pytorch) if compile else in_pytorch
    return partial(function, x, coeffs.T.contiguous(), points[1:-1].clone())


def _triton(x: Tensor, coeffs: Tensor, points: Tensor) -> Callable[[], Any]:
    from bench.triton_peer import evaluate

    return partial(evaluate, x, coeffs, points)


def _cupyx(x: Tensor, coeffs: Tensor, points: Tensor) -> Callable[[], Any]:
    """It computes in float64, and in powers of x minus the piece's start."""
    import cupy
    from cupyx.scipy.interpolate import PPoly

    local = coeffs.T.double().contiguous().clone()
    for end in range(len(local), 1, -1):
        for k in range(1, end):
            local[k] += local[k - 1] * points[:-1]
    spline = PPoly.construct_fast(cupy.from_dlpack(local), cupy.from_dlpack(points.double()))
    return partial(spline, cupy.from_dlpack(x))


def _jax(x: Tensor, coeffs: Tensor, points: Tensor) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    @jax.jit
    def evaluate(x: jax.Array, columns: jax.Array, interior: jax.Array) -> jax.Array:
        t = x.astype(columns.dtype)
        piece = jnp.searchsorted(interior, t, side="right", method="scan_unrolled")
        y = columns[0][piece]
        for column in columns[1:]:
            y = y * t + column[piece]
        return y.astype(x.dtype)

    jax.config.update("jax_enable_x64", x.dtype == torch.float64)
    arrays = (x, coeffs.T.contiguous(), points[1:-1].clone())
    return partial(evaluate, *map(jnp.from_dlpack, arrays))


MAKERS: dict[str, Callable[[Tensor, Tensor, Tensor], Callable[[], Any]]] = {
    "eager": partial(_pytorch, compile=False),
    "compile": partial(_pytorch, compile=True),
    "triton": _triton,
    "cupyx": _cupyx,
    "jax": _jax,
}


def time_peers(bench: Bench, row: Row, x: Tensor, table: tuple[Array, Array]) -> float | None:
    """Adds each chosen peer to the row, if it gets the right values. Returns the best time."""
    coeffs, points = on_device(table, bench.device)
    expected = pypace.pwpa(x[:1000], coeffs, points).float()
    for name, make in MAKERS.items():
        if name in bench.options.peers and (bench.on_gpu or name not in ("triton", "cupyx")):
            with row.guard(name):
                call = make(x, coeffs, points)
                values = from_dlpack(call())[:1000].float()
                torch.testing.assert_close(values, expected, rtol=0.02, atol=0.02)
                row.add(name, bench.jax_time(call) if name == "jax" else bench.time(call))
    return min((row.seconds[name] for name in MAKERS if name in row.seconds), default=None)
