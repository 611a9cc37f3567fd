"""A call that is made again takes a short cut, which must not bring back anything old."""

import gc
import weakref

import numpy as np
import pytest

import oracle
import pypace
from calls import MEDIUM, STEPS, check_view, evaluator, main_ways
from helpers import assert_same_bits, random_table, random_values

VIEWS = [lambda a: a, lambda a: a.T, lambda a: a[:, ::2], lambda a: a[::2], lambda a: a[1:]]


def test_layouts_and_gates_in_turn(library, rng):
    coeffs, points = random_table(rng, 9, 3)
    table = pypace.Table(coeffs, points)
    for view in VIEWS * 3:
        x, gate = (random_values(rng, (8, 8)) for _ in range(2))
        ours = view(library.array(x))
        for given, expected_gate in [
            (None, None),
            (ours, view(x)),
            (view(library.array(gate)), view(gate)),
            (library.array(view(gate)), view(gate)),
        ]:
            expected = oracle.evaluate(view(x), coeffs, points, gate=expected_gate)
            assert_same_bits(np.array(library.numpy(table(ours, gate=given))), expected)


def test_a_call_with_a_workspace_reads_its_table_afresh(library, rng):
    coeffs, points = random_table(rng, 9, 3)
    arrays = library.array(coeffs), library.array(points)
    for _ in range(3):
        x = random_values(rng, MEDIUM)
        y = pypace.pwpa(library.array(x), *arrays)
        assert_same_bits(library.numpy(y), oracle.evaluate(x, coeffs, points))
        coeffs = coeffs * 2
        arrays[0][...] *= 2


@pytest.mark.parametrize("count", [8, MEDIUM])
@pytest.mark.parametrize("points_on_host", [False, True])
def test_a_numpy_table_is_read_and_checked_afresh(library, rng, count, points_on_host):
    coeffs, points = random_table(rng, 9, 3)
    coeffs, origins = np.repeat(coeffs, 2, 1)[:, ::2], points[1:].copy()
    given = points if points_on_host else library.array(points)
    for _ in range(3):
        x = random_values(rng, count)
        y = pypace.pwpa(library.array(x), coeffs, given, origins=origins)
        assert_same_bits(library.numpy(y), oracle.evaluate(x, coeffs, points, origins=origins))
        coeffs *= 2
        origins += 1
    if points_on_host:
        points[3] = np.nan
        with pytest.raises(ValueError, match=r"\b3\b"):
            pypace.pwpa(library.array(x), coeffs, given, origins=origins)


def test_a_bad_gate_is_still_refused(library):
    table, x = pypace.Table([[1, 0]], [0, 1]), library.array(np.ones(4, "float32"))
    table(x, gate=x), table(x, gate=x)
    for gate in (np.ones(3, "float32"), np.ones(4, "float64")):
        with pytest.raises((TypeError, ValueError), match="gate"):
            table(x, gate=library.array(gate))


def test_row_operations_tell_their_settings_and_tables_apart(library, rng):
    exp, rsqrt = pypace.Table([[1.0]], [-99, 0]), pypace.Table([[-1.0, 9]], [0, 8])
    for step in range(12):
        x, weight = rng.uniform(size=(4, 4)), rng.normal(size=4)
        scale, eps, ours = 1.0 + step, step % 3, library.array(x)
        y = pypace.softmax(ours, step % 2, exp=exp, reciprocal=pypace.Table([[scale]], [0, 9]))
        assert (library.numpy(y) == scale).all()
        y = pypace.rms_norm(ours, library.array(weight), eps, rsqrt=rsqrt)
        expected = x * (9 - (x**2).mean(1, keepdims=True) - eps) * weight
        np.testing.assert_allclose(library.numpy(y), expected)
        as_weight = step % 2
        vectors = [None, library.array(weight)][:: -1 if as_weight else 1]
        y = pypace.layer_norm(ours, *vectors, eps, rsqrt=rsqrt)
        plain = (x - x.mean(1, keepdims=True)) * (9 - x.var(1, keepdims=True) - eps)
        np.testing.assert_allclose(
            library.numpy(y), plain * weight if as_weight else plain + weight
        )


def test_no_array_is_kept():
    table, x = pypace.Table([[1, 0]], [0, 1]), np.ones(4)
    arrays = [weakref.ref(array) for array in (x, table(x, gate=x), table(x, gate=x))]
    del x
    gc.collect()
    assert [array() for array in arrays] == [None] * 3


@main_ways
def test_each_out_gets_its_own_result(library, rng, way):
    table = random_table(rng, 9, 3)
    function = evaluator(way, library, *table)
    for view in VIEWS * 3:
        x = view(random_values(rng, (8, 8))).copy()
        out = view(np.zeros((8, 8), "float32")[:])
        check_view(library, function, x, oracle.evaluate(x, *table), out)


@main_ways
def test_a_bad_out_is_still_refused(library, way):
    function, array = evaluator(way, library, *STEPS), library.array(np.ones(8, "float32"))
    function(array[:4], out=array[4:]), function(array[:4], out=array[4:])
    with pytest.raises(ValueError, match="overlap"):
        function(array[:4], out=array[1:5])
    assert library.numpy(array).tolist() == [1] * 4 + [20] * 4


def test_a_read_only_out_is_still_refused():
    table, x, out = pypace.Table(*STEPS), np.ones(4), np.zeros(4)
    table(x, out=out), table(x, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        table(x + 1, out=out)
    assert out.tolist() == [20] * 4


def test_pytorch_still_guards_out(torch_library):
    table, x = pypace.Table(*STEPS), torch_library.array(np.ones(4, "float32"))
    out = x.clone()
    assert [table(x, out=out)._version for _ in range(3)] == [1, 2, 3]
    with torch_library.torch.inference_mode():
        frozen = x.clone()
    with pytest.raises(ValueError, match="read-only"):
        table(x, out=frozen)
