"""grad, jvp, vmap and control flow, against the same polynomial in JAX's own operations."""

import itertools

import numpy as np
import pytest

import oracle
import pypace
from helpers import random_table, random_values
from jax_helpers import (
    assert_close,
    compiled_text,
    custom_calls,
    default_device,
    device,
    jax,
    jnp,
    plain_pwpa,
    run,
    x64,
)


@pytest.fixture
def problem(rng):
    """x, coeffs and points."""
    coeffs, points = random_table(rng, 4, 3)
    return jnp.asarray(random_values(rng, (3, 5))), jnp.asarray(coeffs), points


def loss_of(function):
    return lambda *arguments: jnp.sin(function(*arguments) / 8).sum()


def flat_hessian(outer, inner):
    return lambda f: outer(inner(loss_of(f), (0, 1)), (0, 1))


def scanned(f):
    def scan(x, other):
        return jax.lax.scan(lambda h, _: (jnp.tanh(f(h, other) / 8), h), x, length=3)[0]

    return scan


def transposed_twice(f):
    def apply(x, other):
        pullback = jax.vjp(f, x, other)[1]
        return jax.linear_transpose(pullback, x)((jnp.cos(x), jnp.cos(other)))

    return apply


def branched(f):
    def branch(x, other):
        choose = jax.vmap(lambda row, i: jax.lax.cond(i > 0, lambda: f(row, other), lambda: row))
        return choose(jnp.stack([x, -x]), jnp.arange(2))

    return branch


# Each takes a function of two arrays, whose result is like the first.
TRANSFORMS = {
    "grad-first": lambda f: jax.grad(loss_of(f)),
    "grad-second": lambda f: jax.grad(loss_of(f), 1),
    "grad-both": lambda f: jax.value_and_grad(loss_of(f), (0, 1)),
    "jvp": lambda f: lambda *primals: jax.jvp(f, primals, tuple(map(jnp.cos, primals))),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "forward-over-reverse": flat_hessian(jax.jacfwd, jax.jacrev),
    "reverse-over-reverse": flat_hessian(jax.jacrev, jax.jacrev),
    "reverse-over-forward": flat_hessian(jax.jacrev, jax.jacfwd),
    "scan": lambda f: jax.value_and_grad(loss_of(scanned(f)), (0, 1)),
    "checkpoint": lambda f: jax.grad(loss_of(jax.checkpoint(f)), (0, 1)),
    "transposed-twice": transposed_twice,
    "cond-under-vmap": lambda f: jax.value_and_grad(loss_of(branched(f)), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_pwpa_for_x_and_coefficients(name, problem):
    x, coeffs, points = problem
    ours = TRANSFORMS[name](lambda x, c: pypace.pwpa(x, c, points))
    plain = TRANSFORMS[name](lambda x, c: plain_pwpa(x, c, points))
    assert_close(jax.jit(ours)(x, coeffs), jax.jit(plain)(x, coeffs))


@pytest.mark.parametrize("name", ["grad-both", "jvp", "forward-over-reverse", "cond-under-vmap"])
def test_a_table_for_x_and_the_gate(name, problem):
    x, coeffs, points = problem
    table = pypace.Table(coeffs, points)
    ours = TRANSFORMS[name](lambda x, gate: table(x, gate=gate))
    plain = TRANSFORMS[name](lambda x, gate: plain_pwpa(x, coeffs, points) * gate)
    assert_close(jax.jit(ours)(x, jnp.cos(x)), jax.jit(plain)(x, jnp.cos(x)))


@pytest.mark.parametrize("use", ["called", "closed-over", "linearized"])
def test_each_branch_under_vmap_keeps_its_own_table(device, use, rng):
    """JAX gives the branches one array for their plans, which have the same size."""
    tables = [pypace.Table(*random_table(rng, 4, 3)) for _ in range(3)]
    x, fixed = jnp.asarray(random_values(rng, 6)), jnp.float32(0.5)
    index = np.arange(6) % 2  # no member takes the last branch

    def branch(table):
        if use == "closed-over":
            return jax.checkpoint(lambda x: x * table(fixed))
        return table if use == "called" else jax.linearize(table, fixed)[1]

    def slope(table):
        at = x if use == "called" else np.full(6, fixed)
        return table.derivative(use != "closed-over")(np.asarray(at))

    branches = list(map(branch, tables))
    each = jax.vmap(jax.grad(lambda x, i: jax.lax.switch(i, branches, x)))
    assert_close(jax.jit(each)(x, index), np.choose(index, list(map(slope, tables))))


@pytest.mark.parametrize("name", ["grad-both", "jvp", "scan"])
def test_eagerly(device, name, problem):
    x, coeffs, points = problem
    ours = TRANSFORMS[name](lambda x, c: pypace.pwpa(x, c, points))
    assert_close(ours(x, coeffs), jax.jit(ours)(x, coeffs))


def test_against_finite_differences(x64, rng):
    from jax.test_util import check_grads

    coeffs, points = random_table(rng, 3, 4, "float64")
    x = jnp.asarray((points[1:] + points[:-1]) / 2)
    check_grads(jax.jit(lambda x, c: pypace.pwpa(x, c, points)), (x, jnp.asarray(coeffs)), order=2)


def test_derivatives_up_to_and_past_the_degree(device):
    function, values = pypace.Table([[1.0, 0, 0, 0]], [0, 1]), []
    for _ in range(5):
        values.append(float(function(jnp.float32(2))))
        function = jax.grad(function)
    assert values == [8, 12, 12, 6, 0]


@pytest.mark.parametrize("layout", ["aos", "soa", "flat-soa"])
def test_gradients_in_every_dtype_and_layout(device, dtype, layout, rng):
    coeffs, points = random_table(rng, 9, 2, dtype)
    x, weights = random_values(rng, (2, 3000), dtype)
    arrange = {"aos": np.asarray, "soa": np.transpose, "flat-soa": lambda c: c.T.ravel()}[layout]
    with jax.enable_x64(dtype == "float64"):
        pullback = jax.vjp(
            lambda x, c: pypace.pwpa(x, c, points, layout == "aos"), x, arrange(coeffs)
        )[1]
        for_x, for_coeffs = pullback(jnp.asarray(weights))
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-12 if dtype == "float64" else 1e-5)
    (x_wanted, x_scale), (wanted, scale) = oracle.gradients(x, coeffs, points, weights)
    assert for_x.dtype == for_coeffs.dtype == dtype
    assert (abs(oracle.wide(for_x) - x_wanted) <= tolerance * (x_scale + 1e-4)).all()
    assert (abs(oracle.wide(for_coeffs) - arrange(wanted)) <= tolerance * arrange(scale)).all()


def test_empty_x_has_zero_gradients(device, problem):
    _, coeffs, points = problem
    gradient = jax.grad(lambda c: pypace.pwpa(jnp.ones((0, 2)), c, points).sum())(coeffs)
    assert_close(gradient, jnp.zeros_like(coeffs))


def test_numpy_x_keeps_the_gradient_for_the_coefficients(problem):
    x, coeffs, points = problem
    ours = jax.grad(lambda c: pypace.pwpa(np.asarray(x), c, points).sum())
    assert_close(ours(coeffs), jax.grad(lambda c: plain_pwpa(x, c, points).sum())(coeffs))


def test_derivatives_follow_the_outside_mode():
    table = pypace.Table([[2.0, 0.0]], [0, 1], outside="clamp")
    assert jax.vmap(jax.grad(table))(jnp.array([-1, 0.5, 2])).tolist() == [0, 2, 0]


def test_points_have_no_gradient(run, problem):
    x, coeffs, points = problem
    function = run(lambda x, c, p: pypace.pwpa(x, c, p).sum())
    for differentiate in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match="partition_points has no gradient"):
            differentiate(function, (0, 2))(x, coeffs, points)
    stopped = jax.grad(lambda p: function(x, coeffs, jax.lax.stop_gradient(p)))
    assert not stopped(points).any()
    assert jax.grad(function)(x, coeffs, jnp.asarray(points)).any()


@pytest.mark.parametrize("axes", list(itertools.product([None, 1], [None, 2], [None, 0]))[1:])
def test_vmap_over_any_arguments(device, axes, rng):
    members = [(random_values(rng, (2, 7)), *random_table(rng, 4, 2)) for _ in range(3)]
    arguments = [
        jnp.asarray(each[0] if axis is None else np.stack(each, axis))
        for each, axis in zip(zip(*members, strict=True), axes, strict=True)
    ]

    def results(f):
        mapped, argnums = jax.vmap(f, axes), (0, 1)
        each = jax.vmap(jax.grad(loss_of(f), argnums), axes)
        return jax.jit(lambda *a: (mapped(*a), each(*a), jax.grad(loss_of(mapped), argnums)(*a)))

    assert_close(results(pypace.pwpa)(*arguments), results(plain_pwpa)(*arguments))


@pytest.mark.parametrize("axes", list(itertools.product([(0, None), (None, 0), (0, 0)], repeat=2)))
def test_nested_vmap(axes, problem, rng):
    shapes = [(5,), (4, 4)]
    for size, level in zip((2, 3), axes, strict=True):
        shapes = [s if axis is None else (size, *s) for s, axis in zip(shapes, level, strict=True)]
    arguments = [random_values(rng, shape) for shape in shapes]

    def results(f):
        mapped = jax.vmap(jax.vmap(lambda x, c: f(x, c, problem[2]), axes[0]), axes[1])
        return jax.jit(jax.value_and_grad(loss_of(mapped), (0, 1)))(*arguments)

    assert_close(results(pypace.pwpa), results(plain_pwpa))


def test_vmap_over_x_is_one_call_with_no_transposition(problem):
    x, coeffs, points = problem
    text = compiled_text(jax.vmap(pypace.Table(coeffs, points), 1, 1), x)
    assert custom_calls(text) == ["pace_evaluate"]
    assert "transpose(" not in text


def test_backward_is_one_kernel_and_keeps_only_inputs(device, problem):
    x, coeffs, points = problem
    for function, arguments, kernel in [
        (pypace.Table(coeffs, points), (x,), "pace_evaluate"),
        (lambda x, c: pypace.pwpa(x, c, points), (x, coeffs), "pace_gradient"),
    ]:
        text = compiled_text(lambda g, *a, f=function: jax.vjp(f, *a)[1](g), x, *arguments)
        assert custom_calls(text) == [kernel]
        assert " multiply(" not in text
        kept = [a for a in jax.tree.leaves(jax.vjp(function, *arguments)[1]) if a.shape == x.shape]
        assert len(kept) == 1
        assert np.array_equal(kept[0], x)
