"""softmax, layer_norm and rms_norm against their definitions, on both back ends."""

import functools

import numpy as np
import pytest

import pypace

# Around every pack, warp and block boundary, and past what registers can hold.
WIDTHS = [1, 2, 7, 8, 15, 16, 17, 31, 63, 128, 129, 163, 513, 1000, 1281, 4099, 16384, 20483, 50257]
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 1e-5, "float64": 1e-13}
OPERATIONS = ["softmax", "layer_norm", "rms_norm"]


@functools.cache
def coarse(name, **options):
    """So coarse that a kernel which used the true function would be found out."""
    return pypace.fit(name, **{"pieces": 4, "degree": 1, **options})


def expected_softmax(x, axis=-1, exp=None, reciprocal=None):
    exp, reciprocal = exp or coarse("exp"), reciprocal or coarse("reciprocal")
    x = x.astype("float64" if x.dtype == "float64" else "float32")
    weights = exp(x - x.max(axis, keepdims=True)).astype("float64")
    return weights * reciprocal(weights.sum(axis, keepdims=True))


def expected_norm(x, weight, bias, eps, centred):
    x = x.astype("float64")
    if centred:
        x = x - x.mean(-1, keepdims=True)
    y = x * coarse("rsqrt")((x * x).mean(-1, keepdims=True) + eps)
    y = y if weight is None else y * weight.astype("float64")
    return y if bias is None else y + bias.astype("float64")


def assert_close(actual, expected, dtype, scale=0.0):
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    tolerance = EPSILON[dtype]
    floor = scale * min(tolerance, EPSILON["float32"]) + (6e-8 if dtype == "float16" else 1e-40)
    np.testing.assert_allclose(actual.astype("float64"), expected, rtol=tolerance, atol=floor)


def softmax(library, x, axis=-1, exp=None, reciprocal=None):
    exp, reciprocal = exp or coarse("exp"), reciprocal or coarse("reciprocal")
    return library.numpy(pypace.softmax(x, axis, exp=exp, reciprocal=reciprocal))


def check(library, operation, values, rng, x=None, vector_dtype=None):
    x = library.array(values) if x is None else x
    dtype = values.dtype.name
    if operation == "softmax":
        return assert_close(softmax(library, x), expected_softmax(values), dtype)
    weight, bias = rng.normal(size=(2, values.shape[-1])).astype(vector_dtype or dtype)
    rsqrt = coarse("rsqrt")
    if operation == "layer_norm":
        y = pypace.layer_norm(x, library.array(weight), library.array(bias), 0.01, rsqrt=rsqrt)
        expected = expected_norm(values, weight, bias, 0.01, True)
    else:
        y = pypace.rms_norm(x, library.array(weight), 0.01, rsqrt=rsqrt)
        expected = expected_norm(values, weight, None, 0.01, False)
    return assert_close(library.numpy(y), expected, dtype, scale=4)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_width(backend, operation, dtype, rng):
    for width in WIDTHS:
        check(backend, operation, rng.normal(0, 3, (11, width)).astype(dtype), rng)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [33, 160, 1281, 9001])
def test_enough_rows_to_fill_a_gpu(backend, operation, dtype, width, rng):
    """Few rows are spread over more threads, so this takes other paths than the test above."""
    values = rng.normal(0, 3, (13, width)).astype(dtype)
    copies = (2**24 if backend.on_gpu else 2**20) // values.size
    run = {
        "softmax": functools.partial(
            pypace.softmax, exp=coarse("exp"), reciprocal=coarse("reciprocal")
        ),
        "layer_norm": functools.partial(pypace.layer_norm, eps=0.01, rsqrt=coarse("rsqrt")),
        "rms_norm": functools.partial(pypace.rms_norm, eps=0.01, rsqrt=coarse("rsqrt")),
    }[operation]
    y = backend.numpy(run(backend.array(np.tile(values, (copies, 1))))).reshape(copies, 13, width)
    if operation == "softmax":
        expected = expected_softmax(values)
    else:
        expected = expected_norm(values, None, None, 0.01, operation == "layer_norm")
    y = y.astype("float32")
    for extreme in (y.min(0), y.max(0)):
        assert_close(extreme.astype(dtype), expected, dtype, scale=4 * (operation != "softmax"))


LAYOUTS = {
    "sliced rows": lambda a: a[:, :, 3:260],
    "shifted": lambda a: a.reshape(-1)[1 : 1 + 300 * 9].reshape(9, 300),
    "step": lambda a: a[:, :, ::2],
    "reversed": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "permuted rows": lambda a: a.transpose(1, 0, 2)[1:],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 301)),
    "one row": lambda a: a[2, 3],
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, operation, layout, dtype, rng):
    view = LAYOUTS[layout](rng.normal(0, 3, (6, 7, 301)).astype(dtype))
    check(backend, operation, view, rng, x=backend.mirror(view)[0])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_array_library(library, operation, rng):
    check(library, operation, rng.normal(0, 3, (4, 5, 96)).astype("float32"), rng)


@pytest.mark.parametrize("vector_dtype", ["float16", "bfloat16", "float32", "float64"])
def test_weights_of_another_dtype(backend, dtype, vector_dtype, rng):
    for width in (64, 203):
        values = rng.normal(0, 3, (9, width)).astype(dtype)
        check(backend, "layer_norm", values, rng, vector_dtype=vector_dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "options",
    [
        {"pieces": 1},
        {"pieces": 2, "degree": 0},
        {"pieces": 16, "degree": 3},
        {"pieces": 31},
        {"pieces": 200},
        {"degree": 5},
        {"pieces": None, "partition": (-np.log(2) / 2, -0.3, 0, 0.001, 0.002, 0.3, np.log(2) / 2)},
    ],
    ids=str,
)
def test_any_exp_table(backend, dtype, options, rng):
    exp, values = coarse("exp", **options), rng.normal(0, 3, (9, 700)).astype(dtype)
    y = softmax(backend, backend.array(values), exp=exp)
    assert_close(y, expected_softmax(values, exp=exp), dtype)


@pytest.mark.parametrize("width", [163, 1281])
@pytest.mark.parametrize("start", [0, 3])
def test_weights_beside_many_odd_rows(backend, start, width, rng):
    """Each row meets the weights at another alignment, and each thread holds several packs."""
    values = rng.normal(0, 3, (8, width)).astype("float16")
    weight, bias = (rng.normal(size=start + width).astype("float16") for _ in range(2))
    x = backend.array(np.tile(values, (2**22 // values.size if backend.on_gpu else 1, 1)))
    vectors = (backend.array(vector)[start:] for vector in (weight, bias))
    y = backend.numpy(pypace.layer_norm(x, *vectors, rsqrt=coarse("rsqrt")))
    expected = expected_norm(values, weight[start:], bias[start:], 1e-5, True)
    for rows in (y[:8], y[-8:]):
        assert_close(rows, expected, "float16", scale=4)


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_any_softmax_axis(backend, axis, dtype, rng):
    values = rng.normal(0, 3, (70, 33, 45)).astype(dtype)
    assert_close(
        softmax(backend, backend.array(values), axis), expected_softmax(values, axis), dtype
    )


@pytest.mark.parametrize("width", [5, 200, 30000])
@pytest.mark.parametrize("domain", [None, (-12, 0)])
def test_masks(backend, dtype, width, domain, rng):
    import ml_dtypes

    exp, lowest = coarse("exp", domain=domain, pieces=8), ml_dtypes.finfo(dtype).min
    values = rng.uniform(0, 4, (6, width)).astype(dtype)
    values[0, 2:], values[1, 2:], values[2, 2:] = lowest, -np.inf, -800
    values[3], values[4], values[5, -1] = lowest, -np.inf, np.nan
    y = softmax(backend, backend.array(values), exp=exp)
    assert not y[:3, 2:].astype("float64").any()
    assert_close(y[:3, :2], expected_softmax(values[:3, :2], exp=exp), dtype)
    assert_close(y[3], expected_softmax(np.zeros(width, dtype), exp=exp), dtype)
    assert np.isnan(y[4:].astype("float64")).all()


@pytest.mark.parametrize("outside", ["nan", "clamp", "extend"])
def test_a_difference_below_the_domain_gives_zero(backend, outside):
    exp = coarse("exp", domain=(-4, 0), outside=outside)
    y = softmax(backend, backend.array(np.tile(np.float32([0, -4, -4.001, -50]), 8)), exp=exp)
    assert (y.reshape(8, 4) > 0).tolist() == [[True, True, False, False]] * 8


@pytest.mark.parametrize("width", [10, 777, 30000])
def test_a_large_mean_costs_no_accuracy(backend, width, rng):
    values = (1e6 + rng.normal(size=(5, width))).astype("float32")
    y = pypace.layer_norm(backend.array(values), rsqrt=coarse("rsqrt"))
    assert_close(backend.numpy(y), expected_norm(values, None, None, 1e-5, True), "float32", 4)


def test_float64_tables_widen_the_arithmetic(backend, rng):
    exp = pypace.fit("exp", pieces=8, degree=8, dtype="float64")
    reciprocal = pypace.fit("reciprocal", pieces=32, degree=8, dtype="float64")
    values = rng.normal(0, 3, (4, 100)).astype("float32")
    exact = np.exp(values.astype("float64"))
    exact /= exact.sum(-1, keepdims=True)
    y = softmax(backend, backend.array(values), exp=exp, reciprocal=reciprocal)
    np.testing.assert_allclose(y, exact, rtol=6.1e-8)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,)])
def test_empty_arrays(library, shape):
    x = library.array(np.zeros(shape, "float32"))
    assert softmax(library, x).shape == shape
    assert library.numpy(pypace.layer_norm(x, rsqrt=coarse("rsqrt"))).shape == shape


@pytest.mark.parametrize("table_dtype", ["float16", "bfloat16", "float32"])
def test_hardware_tables_round_their_input_and_widen_their_result(backend, table_dtype, rng):
    exp, reciprocal = (
        coarse(name, degree=2, arithmetic="pace", dtype=table_dtype)
        for name in ("exp", "reciprocal")
    )
    values = rng.normal(0, 3, (7, 90)).astype("float32")
    weights = exp((values - values.max(-1, keepdims=True)).astype(table_dtype)).astype("float32")
    scale = reciprocal(weights.sum(-1, keepdims=True).astype(table_dtype)).astype("float64")
    y = softmax(backend, backend.array(values), exp=exp, reciprocal=reciprocal)
    assert_close(y, weights * scale, "float32")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_wider_than_a_cluster_holds(backend, operation, dtype, rng):
    check(backend, operation, rng.normal(0, 3, (3, 400_001)).astype(dtype), rng)
