"""Each column gives the bits of the scalar table with its coefficients, whatever the layout."""

import pickle

import numpy as np
import pytest

import oracle
import pypace
from helpers import assert_same_bits, random_table, random_values


def column_table(rng, value_shape, pieces=7, degree=3, dtype="float32"):
    coeffs = rng.normal(size=(pieces, degree + 1, *value_shape))
    return oracle.round_to(coeffs, dtype), random_table(rng, pieces, degree, dtype)[1]


def values_with_specials(rng, shape, dtype):
    x = random_values(rng, shape, dtype)
    x.flat[:3] = [np.inf, np.nan, -np.inf][: x.size]
    return x


def each_column(x, coeffs, points, **modes):
    """Vector values from the oracle."""
    columns = coeffs.reshape(*coeffs.shape[:2], -1).transpose(2, 0, 1)
    values = [oracle.evaluate(x, column, points, **modes) for column in columns]
    return np.stack(values, -1).reshape(x.shape + coeffs.shape[2:])


def along_axis(x, coeffs, points, axis, **modes):
    """A column for each index, from scalar tables on the CPU, which the oracle has vouched for."""
    parts = [
        pypace.Table(coeffs[..., column], points, **modes)(part)
        for column, part in enumerate(np.moveaxis(x, axis, 0))
    ]
    return np.moveaxis(np.stack(parts), 0, axis)


@pytest.mark.parametrize("value_shape", [(1,), (3,), (16,), (37,), (2, 3)], ids=str)
def test_vector_values(library, rng, dtype, value_shape):
    coeffs, points = column_table(rng, value_shape, dtype=dtype)
    x = values_with_specials(rng, (3, 67), dtype)
    expected, table = each_column(x, coeffs, points), pypace.Table(coeffs, points)
    assert table.value_shape == value_shape
    arrays = [library.array(array) for array in (x, coeffs, points)]
    soa = library.array(coeffs.swapaxes(0, 1))
    for _ in range(2):  # The second call is cached.
        assert_same_bits(library.numpy(table(arrays[0])), expected)
        assert_same_bits(library.numpy(pypace.pwpa(*arrays)), expected)
    assert_same_bits(library.numpy(pypace.pwpa(arrays[0], soa, points, AoS=False)), expected)


@pytest.mark.parametrize("columns", [1, 2, 5, 8, 24, 63, 64, 300])
@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16"])
def test_vector_values_of_many_x(backend, rng, columns, x_dtype):
    coeffs, points = column_table(rng, (columns,), 19)
    x = values_with_specials(rng, 400_003 // columns, x_dtype)
    modes = {"origins": points[:-1], "outside": "zero"}
    expected = along_axis(np.repeat(x[:, None], columns, 1), coeffs, points, 1, **modes)
    y = pypace.Table(coeffs, points, **modes)(backend.array(x))
    assert_same_bits(backend.numpy(y), expected)


SHAPES = [
    *(((5, 3), 1), ((3, 5), 0), ((1, 1), 0), ((40,), 0), ((2, 1100), -1), ((4, 3, 2, 5), 2)),
    *(((9001, 64), 1), ((2003, 257), -1), ((70001, 3), 1), ((5, 100_003), 0)),
    *(((301, 33, 49), 1), ((3, 17, 9000), 1), ((2000, 50, 3), 1), ((257, 1999), 0)),
]


@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
def test_a_column_for_each_index(backend, rng, dtype, shape, axis):
    coeffs, points = column_table(rng, (shape[axis],), 16, dtype=dtype)
    x, gate = values_with_specials(rng, shape, dtype), random_values(rng, shape, dtype)
    expected, table = along_axis(x, coeffs, points, axis), pypace.Table(coeffs, points)
    arrays = [backend.array(array) for array in (x, coeffs, points)]
    assert_same_bits(backend.numpy(pypace.pwpa(*arrays, axis=axis)), expected)
    with np.errstate(all="ignore"):
        gated = expected * gate
    table(arrays[0], axis=axis, gate=backend.array(gate), out=arrays[0])
    assert_same_bits(backend.numpy(arrays[0]), gated)


@pytest.mark.parametrize("outside", ["extend", "clamp", "nan", "periodic", "zero"])
@pytest.mark.parametrize("degree", [0, 5])
def test_every_outside_mode_with_origins(backend, rng, outside, degree):
    coeffs, points = column_table(rng, (8,), degree=degree)
    x, modes = random_values(rng, (4099, 8)) * 2, {"origins": points[1:], "outside": outside}
    table, expected = pypace.Table(coeffs, points, **modes), each_column(x, coeffs, points, **modes)
    assert_same_bits(backend.numpy(table(backend.array(x))), expected)
    y = table(backend.array(x), axis=1)
    assert_same_bits(backend.numpy(y), np.diagonal(expected, axis1=1, axis2=2))


VIEWS = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "stepped": lambda a: a[::2, 1:, ::3],
    "reversed": lambda a: a[::-1, ::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_any_strides(backend, rng, view, axis):
    x = VIEWS[view](random_values(rng, (36, 35, 34)))
    coeffs, points = column_table(rng, (3 if axis is None else x.shape[axis],))
    expected = (
        each_column(x, coeffs, points) if axis is None else along_axis(x, coeffs, points, axis)
    )
    out = backend.mirror(np.zeros(expected.shape[::-1], "float32").T)[0]
    table = backend.mirror(coeffs.T.copy().T)[0], points
    for given in (None, out):
        y = pypace.pwpa(backend.mirror(x)[0], *table, axis=axis, out=given)
        assert_same_bits(backend.numpy(y), expected)


def test_shapes_that_are_empty_or_have_no_dimension(library):
    coeffs = np.float32([[[1, 2], [0, 0]]])
    assert library.numpy(pypace.pwpa(library.array(np.float32(3)), coeffs, [0, 1])).tolist() == [
        3,
        6,
    ]
    for value_shape, x_shape in [((2,), (0, 4)), ((0,), (4,)), ((3, 0), (4,))]:
        table = pypace.Table(np.ones((1, 2, *value_shape)), [0, 1])
        assert table(library.array(np.ones(x_shape))).shape == x_shape + value_shape


def test_lists_a_gate_and_out_for_values_of_two_dimensions():
    coeffs, out = [[[[1, 2], [3, 4]]]], np.zeros((1, 2, 2))
    assert pypace.pwpa([0.5], coeffs, [0, 1], out=out) is out
    assert out.tolist() == [coeffs[0][0]]
    assert (pypace.Table(coeffs, [0, 1])([0.5], gate=out) == out**2).all()


@pytest.mark.parametrize("value_shape", [(3,), (2, 1, 2), (0,)], ids=str)
def test_files_and_pickles(rng, tmp_path, value_shape):
    table = pypace.Table(*column_table(rng, value_shape))
    table.save(path := tmp_path / "table.json")
    assert '"version": 2' in path.read_text()
    for again in (pypace.load(path), pickle.loads(pickle.dumps(table))):
        assert_same_bits(again.local_coeffs, table.local_coeffs)


def test_bad_shapes_are_named_before_anything_is_written(library, rng):
    table, x = pypace.Table(*column_table(rng, (3,))), library.array(np.ones((2, 4), "float32"))
    out = library.array(np.zeros((2, 4), "float32"))
    with pytest.raises(ValueError, match=r"\(2, 4\); expected a length of 3"):
        table(x, axis=1, out=out)
    with pytest.raises(ValueError, match=r"out has shape \(2, 4\); expected .*\(2, 4\).* 3"):
        table(x, out=out)
    with pytest.raises(ValueError, match=r"shape \(\); with axis="):
        pypace.Table([[1.0]], [0, 1])(x, axis=0, out=out)
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        table(x, axis=2, out=out)
    with pytest.raises(ValueError, match="limit"):
        pypace.pwpa(x, np.broadcast_to(1.0, (1, 2, 2**23 + 1)), [0, 1])
    with pytest.raises(ValueError, match=r"cannot serve as rsqrt.*\(3,\)"):
        pypace.rms_norm(x, rsqrt=table)
    assert not library.numpy(out).any()


@pytest.mark.parametrize("origins_dtype", ["float16", "float32", "float64"])
def test_pwpa_with_origins(library, rng, origins_dtype):
    coeffs, points = random_table(rng, 9, 3)
    x, origins = random_values(rng, 100), points[:-1].astype(origins_dtype)
    wide = coeffs.astype(np.result_type(coeffs, origins))
    expected = oracle.evaluate(x, wide, points, origins=origins)
    arrays = [library.array(array) for array in (x, coeffs, points)]
    for given in (origins, library.mirror(np.repeat(origins, 2)[::2])[0]):
        assert_same_bits(library.numpy(pypace.pwpa(*arrays, origins=given)), expected)
    with pytest.raises(ValueError, match=r"origins .*\(8,\); expected .*\(9,\)"):
        pypace.pwpa(*arrays, origins=origins[1:])


def test_lazy_and_labelled_arrays(rng):
    da, xarray = pytest.importorskip("dask.array"), pytest.importorskip("xarray")
    table, x = pypace.Table(*column_table(rng, (3,))), random_values(rng, (4, 3))
    for axis in (None, 1):
        lazy = table(da.from_array(x, 2), axis=axis)
        assert lazy.shape == table(x, axis=axis).shape
        assert_same_bits(lazy.compute(), table(x, axis=axis))
    labelled = xarray.DataArray(x[0], {"t": [5, 6, 7]})
    assert_same_bits(table(labelled).sel(t=6).values, table(x[0, 1]))
    assert_same_bits(table(labelled.to_series()).loc[6].to_numpy(), table(x[0, 1]))
