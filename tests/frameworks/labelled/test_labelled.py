"""Labels are kept, laziness too, and whatever else an array means is never dropped in silence."""

import numpy as np
import pytest

import pypace

SQUARE = pypace.Table([[1.0, 0, 0]], [0, 9])
VALUES = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


@pytest.fixture
def xarray():
    return pytest.importorskip("xarray")


def test_pandas_keeps_its_labels_and_dtype(pandas):
    frame = pandas.DataFrame(VALUES, index=["a", "b"], columns=["p", "q", "r"])
    pandas.testing.assert_frame_equal(SQUARE(frame), frame**2)
    pandas.testing.assert_frame_equal(SQUARE(frame, gate=frame), frame**3)
    pandas.testing.assert_series_equal(
        pypace.pwpa(frame["q"], [[1, 0, 0]], [0, 9]), frame["q"] ** 2
    )
    index = pandas.Index([2.0, 3.0], name="n")
    pandas.testing.assert_index_equal(SQUARE(index), index**2)
    normalized = pypace.rms_norm(frame, frame.loc["a"], rsqrt=(rsqrt := pypace.fit("rsqrt")))
    assert normalized.loc["b", "r"] == pypace.rms_norm(VALUES, VALUES[0], rsqrt=rsqrt)[1, 2]


def test_a_gate_in_another_order_is_refused(pandas):
    series = pandas.Series([2.0, 3], index=["a", "b"])
    with pytest.raises(ValueError, match="gate has other labels"):
        SQUARE(series, gate=series[::-1])


def test_missing_values_are_refused(pandas):
    assert SQUARE(pandas.Series([2, 3], dtype="Int64")).tolist() == [4, 9]
    with pytest.raises(TypeError, match="missing values"):
        SQUARE(pandas.Series([2, None], dtype="Float64"))


def test_xarray_keeps_its_coordinates_and_matches_dimensions_by_name(xarray):
    x = xarray.DataArray(VALUES, {"t": [10, 20]}, ("t", "c"), "speed", {"units": "m/s"})
    xarray.testing.assert_identical(SQUARE(x, gate=x.T), (x**3).drop_attrs())
    xarray.testing.assert_equal(SQUARE(x.to_dataset()), x.to_dataset() ** 2)
    xarray.testing.assert_equal(SQUARE(x.variable), x.variable**2)
    assert x.attrs == {"units": "m/s"}
    with pytest.raises(ValueError, match="gate has other labels"):
        SQUARE(x, gate=x[::-1])


def test_lazy_arrays_stay_lazy(xarray, pandas):
    dask = pytest.importorskip("dask")
    frames = pytest.importorskip("dask.dataframe")
    array, series = xarray.DataArray(VALUES), pandas.Series([2.0, 3], index=[7, 8], name="n")
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        results = SQUARE(array.chunk(1)), SQUARE(frames.from_pandas(series, 2))
    xarray.testing.assert_equal(results[0].compute(), array**2)
    pandas.testing.assert_series_equal(results[1].compute(), series**2)


class Metres(np.ndarray):
    unit = "m"


class Logarithmic(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


MEANINGFUL = {
    "unit would be lost": VALUES.view(Metres),
    "arithmetic is its own": VALUES.view(Logarithmic),
    "mask would be lost": list(np.ma.masked_less(VALUES, 2)),
}


@pytest.mark.parametrize("cause", MEANINGFUL)
def test_meaning_that_would_be_lost_is_refused(cause):
    for call in (
        lambda array: SQUARE(array),
        lambda array: SQUARE(VALUES, gate=array),
        lambda array: pypace.Table(array, [0, 1, 2]),
    ):
        with pytest.raises(TypeError, match=cause):
            call(MEANINGFUL[cause])


def test_a_quantity_is_refused_also_inside_xarray(xarray):
    quantity = pytest.importorskip("pint").Quantity(VALUES, "m")
    for x in (quantity, xarray.DataArray(quantity)):
        with pytest.raises(TypeError, match="unit would be lost"):
            SQUARE(x)


def test_a_subclass_of_plain_numbers_works(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    assert (SQUARE(np.load(tmp_path / "x.npy", mmap_mode="r")) == VALUES**2).all()
