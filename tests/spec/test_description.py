"""The one codec keeps every mode, in files, in text and in pickles."""

import json
import pickle
import struct

import numpy as np
import pytest

import pypace
from pypace._spec.arithmetics import PACE
from pypace._spec.definition import Definition
from pypace._spec.description import Description, from_text
from pypace._spec.modes import Modes

MARKED_NAN = struct.unpack(">d", bytes.fromhex("fff8400000000000"))[0]
VERSIONS = [
    (Modes(), 1),
    (Modes("periodic"), 1),
    (Modes("extend", "rsqrt", PACE, 2**-14, MARKED_NAN), 1),
    (Modes("extend", "sqrt", PACE, 0.5, -0.0), 1),
    (Modes("zero"), 2),
    (Modes(arithmetic=PACE, domain=(-np.inf, 0.1)), 2),
]


@pytest.mark.parametrize(("modes", "version"), VERSIONS)
def test_every_spelling_keeps_the_modes(modes, version, tmp_path):
    definition = Definition(np.float16([[1, 2]]), np.float16([1, 4]), None, "float16", modes)
    table, path = pypace.Table.from_definition(definition), tmp_path / "table.json"
    table.save(path)
    assert json.loads(path.read_text())["version"] == version
    for again in (
        pypace.load(path).definition,
        pickle.loads(pickle.dumps(table)).definition,
        from_text(definition.description.to_text()),
    ):
        assert json.dumps(again.modes.spell()) == json.dumps(modes.spell())


def test_text_names_only_what_is_not_the_default():
    description = Description(modes=Modes("clamp"), soa=True)
    assert (Description().to_text(), description.to_text()) == ("", "soa outside=clamp")
    planned = Description(16, 3, "bfloat16", plan_dtype="float32")
    assert from_text(planned.to_text()) == planned


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version=3", "upgrade pypace"),
        ("plan=0.0.1 pieces=2", "export it again"),
        ("colour=red", "unknown field 'colour'"),
        ("domain=2.0,1.0", "two ascending numbers"),
    ],
)
def test_text_that_cannot_be_read_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        from_text(text)
