"""Checks of the backward calls, against the chain rule in float64 over the tables' own roles."""

import functools

import numpy as np

import oracle
import pypace

TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}

_fit = functools.cache(pypace.fit)


class Role:
    """A coarse table where the calls run, and its role's values from the CPU."""

    def __init__(self, c, host, name, dtype, /, domain=None, **options):
        fitted = _fit(name, domain, **{"pieces": 4, "degree": 2, **options})
        self.host, self.name, self.dtype = (
            host,
            name,
            "float64" if dtype == "float64" else "float32",
        )
        self.table, self._own = (each.fitted(fitted, self.dtype, domain) for each in (c, host))

    def __call__(self, x, order=0):
        return oracle.wide(self.host.in_role(self._own, self.name, x.astype(self.dtype), order))


def assert_close(actual, expected, dtype, size, slack=1):
    """`size` is that of the terms which cancel in the result."""
    floor = slack * min(TOLERANCE[dtype], 2e-5) * size + (6e-8 if dtype == "float16" else 0)
    error = np.abs(oracle.wide(actual) - expected)
    assert (error <= TOLERANCE[dtype] * np.abs(expected) + floor).all()


def check_softmax(c, exp, reciprocal, x, grad, axis=-1, slack=1):
    out = c.library.array(np.full(x.shape, 77, x.dtype))
    arrays = (c.array(c.library.mirror(each)[0]) for each in (x, grad))
    tables = exp.table, reciprocal.table
    c.check(c.lib.pace_softmax_backward(*tables, *arrays, axis, c.array(out), c.context()))

    def total(values):
        return values.sum(axis, keepdims=True)

    differences = x.astype(exp.dtype) - x.astype(exp.dtype).max(axis, keepdims=True)
    weights, slopes, grad = exp(differences), exp(differences, 1), oracle.wide(grad)
    scale, scale_slope = reciprocal(total(weights)), reciprocal(total(weights), 1)
    terms = (grad * scale + total(grad * weights) * scale_slope) * slopes
    greatest = differences == 0
    expected = terms - greatest * total(terms) / total(greatest)
    size = total(np.abs(grad) * weights) * scale * np.where(greatest, 1, 2 * weights * scale)
    assert_close(c.library.numpy(out), expected, x.dtype.name, size + np.abs(terms), slack)


def check_norm(c, rsqrt, x, grad, rng, centred, vector_dtype=None, wanted=(1, 1, 1)):
    dtype, width, vector_dtype = x.dtype.name, x.shape[-1], vector_dtype or x.dtype.name
    weight = rng.normal(size=width).astype(vector_dtype)
    blanks = np.full(x.shape, 77, dtype), *np.full((2, width), 77, vector_dtype)
    results = [
        c.library.array(each) if want else None for each, want in zip(blanks, wanted, strict=True)
    ]
    x_array, grad_array = (c.array(c.library.mirror(each)[0]) for each in (x, grad))
    context, size = c.context(), c.ffi.new("size_t*")
    operation = c.lib.PACE_NORM_BACKWARD, x_array.dtype, x.size, width
    c.check(c.lib.pace_row_workspace_bytes(rsqrt.table, *operation, context, size))
    c.give_workspace(context, size[0])
    inputs = rsqrt.table, x_array, c.array(c.library.array(weight))
    if centred:
        outputs = map(c.array, results)
        c.check(
            c.lib.pace_layer_norm_backward(*inputs, c.ffi.NULL, grad_array, 0.01, *outputs, context)
        )
    else:
        results[2] = None
        outputs = map(c.array, results[:2])
        c.check(c.lib.pace_rms_norm_backward(*inputs, grad_array, 0.01, *outputs, context))

    def mean(values):
        return values.mean(-1, keepdims=True)

    x, grad = oracle.wide(x).reshape(-1, width), oracle.wide(grad).reshape(-1, width)
    deviations, weighted = x - centred * mean(x), grad * oracle.wide(weight)
    scale, slope = (rsqrt(mean(deviations**2) + 0.01, order) for order in (0, 1))
    of_x = (weighted - centred * mean(weighted)) * scale
    of_x += deviations * 2 * mean(weighted * deviations) * slope
    of_weight = grad * deviations * scale
    expected = [
        (of_x, dtype, 4 * np.abs(weighted).max(-1, keepdims=True) * scale),
        (of_weight.sum(0), vector_dtype, 4 * np.abs(grad).sum(0)),
        (grad.sum(0), vector_dtype, np.abs(grad).sum(0)),
    ]
    for result, (value, own_dtype, size) in zip(results, expected, strict=True):
        if result is not None:
            loosest = "float32" if own_dtype == "float64" != dtype else own_dtype
            assert_close(c.library.numpy(result).reshape(value.shape), value, loosest, size)


def gate_gradients(c, table, x, gate, grad):
    results = [c.library.array(np.full(x.shape, 77, x.dtype)) for _ in range(2)]
    inputs = [c.library.mirror(each)[0] for each in (x, gate, grad)]
    context = c.context()
    c.give_workspace(context, c.workspace_bytes(table, 0, x.dtype.name, x.size, context))
    c.check(c.lib.pace_evaluate_backward(table, *map(c.array, inputs + results), context))
    return map(c.library.numpy, results)
