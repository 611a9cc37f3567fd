"""Saving is exact and atomic; loading names what is wrong with a file."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pypace
from helpers import random_table, run_python, special_values
from pypace import Table

VERSION_1 = Path(__file__).with_name("version-1.json")
TEXT = VERSION_1.read_text()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.json"


def edited(**changes):
    return json.dumps({**json.loads(TEXT), **changes})


def assert_same_table(actual, expected):
    for name in ("local_coeffs", "origins", "partition_points"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )
    assert (repr(actual), actual.max_error) == (repr(expected), expected.max_error)


def test_version_1_stays_readable_and_is_what_we_write(path):
    table = pypace.load(VERSION_1)
    np.testing.assert_allclose(table([-9, 0.1, 3, 9]), [np.float32(0.1), 0.15, 4.5, 6], rtol=1e-14)
    assert (table.dtype, table.error, table.max_error) == ("float32", "abs", 0.125)
    table.save(path)
    assert path.read_text() == TEXT


def test_a_round_trip_is_exact_and_strict_json(dtype, rng, path):
    coeffs, points = random_table(rng, 7, 3, dtype, "infinite")
    coeffs.flat[:14] = special_values(dtype)
    table = Table(coeffs, points, origins=rng.normal(size=7).astype("float32"), outside="nan")
    table.save(str(path))
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert_same_table(pypace.load(str(path)), table)


@pytest.mark.parametrize("name", ["gelu", "exp"])
def test_a_fit_keeps_its_error_and_reduction(name, path):
    table = pypace.fit(name)
    table.save(path)
    assert_same_table(pypace.load(path), table)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), sort_keys=True).encode(),
        TEXT.replace(".0,", ",").encode(),
        edited(note="for the röntgen model").encode(),
    ],
    ids=["windows", "utf-16", "reformatted", "whole numbers", "extra field"],
)
def test_a_file_that_other_tools_saved_is_the_same_table(content, path):
    path.write_bytes(content)
    assert_same_table(pypace.load(path), pypace.load(VERSION_1))


DAMAGED = {
    "empty": "",
    "cut short": TEXT[:-30],
    "not JSON": "\x89PNG",
    "not a table": "[1, 2]",
    "nested too deeply": "[" * 200_000,
    "more than the limits": "[]" * 2_000_000,
    "version 3.*upgrade": edited(version=3, coeffs=None),
    "version is true": edited(version=True),
    "lacks the field 'origins'": TEXT.replace('"origins"', '"origin"'),
    "'degree' appears twice": TEXT.replace('"degree": 1', '"degree": 1, "degree": 1'),
    "dtype is 'int8'": edited(dtype="int8"),
    "outside is a list": edited(outside=[]),
    "the limit is 1048576": edited(pieces=10**12),
    "coeffs is a list of 2; expected a list of 3": edited(pieces=3),
    r"coeffs\[1\] is a list of 1": edited(coeffs=[[0, 0], [1]]),
    r"coeffs\[1\]\[0\] is null": edited(coeffs=[[0, 0], [None, 1]]),
    r"coeffs\[0\]\[1\] is 0.1, which is no float32": edited(coeffs=[[0, 0.1], [1, 1]]),
    "index 2": edited(partition_points=[0, 2, 1]),
    "max_error is -1": edited(max_error=-1),
    "both be null": edited(error=None),
    "range-reduced": edited(reduction="exp"),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_names_itself_and_the_cause(cause, path):
    path.write_bytes(DAMAGED[cause].encode("latin-1"))
    with pytest.raises(ValueError, match=rf"table\.json: .*{cause}"):
        pypace.load(path)


def test_a_huge_file_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(ValueError, match="512 MiB"):
        pypace.load(path)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["inf", "nan", "pace", "exp", "float16", "periodic", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=6,
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    changes=st.dictionaries(st.sampled_from(list(json.loads(TEXT))), JSON_VALUES, max_size=2),
    flips=st.dictionaries(st.integers(0, 200), st.integers(0, 255), max_size=1),
)
def test_any_damage_gives_a_working_table_or_a_value_error(changes, flips, path):
    content = bytearray(edited(**changes).encode())
    for place, byte in flips.items():
        content[place] = byte
    path.write_bytes(content)
    with contextlib.suppress(ValueError):
        table = pypace.load(path)
        assert table(np.zeros(3, table.dtype)).shape == (3,)


def test_a_full_disk_leaves_the_old_file_whole(path):
    path.write_text(TEXT)
    script = """if True:
        import resource, sys, numpy, pypace
        table = pypace.Table(numpy.ones((999, 4)), numpy.arange(1000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            table.save(sys.argv[1])
        except OSError as error:
            print(error)
    """
    assert "table.json" in run_python("-B", "-c", script, path)
    assert path.read_text() == TEXT
    assert os.listdir(path.parent) == [path.name]


def test_saving_follows_links_and_keeps_permissions(path):
    path.write_text("old")
    path.chmod(0o640)
    link = path.with_name("link.json")
    link.symlink_to(path)
    pypace.load(VERSION_1).save(link)
    assert link.is_symlink()
    assert (path.read_text(), path.stat().st_mode & 0o777) == (TEXT, 0o640)


def test_a_missing_file_or_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"table\.json"):
        pypace.load(path)
    with pytest.raises(FileNotFoundError, match=r"inner\.json"):
        pypace.load(VERSION_1).save(path / "inner.json")
