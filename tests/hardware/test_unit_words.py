"""The parameter memory: its layout, round trips and bad words."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pypace
import unit_oracle
from pypace.hardware import from_words, to_words

SMALL = {"dtype": "float16", "degree": 0, "pieces": 4}

BFLOAT16_WORDS = unit_oracle.pack([[1], [2], [3], [4]], (-6, 0, 1), 0, 0, "bfloat16").tolist()


def small_words(bounds=(-6, 0, 1)):
    return unit_oracle.pack([[1], [2], [3], [4]], bounds, 5e-7, np.inf, "float16").tolist()


def test_the_layout():
    words = [0x3C00, 0x4000, 0x4200, 0x4400, 0x70000000, 0xF8800200, 0x77800000, 0x70000008, 0x7C00]
    assert small_words() == words
    table = from_words(words, **SMALL)
    assert table.partition_points.tolist() == [-np.inf, -6, 0, 1, np.inf]
    assert table.local_coeffs.tolist() == [[1], [2], [3], [4]]
    assert (table.arithmetic, table.outside, table.max_error) == ("pace", "extend", None)


@pytest.mark.parametrize("mode", ["pwpa", "inv", "sqrt", "rsqrt"])
@pytest.mark.parametrize("pieces", [1, 2, 32])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_words_survive_a_table_a_pickle_and_a_file(dtype, pieces, mode, rng, tmp_path):
    coeffs, bounds = rng.normal(size=(pieces, 3)), np.sort(rng.normal(size=pieces - 1))
    coeffs[0, 0] = -0.0
    words = unit_oracle.pack(coeffs, bounds, 5e-7, np.nan if mode == "pwpa" else np.inf, dtype)
    table = from_words(words, dtype=dtype, degree=2, pieces=pieces, mode=mode)
    table.save(tmp_path / "unit.json")
    for copy in (table, pickle.loads(pickle.dumps(table)), pypace.load(tmp_path / "unit.json")):
        assert to_words(copy).dtype == np.uint32
        assert to_words(copy).tolist() == words.tolist()
        assert copy.reduction == {"pwpa": None, "inv": "reciprocal"}.get(mode, mode)


def test_eps_const_may_be_missing_and_words_may_be_hex():
    short = [f"0x{word:08X}" for word in small_words()[:-1]]
    assert to_words(from_words(short, **SMALL)).tolist() == [*small_words()[:-1], 0]
    assert from_words(short, mode="rsqrt", **SMALL)(np.float16([0])) == np.float16(2**10.5)


@pytest.mark.parametrize(
    ("start", "each", "encoding"),
    [
        ("", "{:08x}\n", "ascii"),
        ("// 4 pieces\r\n\r\n", "0x{:08X}  // f00d\r\n", "utf-8-sig"),
        ("# café\n@0\n", "{:x} ", "cp1252"),
        ("/* 1 2\n 3 */", "32'h{:09_x},\r", "utf-8"),
    ],
)
def test_a_hex_file_as_people_save_it(start, each, encoding, tmp_path):
    path = tmp_path / "words.hex"
    path.write_bytes((start + "".join(map(each.format, small_words()))).encode(encoding))
    for name in (path, str(path)):
        assert to_words(from_words(name, **SMALL)).tolist() == small_words()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"/* a\nb */ 0\n3c0g", "line 3 .* '3c0g'"),
        (b"0 100000000", "line 1 .* 32-bit"),
        (b"0\n@4 0", "line 2 .* address @4"),
        (b"0\n/* 0", r"line 2 .* '/\*'"),
        ("3c00".encode("utf-16"), "UTF-8"),
        (b"", "0 words"),
        (b"0\n" * 10**6, "too many for 9 words"),
    ],
    ids=range(7),
)
def test_a_bad_hex_file_is_named(content, message, tmp_path):
    (tmp_path / "words.hex").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        from_words(tmp_path / "words.hex", **SMALL)


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (small_words()[:-2], {}, "7 words.* take 9"),
        ([*small_words(), 0], {}, "10 words"),
        (small_words(), {"pieces": 3}, "power of two"),
        (small_words(), {"pieces": 0}, "pieces is 0"),
        (small_words(), {"pieces": 2**40}, "limit"),
        (small_words(), {"degree": -1}, "degree is -1"),
        (small_words(), {"dtype": "float64"}, "float64"),
        (small_words(), {"mode": "exp"}, "mode is 'exp'"),
        (small_words((0, -6, 1)), {}, "unordered.* bound 0"),
        (small_words((-1, 0.0, -0.0)), {}, "unordered.* bound 1"),
        (small_words((0, np.nan, 1)), {}, "bound 1 .* nan"),
        ([0x3F800000, *small_words()[1:]], {}, "word 0 .* float16 coefficient"),
        (small_words(), {"dtype": "bfloat16"}, "packed for float16"),
        (small_words(), {"dtype": "float32"}, "packed for float16"),
        (small_words((-1, 0, 1)), {"dtype": "bfloat16"}, "packed for float16"),
        (BFLOAT16_WORDS, {"dtype": "float32"}, "packed for bfloat16"),
        (BFLOAT16_WORDS, {}, "word 4 .* float16 bound"),
        ([-1, *small_words()[1:]], {}, "word 0 is -1"),
        ([*small_words()[:-1], 2**32], {}, "word 8"),
        ([1.5, *small_words()[1:]], {}, "word 0 is 1.5"),
    ],
)
def test_bad_words_are_named(words, options, message):
    with pytest.raises(ValueError, match=message):
        from_words(words, **{**SMALL, **options})


def test_the_unit_cannot_hold_an_ordinary_table():
    with pytest.raises(ValueError, match="arithmetic='pace'"):
        to_words(pypace.Table(np.float32([[1, 0]]), [0, 1]))


@pytest.mark.filterwarnings("error")
@given(
    st.sampled_from(["float16", "bfloat16", "float32"]),
    st.sampled_from(["pwpa", "inv", "sqrt", "rsqrt"]),
    st.dictionaries(
        st.integers(0, 8),
        st.integers(0, 2**16 - 1)
        | st.integers(0, 2**32 - 1)
        | st.sampled_from([0x7C01, 0x7F81, 0xFFC1, 0x7F800001, 0xFF800000, 0x7F800000]),
        max_size=3,
    ),
)
def test_any_words_round_trip_or_are_refused(dtype, mode, changes):
    words = unit_oracle.pack([[1], [2], [3], [4]], [-6, 0, 1], 0.5, 1, dtype)
    words[list(changes)] = list(changes.values())
    try:
        table = from_words(words, dtype=dtype, degree=0, pieces=4, mode=mode)
    except ValueError:
        # Any coefficient that fits the format is valid, so only other changes can be refused.
        widest = 2**32 if dtype == "float32" else 2**16
        assert any(4 <= index < 8 or word >= widest for index, word in changes.items())
        return
    quiet = np.uint32({"float16": 0x200, "bfloat16": 0x40, "float32": 0x400000}[dtype])
    assert ((to_words(table) ^ words) & ~quiet).tolist() == [0] * 9  # a NaN may turn quiet
