"""Evaluates a piecewise polynomial on the GPU, with CuPy."""

import cupy as cp
import numpy as np

import pypace

# Hardswish, exactly: 0, then x (x + 3) / 6, then x. A row is a piece, highest power first.
coeffs = cp.array([[0, 0, 0], [1 / 6, 1 / 2, 0], [0, 1, 0]], dtype=cp.float32)
points = cp.array([-np.inf, -3, 3, np.inf], dtype=cp.float32)

x = cp.asarray(np.linspace(-5, 5, 2**22, dtype=np.float32))
y = pypace.pwpa(x, coeffs, points)  # This queues on the current stream and gives a CuPy array.

# The coefficients may also be laid out power by power.
same = pypace.pwpa(x, pypace.aos2soa(coeffs), points, AoS=False)
assert np.array_equal(y.get(), same.get())

# One Table serves any stream, and the CPU too, with the same bits.
hardswish = pypace.Table(coeffs, points)
with cp.cuda.Stream():
    assert np.array_equal(hardswish(x).get(), hardswish(x.get()))
print(y[:: 2**19].get())
