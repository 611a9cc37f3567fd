"""Sharded arrays stay sharded, on four CPU devices."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits, random_table, random_values, run_python
from jax_helpers import assert_close, compiled_text, default_device, jax, jnp, plain_pwpa

P, AxisType = jax.P, jax.sharding.AxisType
SPECS = [P("a", "b"), P(("b", "a")), P(None, "b")]


def new_mesh(axis_type=AxisType.Auto):
    if len(jax.devices("cpu")) < 4:
        pytest.skip("JAX has fewer than four CPU devices")
    devices = np.array(jax.devices("cpu"))[[2, 0, 3, 1]].reshape(2, 2)
    return jax.sharding.Mesh(devices, ("a", "b"), axis_types=(axis_type,) * 2)


@pytest.fixture(params=["auto", "explicit", "explicit-set"])
def mesh(request):
    """A mesh of either kind, which may also be made the current one."""
    mesh = new_mesh(AxisType.Auto if "auto" in request.param else AxisType.Explicit)
    with jax.set_mesh(mesh) if "set" in request.param else contextlib.nullcontext():
        yield mesh


@contextlib.contextmanager
def configured(**options):
    previous = {name: getattr(jax.config, name) for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)


@pytest.fixture
def problem(rng):
    return random_values(rng, (8, 12)), *random_table(rng, 5, 3)


def shard(array, mesh, spec):
    return jax.device_put(array, jax.NamedSharding(mesh, spec))


def assert_no_gather(function, *arguments, adds=False):
    text = compiled_text(function, *arguments)
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in text
    assert ("all-reduce" in text) == adds


def assert_sharded_like(result, x):
    assert result.sharding.is_equivalent_to(x.sharding, x.ndim)


def assert_gradients(gradients, x, coeffs, points, weights):
    expected = [g.astype(np.float32) for g, _ in oracle.gradients(x, coeffs, points, weights)]
    assert_close(list(gradients), expected)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_values(mesh, spec, problem):
    host_x, coeffs, points = problem
    x, table = shard(host_x, mesh, spec), pypace.Table(coeffs, points)
    for function, gate in [
        (table, None),
        (lambda x: table(x, gate=x), host_x),
        (lambda x: table(x, gate=host_x), host_x),
        (lambda x: pypace.pwpa(x, coeffs, points), None),
        (jax.vmap(table), None),
    ]:
        for result in (function(x), jax.jit(function)(x)):
            assert_sharded_like(result, x)
            assert_same_bits(np.asarray(result), oracle.evaluate(*problem, gate=gate))
        assert_no_gather(function, x)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_coefficient_gradients_are_summed_across_shards(mesh, spec, problem):
    host_x, coeffs, points = problem
    x, weights = shard(host_x, mesh, spec), shard(np.cos(host_x), mesh, spec)

    def backward(x, coeffs, weights):
        return jax.vjp(lambda x, c: pypace.pwpa(x, c, points), x, coeffs)[1](weights)

    for given in (coeffs, shard(coeffs, mesh, P())):
        for gradients in (backward(x, given, weights), jax.jit(backward)(x, given, weights)):
            assert_sharded_like(gradients[0], x)
            assert_gradients(gradients, *problem, np.cos(host_x))
    assert_no_gather(backward, x, coeffs, weights, adds=True)


@pytest.mark.parametrize("spec", SPECS[:2], ids=str)
def test_gradients_for_each_example(mesh, spec, problem):
    host_x, coeffs, points = problem
    each = jax.vmap(jax.grad(lambda c, x: pypace.pwpa(x, c, points).sum()), (None, 0))
    arguments = shard(coeffs, mesh, P()), shard(host_x, mesh, spec)
    expected = [oracle.gradients(row, coeffs, points, np.ones(12))[1][0] for row in host_x]
    assert_close(jax.jit(each)(*arguments), np.float32(expected))
    assert_no_gather(each, *arguments, adds=spec == P("a", "b"))


def test_sharded_coefficients(mesh, problem):
    host_x, coeffs, points = problem
    x, sharded = shard(host_x, mesh, P("a")), shard(coeffs, mesh, P(None, "b"))
    backward = jax.jit(jax.grad(lambda x, c: pypace.pwpa(x, c, points).sum(), (0, 1)))
    assert_gradients(backward(x, sharded), *problem, np.ones_like(host_x))
    np.testing.assert_array_equal(pypace.Table(sharded, points).local_coeffs, coeffs)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", ["ab", "a"])
def test_shard_map(manual, check_vma, problem):
    host_x, coeffs, points = problem
    mesh, table = new_mesh(), pypace.Table(coeffs, points)
    x, spec = shard(host_x, mesh, P("a", "b")), P(*manual)
    mapped = jax.shard_map(
        lambda x, c: (pypace.pwpa(x, c, points) + table(x)) / 2,
        mesh=mesh,
        in_specs=(spec, P()),
        out_specs=spec,
        axis_names=set(manual),
        check_vma=check_vma,
    )
    backward = jax.grad(lambda x, c: mapped(x, c).sum(), (0, 1))
    for run in [jax.jit] + [lambda f: f] * (manual == "ab" and check_vma):
        assert_same_bits(np.asarray(run(mapped)(x, coeffs)), oracle.evaluate(*problem))
        for_x, for_coeffs = run(backward)(x, coeffs)
        assert_gradients((for_x, for_coeffs * 2), *problem, np.ones_like(host_x))
    assert_no_gather(mapped, x, coeffs)
    if manual == "ab":
        assert_no_gather(backward, x, coeffs, adds=True)


def test_pmap(problem):
    host_x, coeffs, points = problem
    x, devices = host_x.reshape(4, -1), list(new_mesh().devices.flat)
    result = jax.pmap(pypace.Table(coeffs, points), devices=devices)(x)
    assert_same_bits(np.asarray(result), oracle.evaluate(x, coeffs, points))


@pytest.mark.parametrize("shardy", [True, False])
@pytest.mark.parametrize("change", ["reshape", "uneven"])
def test_shardings_that_arise_inside_a_program(change, shardy, problem):
    host_x, coeffs, points = problem
    mesh = jax.sharding.Mesh(new_mesh().devices.ravel(), ("a",))
    x = shard(host_x, mesh, P("a"))

    def loss(function, coeffs, x):
        if change == "reshape":  # splits the mesh's one axis over two of the array's
            return function(x.reshape(2, 4, 12), coeffs, points).sum()
        x = jax.lax.with_sharding_constraint(x[:5] + 1, jax.NamedSharding(mesh, P("a")))
        return function(x, coeffs, points).sum()

    with configured(jax_use_shardy_partitioner=shardy):
        ours = jax.grad(lambda c, x: loss(pypace.pwpa, c, x))
        plain = jax.grad(lambda c, x: loss(plain_pwpa, c, x))
        assert_close(jax.jit(ours)(coeffs, x), jax.jit(plain)(coeffs, x))
        assert "all-gather" not in compiled_text(ours, coeffs, x)


def test_uneven_shards_on_a_mesh_with_both_kinds_of_axis(problem):
    host_x, coeffs, points = problem
    axis_types = AxisType.Explicit, AxisType.Auto
    mesh = jax.sharding.Mesh(new_mesh().devices, ("a", "b"), axis_types=axis_types)

    def loss(coeffs, x):
        x = jax.lax.with_sharding_constraint(x[:, :7] + 1, P(None, "b"))
        return pypace.pwpa(x, coeffs, points).sum()

    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(loss))(coeffs, shard(host_x, mesh, P("a")))
    expected, _ = oracle.gradients(host_x[:, :7] + 1, coeffs, points, np.ones((8, 7)))[1]
    assert_close(gradient, np.float32(expected))


def test_one_table_follows_x_from_device_to_device(problem):
    host_x, coeffs, points = problem
    table, x, mesh = pypace.Table(coeffs, points), jnp.asarray(host_x), new_mesh()
    with jax.default_device(jax.devices("cpu")[0]), jax.set_mesh(mesh):
        table(x)
    assert table(x).devices() == x.devices()
    assert not table(x).committed
    for device in jax.devices("cpu"):
        assert table(jax.device_put(x, device)).devices() == {device}


def test_row_operations(mesh, rng):
    exp, reciprocal, rsqrt = (pypace.fit(name, pieces=4) for name in ("exp", "reciprocal", "rsqrt"))
    host_x, weight = random_values(rng, (4, 6, 8)), random_values(rng, 8)
    for function, whole_rows in [
        (lambda x: pypace.softmax(x, 1, exp=exp, reciprocal=reciprocal), P("a", None, "b")),
        (lambda x: pypace.layer_norm(x, weight, weight, rsqrt=rsqrt), P("a", "b")),
    ]:
        backward = jax.jit(jax.grad(lambda x, f=function: (f(x) ** 3).sum()))
        expected_gradient = backward(shard(host_x, mesh, P()))
        x = shard(host_x, mesh, whole_rows)
        assert_sharded_like(function(x), x)
        assert_no_gather(function, x)
        assert_no_gather(backward, x)
        for spec in (whole_rows, P(None, "a", "b")):
            x = shard(host_x, mesh, spec)
            assert_close(function(x), function(host_x))
            assert_close(backward(x), expected_gradient, 1e-4)


def test_a_norms_weight_may_be_sharded(rng):
    rsqrt, mesh = pypace.fit("rsqrt", pieces=4), new_mesh(AxisType.Explicit)
    x, weight = random_values(rng, (4, 8)), random_values(rng, 8)
    backward = jax.jit(
        jax.grad(lambda x, w: (pypace.layer_norm(x, w, w, rsqrt=rsqrt) ** 3).sum(), (0, 1))
    )
    expected = backward(x, weight)
    with jax.set_mesh(mesh):
        assert_close(backward(shard(x, mesh, P("a")), shard(weight, mesh, P("a"))), expected)


def test_partial_sums_are_refused(problem):
    """Each device would evaluate its own part, or count a gradient that all of them have."""
    host_x, coeffs, points = problem
    table, mesh = pypace.Table(coeffs, points), new_mesh(AxisType.Explicit)

    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P())
    def on_parts(x):
        return jax.lax.psum(table(jax.lax.pcast(x, "a", to="unreduced")), "a")

    for function, message in [
        (on_parts, "x is unreduced"),
        (lambda x: table(jnp.dot(x.T, x, out_sharding=P(unreduced={"a"}))), "x is unreduced"),
        (lambda x: table(x, gate=jax.sharding.reshard(x, P(reduced={"a"}))), "reduced along"),
    ]:
        with jax.set_mesh(mesh), pytest.raises(ValueError, match=message):
            jax.jit(function)(shard(host_x, mesh, P("a")))


def test_an_eager_call_passes_a_transfer_guard(problem):
    host_x, coeffs, points = problem
    x = shard(host_x, new_mesh(), P("a"))
    with jax.transfer_guard("disallow"):
        result = pypace.Table(coeffs, points)(x)
    assert_same_bits(np.asarray(result), oracle.evaluate(*problem))


def test_the_persistent_cache_tells_calls_apart(problem, tmp_path, request):
    """Leaving the callbacks' address out of the key acts like an address that is used again."""
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    host_x, coeffs, points = problem
    x, rsqrt = shard(host_x, new_mesh(), P("a")), pypace.fit("rsqrt", pieces=4)
    square = coeffs[:4]
    request.addfinalizer(reset_cache)
    reset_cache()
    with configured(
        jax_compilation_cache_dir=str(tmp_path),
        jax_persistent_cache_min_compile_time_secs=0,
        jax_remove_custom_partitioning_ptr_from_cache_key=True,
    ):
        for function in [
            lambda x: pypace.pwpa(x, square, points[:5]),
            lambda x: pypace.pwpa(x, square, points[:5], AoS=False),
            lambda x: pypace.rms_norm(x, eps=1, rsqrt=rsqrt),
            lambda x: pypace.rms_norm(x, eps=2, rsqrt=rsqrt),
            lambda x: pypace.layer_norm(x, eps=2, rsqrt=rsqrt),
        ]:
            assert_close(function(x), function(host_x))
    assert len(list(tmp_path.glob("*-cache"))) >= 5


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    script = Path(__file__).with_name("jax_ranks.py")
    with ThreadPoolExecutor(2) as pool:
        printed = pool.map(
            lambda rank: run_python(script, port, rank, env=env, timeout=120), range(2)
        )
        assert all("passed" in text for text in printed)
