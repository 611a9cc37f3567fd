"""True functions in float64, and a dense check of a table against them."""

import ml_dtypes
import numpy as np
from scipy import special

import oracle

ACTIVATIONS = {
    "gelu": lambda x: x / 2 * special.erfc(-x / np.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
    "erf": special.erf,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "mish": lambda x: x * np.tanh(ACTIVATIONS["softplus"](x)),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "relu": lambda x: np.where(x > 0, x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "hardswish": lambda x: np.where(x > 3, x, np.where(x < -3, 0, x * (x + 3) / 6)),
}
REDUCED = {
    "exp": np.exp,
    "reciprocal": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
NAMED = {**ACTIVATIONS, **REDUCED}


@np.errstate(all="ignore")
def error_at(table, f, x):
    """The largest error in the table's metric, at x in the table's dtype."""
    true = f(oracle.wide(x))
    errors = np.abs(oracle.wide(table(x)) - true)
    if table.error != "rel":
        return errors.max()
    info = ml_dtypes.finfo(table.dtype)
    normal = (np.abs(true) >= float(info.tiny)) & (np.abs(true) < 0.99 * float(info.max))
    return (errors / np.abs(true))[normal].max()


def dense_error(table, f, domain, count=100_000):
    """On inputs spread over the domain, and as many spread over the pieces."""
    rng = np.random.default_rng(7)
    points = oracle.wide(table.partition_points).clip(*domain)
    by_piece = np.interp(rng.uniform(0, table.pieces, count), np.arange(points.size), points)
    x = np.concatenate([rng.uniform(*domain, count), by_piece, points, domain])
    x = oracle.round_to(x, table.dtype)
    return error_at(table, f, x[(domain[0] <= oracle.wide(x)) & (oracle.wide(x) <= domain[1])])


def assert_honest(table, f, domain):
    assert dense_error(table, f, domain) <= 1.05 * table.max_error


def piece_errors(table, f):
    """Signed errors (nodes, pieces) of a float64 table."""
    points = table.partition_points
    x = np.linspace(points[:-1], np.nextafter(points[1:], -np.inf), 2001)
    return table(x) - f(x)


def sorted_inputs(table, domain, dtype):
    """Distinct inputs of this dtype: even ones, and those at and beside each point."""
    points = oracle.round_to(oracle.wide(table.partition_points).clip(*domain), dtype)
    far = np.full_like(points, np.inf)
    even = oracle.round_to(np.linspace(*domain, 50_001), dtype)
    x = np.concatenate([even, points, np.nextafter(points, far), np.nextafter(points, -far)])
    x = x[(domain[0] <= oracle.wide(x)) & (oracle.wide(x) <= domain[1])]
    return x[np.unique(oracle.wide(x), return_index=True)[1]]


class Counted:
    """A function that remembers every x that it was given."""

    def __init__(self, f):
        self.f, self.seen = f, []

    def __call__(self, x):
        self.seen += np.ravel(x).tolist()
        return self.f(x)
