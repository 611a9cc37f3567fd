"""Evaluates a piecewise polynomial on the CPU, with NumPy."""

import numpy as np

import pypace

# Hardswish, exactly: 0, then x (x + 3) / 6, then x. A row is a piece, highest power first.
coeffs = np.array([[0, 0, 0], [1 / 6, 1 / 2, 0], [0, 1, 0]], dtype=np.float32)
points = np.array([-np.inf, -3, 3, np.inf], dtype=np.float32)

x = np.linspace(-5, 5, 1_000_001, dtype=np.float32)
y = pypace.pwpa(x, coeffs, points)
np.testing.assert_allclose(y, x * np.clip(x + 3, 0, 6) / 6, atol=1e-6)

# A Table is checked and prepared once, so it is the quickest way to call again and again.
hardswish = pypace.Table(coeffs, points)
hardswish(x, out=x)
assert np.array_equal(x, y)
print(hardswish([-np.inf, -1.5, 1.5, 4]))
