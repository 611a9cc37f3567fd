"""Values, errors and the compiled program, eagerly and under jit."""

import gc
import weakref

import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits, probes, random_table, random_values, run_python
from jax_helpers import (
    assert_close,
    compiled_text,
    custom_calls,
    default_device,
    device,
    jax,
    jnp,
    run,
)


def assert_bits(actual, expected):
    assert isinstance(actual, jax.Array)
    assert_same_bits(np.asarray(actual), expected)


def test_every_call_gives_the_oracles_bits(device, run, dtype, rng):
    coeffs, points = random_table(rng, 19, 3, dtype)
    x = probes(rng, points, dtype)
    expected = oracle.evaluate(x, coeffs, points)
    with jax.enable_x64(dtype == "float64"):
        arrays = jnp.asarray(x), jnp.asarray(coeffs), jnp.asarray(points)
        result = run(pypace.Table(coeffs, points))(arrays[0])
        assert result.devices() == {device}
        assert_bits(result, expected)
        assert_bits(run(pypace.pwpa)(*arrays), expected)
        assert_bits(run(pypace.pwpa_base)(*arrays), expected)
        assert_bits(run(lambda x: pypace.pwpa(x, coeffs, points))(arrays[0]), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_arrays(device, dtype, rng):
    """They are large enough for a GPU to use its workspace."""
    coeffs, points = random_table(rng, 300, 3)
    x = random_values(rng, 2**22 + 3, dtype)
    expected = pypace.pwpa(x, coeffs, points)
    assert_bits(jax.jit(pypace.pwpa)(x, coeffs, points), expected)
    assert_bits(jax.jit(pypace.Table(coeffs, points))(x), expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 3, 5)])
def test_shapes(device, run, shape, rng):
    coeffs, points = random_table(rng, 5, 2)
    x = random_values(rng, shape)
    transposed = run(lambda x: pypace.pwpa(x.T, coeffs, points).T)
    assert_bits(transposed(jnp.asarray(x)), oracle.evaluate(x, coeffs, points))


@pytest.mark.parametrize("flat", [False, True])
def test_layouts(device, run, flat, rng):
    coeffs, points = random_table(rng, 5, 2)
    x = random_values(rng, 50)
    given = jnp.asarray(coeffs.ravel() if flat else coeffs)
    soa = run(lambda c: pypace.aos2soa(c, 2))(given)
    assert_bits(soa, np.ascontiguousarray(coeffs.T))
    soa = soa.ravel() if flat else soa
    assert_bits(run(lambda c: pypace.soa2aos(c, 2))(soa), coeffs)
    for aos, layout in ((True, given), (False, soa)):
        result = run(lambda c, aos=aos: pypace.pwpa(jnp.asarray(x), c, points, aos))(layout)
        assert_bits(result, oracle.evaluate(x, coeffs, points))


@pytest.mark.parametrize("outside", ["extend", "clamp", "nan"])
def test_gate_origins_and_outside(device, run, outside, rng):
    coeffs, points = random_table(rng, 7, 3)
    options = {"origins": points[:-1], "outside": outside}
    x, gate = random_values(rng, (2, 200), "float16")
    table = pypace.Table(coeffs, points, **options)
    result = run(lambda x, gate: table(x, gate=gate))(jnp.asarray(x), jnp.asarray(gate))
    assert_bits(result, oracle.evaluate(x, coeffs, points, gate=gate, **options))


def test_float64_tables_are_not_narrowed_without_x64(device, run, rng):
    coeffs, points = random_table(rng, 40, 3, "float64")
    x = probes(rng, points, "float32")
    expected = oracle.evaluate(x, coeffs, points)
    assert_bits(run(pypace.Table(coeffs, points))(jnp.asarray(x)), expected)
    assert_bits(run(lambda x: pypace.pwpa(x, coeffs, points.tolist()))(jnp.asarray(x)), expected)
    narrow = coeffs.astype(np.float32)
    traced = run(lambda x, coeffs: pypace.pwpa(x, coeffs, points))
    assert_bits(traced(jnp.asarray(x), jnp.asarray(narrow)), oracle.evaluate(x, narrow, points))


def test_float64_arrays_that_outlive_enable_x64(device, rng):
    coeffs, points = random_table(rng, 5, 3, "float64")
    x = random_values(rng, 20, "float64")
    with jax.enable_x64():
        arrays = jnp.asarray(x), jnp.asarray(coeffs)
    y, pullback = jax.vjp(lambda x, c: pypace.pwpa(x, c, points), *arrays)
    assert_bits(y, oracle.evaluate(x, coeffs, points))
    expected = [gradient for gradient, _ in oracle.gradients(x, coeffs, points, x)]
    assert_close(list(pullback(arrays[0])), expected, 1e-12)


def test_subnormals_survive(device, run):
    x = np.float32([1e-40, -3e-45])
    assert_bits(run(pypace.Table(np.float32([[1, 0]]), [-1, 1]))(jnp.asarray(x)), x)


def test_host_tables_are_read_afresh_and_at_once(device):
    coeffs, x = np.ones((1, 1), np.float32), jnp.zeros(2**16)
    results = []
    for value in range(5):
        coeffs[:] = value
        results.append(pypace.pwpa(x, coeffs, [0, 1]))
    assert [float(result[-1]) for result in results] == [0, 1, 2, 3, 4]


def test_a_table_on_the_host_serves_x_anywhere(device, rng):
    coeffs, points = random_table(rng, 5, 2)
    x = random_values(rng, 9)
    table = jax.device_put((coeffs, points), jax.devices("cpu")[-1])
    assert_bits(pypace.pwpa(jax.device_put(x, device), *table), oracle.evaluate(x, coeffs, points))


def test_numpy_x_with_a_traced_table_or_gate(rng):
    coeffs, points = random_table(rng, 5, 2)
    x, gate = random_values(rng, (2, 9))
    result = jax.jit(lambda c, p: pypace.pwpa(x, c, p))(coeffs, points)
    assert_bits(result, oracle.evaluate(x, coeffs, points))
    result = jax.jit(lambda gate: pypace.Table(coeffs, points)(x, gate=gate))(gate)
    assert_bits(result, oracle.evaluate(x, coeffs, points, gate=gate))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_table_from_jax_arrays(device, dtype, rng):
    coeffs, points = random_table(rng, 5, 2, dtype)
    table = pypace.Table(jnp.asarray(coeffs), jnp.asarray(points))
    assert table.dtype == dtype
    np.testing.assert_array_equal(table.local_coeffs, coeffs.astype(np.float32))
    with pytest.raises(TypeError, match=r"coeffs is traced.*pwpa"):
        jax.jit(lambda coeffs: pypace.Table(coeffs, points).pieces)(coeffs)


@pytest.mark.parametrize("points", [[0, 2, 1, 3], [0, np.nan, 2, 3], [0, 1, np.inf, np.inf]])
def test_bad_points(device, points):
    x, coeffs, points = jnp.linspace(0, 3, 7), jnp.ones((3, 2)), np.float32(points)
    for on_host in (points, jax.device_put(points, jax.devices("cpu")[0])):
        with pytest.raises(ValueError, match=r"index [12]"):
            pypace.pwpa(x, coeffs, on_host)
        with pytest.raises(ValueError, match=r"index [12]"):
            jax.jit(lambda x, on_host=on_host: pypace.pwpa(x, coeffs, on_host))(x)
    assert np.isnan(jax.jit(pypace.pwpa)(x, coeffs, points)).all()
    gradients = jax.jit(jax.grad(lambda *a: pypace.pwpa(*a).sum(), (0, 1)))(x, coeffs, points)
    assert all(np.isnan(gradient).all() for gradient in gradients)
    batch = jnp.stack([jnp.arange(4.0), points])
    good, bad = jax.vmap(pypace.pwpa, (None, None, 0))(x, coeffs, batch)
    assert np.array_equal(good, x + 1)
    assert np.isnan(bad).all()


def test_what_cannot_be_done_is_an_error(run):
    table, x = pypace.Table([[1.0, 0.0]], [0, 1]), jnp.ones(3)
    for call, error, message in [
        (lambda x: table(x, out=x), ValueError, "out=.*JAX"),
        (lambda x: table(x, stream=0), ValueError, "stream=.*JAX"),
        (lambda x: table(x.astype(int)), TypeError, "int32"),
        (lambda x: table(x, gate=x[:2]), ValueError, r"gate has shape \(2,\)"),
        (lambda x: table(x, gate=x.astype("float16")), ValueError, "gate has dtype float16"),
        (lambda x: pypace.pwpa(x, jnp.ones((2, 3)), jnp.arange(4.0)), ValueError, r"\(2, 3\)"),
        (lambda x: pypace.pwpa(x, jnp.ones((1, 3), int), [0, 1]), TypeError, "coeffs.*int32"),
        (lambda x: pypace.aos2soa(x), ValueError, "degree"),
    ]:
        with pytest.raises(error, match=message):
            run(call)(x)


def test_a_jax_array_is_never_written():
    out = jnp.zeros(3)
    with pytest.raises(ValueError, match="out is"):
        pypace.pwpa(np.ones(3, np.float32), [[1.0]], [0, 1], out=out)
    assert not out.any()


def test_the_program_is_one_custom_call_and_no_copy(device, rng):
    coeffs, points = random_table(rng, 16, 3)
    x = jnp.ones((64, 64))
    for function in (pypace.Table(coeffs, points), lambda x: pypace.pwpa(x, coeffs, points)):
        text = compiled_text(function, x)
        assert custom_calls(text) == ["pace_evaluate"]
        assert " copy(" not in text
        assert " fusion(" not in text


def test_repeated_runs_see_new_input(device, rng):
    """XLA replays a program like this one as a CUDA graph."""
    coeffs, points = random_table(rng, 16, 1)
    table = pypace.Table(coeffs, points)

    def chain(x):
        for _ in range(6):
            x = table(-x)
        return x

    compiled = jax.jit(chain)
    for x in random_values(rng, (4, 1000)):
        assert_bits(compiled(x), chain(x))


def test_with_jit_disabled():
    with jax.disable_jit():
        assert pypace.Table([[2.0, 1.0]], [0, 1])(jnp.ones(1)) == 3


def test_eager_calls_compile_once_for_like_tables(rng, caplog):
    x = jnp.ones(17)
    for logged in (False, True):
        table = pypace.Table(*random_table(rng, 11, 2))
        with jax.log_compiles(logged):
            table(x)
            jax.vmap(jax.grad(table))(x)
    assert "Compiling" not in caplog.text


def test_an_exported_program_serves_any_size(device, rng):
    coeffs, points = random_table(rng, 5, 3)
    table = pypace.Table(coeffs, points)
    gradient = jax.grad(lambda x, c: pypace.pwpa(x, c, points).sum(), 1)
    allowed = map(jax.export.DisabledSafetyCheck.custom_call, ["pace_evaluate", "pace_gradient"])
    exported = jax.export.export(
        jax.jit(lambda x: (table(x), gradient(x, coeffs))),
        platforms=["cuda" if device.platform == "gpu" else "cpu"],
        disabled_checks=list(allowed),
    )(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    for size in (3, 5000):
        x = random_values(rng, size)
        y, sums = exported.call(x)
        assert_bits(y, oracle.evaluate(x, coeffs, points))
        assert_close(sums, np.float32(oracle.gradients(x, coeffs, points, np.ones(size))[1][0]))


def test_a_program_from_another_version_is_refused(monkeypatch):
    """Its plans may be laid out in another way."""
    table = pypace.Table([[2.0, 1.0]], [0, 1])
    monkeypatch.setattr("pypace._frameworks.jax.ffi.VERSION", "0.0.0")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="this version of pypace"):
        jax.jit(table)(jnp.ones(1)).block_until_ready()


def test_a_dropped_table_frees_its_memory(device, rng):
    x = jnp.ones(5)
    jax.clear_caches()
    gc.collect()
    before = len(jax.live_arrays())
    table = pypace.Table(*random_table(rng, 16, 3))
    table(x)
    jax.grad(lambda x, table=table: table(x).sum())(x)
    jax.jit(lambda x, table=table: table(x))(x)
    references = weakref.ref(table), weakref.ref(table.local_coeffs)
    del table
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert len(jax.live_arrays()) == before


def test_a_first_call_inside_a_trace_caches_no_tracer():
    table, x = pypace.Table([[2.0, 1.0]], [0, 1]), jnp.ones(1)
    with jax.checking_leaks():
        assert jax.jit(lambda: table(x))() == 3
    assert table(x) == 3


def test_jax_may_be_imported_after_pypace():
    script = (
        "import sys, pypace; t = pypace.Table([[2.0, 1.0]], [0, 1]); t(1.0);"
        "assert 'jax' not in sys.modules; import jax; print(t(jax.numpy.ones(())))"
    )
    assert run_python("-c", script).strip() == "3.0"
