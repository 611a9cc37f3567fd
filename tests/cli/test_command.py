"""The pypace command, and its exports run from C."""

import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import pypace
from helpers import assert_same_bits, compile_against_libpace, probes, run_python

# Evaluates the exported table on the numbers in standard input.
PROGRAM = """
#include <stdio.h>
#include "table.h"
#include "table.h"
int main(void) {{
  static double x[4096], y[4096];
  pace_table table = {name}_table();
  size_t count = fread(x, {size}, 4096, stdin);
  if (pace_evaluate_contiguous(&table, table.coeffs_dtype, (int64_t)count, x, y, NULL)) return 1;
  return fwrite(y, {size}, count, stdout) != count;
}}
"""
PROGRAM_WITH_COLUMNS = """
#include <stdio.h>
#include "table.h"
int main(void) {
  double inputs[] = {0.5, 1.5}, values[8];
  int64_t shape[] = {2, 4};
  pace_table table = table_table();
  pace_array x = {inputs, PACE_FLOAT64, 1, shape, NULL}, y = {values, PACE_FLOAT64, 2, shape, NULL};
  return pace_evaluate(&table, &x, NULL, &y, NULL) || fwrite(values, 8, 8, stdout) != 8;
}
"""


def test_info_as_a_module():
    printed = run_python("-m", "pypace", "info")
    assert pypace.__version__ in printed
    assert "back ends: cpu" in printed
    assert "devices: cpu" in printed


def test_fit_saves_the_table_and_its_plot(command, tmp_path):
    pytest.importorskip("matplotlib")
    table = pypace.fit("gelu", pieces=16, degree=2)
    assert command("fit gelu --pieces 16 --degree 2 -o g.json --plot g.png") == (
        0,
        f"{table}\n",
        "",
    )
    np.testing.assert_array_equal(pypace.load("g.json").local_coeffs, table.local_coeffs)
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


def test_fit_finds_functions_in_modules(command, tmp_path):
    assert command("fit scipy.special:j0 --domain -1e1 10 --tol 1e-10 -o j0.json")[0] == 0
    x = np.linspace(-10, 10, 999)
    np.testing.assert_allclose(pypace.load("j0.json")(x), special.j0(x), rtol=0, atol=1e-10)
    (tmp_path / "own_functions.py").write_text("def square(x):\n    return x * x\n")
    assert command("fit own_functions:square --points -1 0 2 --outside clamp -o s.json")[0] == 0
    assert pypace.load("s.json")([-3, 1.5]) == pytest.approx([1, 2.25])


@pytest.mark.parametrize(
    ("options", "language"),
    [
        ("gelu", "c99"),
        ("gelu --dtype bfloat16", "c++17"),
        ("exp --tol 1e-13", "c99"),
        ("math:sin --domain 100 110 --dtype float16 --outside periodic", "c99"),
        ("math:cos --domain -1 2 --outside zero", "c99"),
        ("rsqrt --pieces 2 --dtype float16 --arithmetic pace", "c99"),
        ("gelu --pieces 3 --fixed 10,6 9", "c99"),
    ],
)
def test_an_exported_header_gives_pythons_bits(options, language, command, tmp_path, rng):
    assert command(f"fit {options} -o t.json")[0] == 0
    assert command("export t.json --format c -o table.h") == (0, "", "")
    table = pypace.load("t.json")
    x = probes(rng, table.partition_points, table.dtype)
    source = tmp_path / "main.c"
    source.write_text(PROGRAM.format(name="table", size=x.itemsize))
    program = compile_against_libpace(source, tmp_path, language)
    output = subprocess.run([program], input=x.tobytes(), capture_output=True, check=True).stdout
    assert_same_bits(np.frombuffer(output, x.dtype), table(x), x)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('a */ "b"\n#error c\\', "a_b_error_c"),
        ("2nd-try", "my_2nd_try"),
        ("pace", "my_pace"),
        ("é", "my"),
    ],
)
def test_any_name_becomes_a_plain_identifier(text, name, command, tmp_path):
    pypace.Table([[1.0]], [0, 1]).save("t.json")
    assert command("export t.json -o table.h --name", text)[0] == 0
    source = tmp_path / "main.c"
    source.write_text(PROGRAM.format(name=name, size=8))
    assert compile_against_libpace(source, tmp_path).exists()


def test_a_header_holds_a_tables_columns(command, tmp_path, rng):
    (table := pypace.Table(rng.normal(size=(2, 3, 2, 2)), [0, 1, 2], origins=[0, 1])).save("t.json")
    assert command("export t.json -o table.h")[0] == 0
    (source := tmp_path / "main.c").write_text(PROGRAM_WITH_COLUMNS)
    output = subprocess.check_output([compile_against_libpace(source, tmp_path)])
    assert output == table([0.5, 1.5]).tobytes()


def test_the_inline_format_is_the_tables_source(command):
    (table := pypace.fit("exp")).save("exp.json")
    assert command("export exp.json --format inline") == (0, table.source("my_exp"), "")
    assert command("export exp.json --format inline --name quick")[1] == table.source("quick")


def test_export_prints_the_units_words(command):
    assert command("fit tanh --pieces 4 --arithmetic pace -o t.json")[0] == 0
    status, printed, _ = command("export t.json --format pace")
    words = pypace.hardware.to_words(pypace.load("t.json"))
    assert (status, printed.split()) == (0, [f"{word:08x}" for word in words])


def test_the_suffix_picks_the_format_unless_one_is_given(command, tmp_path):
    assert command("fit tanh --pieces 4 --arithmetic pace -o t.json")[0] == 0
    words, header = (command(f"export t.json --format {each}")[1] for each in ("pace", "c"))
    for line, expected in [
        ("export t.json -o t.hex", words),
        ("export t.json -o T.HEX", words),
        ("fit tanh --pieces 4 --arithmetic pace -o u.hex", words),
        ("export t.json --format c -o t.hex", header),
        ("export t.json -o t.inc", header),
        ("export t.json -o u.json", (tmp_path / "t.json").read_text()),
    ]:
        assert command(line)[0] == 0
        assert (tmp_path / line.split()[-1]).read_text() == expected


def test_a_header_holds_a_hardware_tables_domain(command):
    table = pypace.fit("tanh", pieces=2, arithmetic="pace").definition
    pypace.Table.from_definition(
        replace(table, modes=table.modes._replace(domain=(-8.0, 0.5)))
    ).save("t.json")
    assert "domain_low = -0x1p+3;\n  table.domain_high = 0x1p-1;" in command("export t.json")[1]


@pytest.mark.parametrize(
    "output", ["-o {}.py", "--plot {}.py", "-o {}_helper.py", "-o scale.txt", "-o link.json"]
)
def test_no_input_of_the_function_is_overwritten(output, command, tmp_path):
    name = tmp_path.name
    inputs = {
        f"{name}.py": f"from {name}_helper import f\n",
        f"{name}_helper.py": "import numpy\ndef f(x): return x * numpy.loadtxt('scale.txt')\n",
        "scale.txt": "2\n",
    }
    for file, text in inputs.items():
        (tmp_path / file).write_text(text)
    (tmp_path / "link.json").symlink_to(f"{name}.py")
    status, _, errors = command(f"fit {name}:f --domain 0 1 --pieces 1 {output.format(name)}")
    assert (status, "an input and an output" in errors) == (1, True)
    assert {file: (tmp_path / file).read_text() for file in inputs} == inputs


def test_an_earlier_output_is_replaced(command):
    for pieces in (4, 8):
        assert command(f"fit gelu --pieces {pieces} -o t.json")[0] == 0
        assert pypace.load("t.json").pieces == pieces


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("fit gelu --pieces many", "invalid int"),
        ("fit nope -o t.json", "unknown function 'nope'"),
        ("fit nope:f --domain 0 1", "No module named 'nope'"),
        ("fit math:nope --domain 0 1", "nope"),
        ("fit math:pi --domain 0 1", "callable"),
        ("fit math:sin", "needs a domain"),
        ("fit math:log --domain -1 1 -o t.json", "undefined at x"),
        ("fit gelu --tol 1e-30 -o t.json", "cannot meet"),
        ("fit gelu -o missing/t.json", "missing/t.json"),
        ("fit gelu -o t.json --plot t.json", "cannot both be"),
        ("fit gelu -o t.json --plot t.nope", "nope"),
        ("fit gelu -o t.hex", "cannot hold"),
        ("export missing.json", "missing.json"),
        ("export t.json --format pace -o words.hex", "cannot hold"),
        ("export t.json -o ./t.json", "cannot both be"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(line, cause, command, tmp_path):
    pypace.Table([[1.0]], [0, 1]).save("t.json")
    before = (tmp_path / "t.json").read_text()
    status, printed, errors = command(line)
    assert status != 0
    assert (printed, errors.count("\n")) == ("", 1)
    assert cause in errors
    assert [path.read_text() for path in tmp_path.iterdir()] == [before]


def test_ctrl_c_is_one_line(command, tmp_path):
    (tmp_path / "impatient.py").write_text("def f(x):\n    raise KeyboardInterrupt\n")
    assert command("fit impatient:f --domain 0 1") == (130, "", "pypace: interrupted\n")


def test_a_reader_that_has_left_gets_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "pypace", "info"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (141, b"")


def test_fits_constraints_and_weight_reach_it(command):
    line = (
        "fit math:sin --domain 0 1 --pieces 3 --smooth 1 --monotone --exact-at 0 --weight math:exp"
    )
    assert command(f"{line} -o t.json")[0] == 0
    options = {"pieces": 3, "smooth": 1, "monotone": True, "exact_at": [0], "weight": math.exp}
    expected = pypace.fit(math.sin, (0, 1), **options).local_coeffs
    np.testing.assert_array_equal(pypace.load("t.json").local_coeffs, expected)
    assert "max_calls" in command("fit math:sin --domain 0 999 --tol 1e-9 --max-calls 50")[2]


X, Y = [0.5, 1.0, 1.5, 2.0, 1200.0], [-1.25, 0.125, 3.0, 2500.5, 4.0]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"0.5,-1.25\n1,.125\n1.5,3\n2,2500.5\n1.2e3,4", ""),
        (
            b'\xef\xbb\xbft,"v, \r\nmV"\r\n'
            b'0.5,-1.25\r\n1,0.125\r\n,\r\n1.5,3\r\n2,"2,500.5"\r\n1200,4\r\n',
            "",
        ),
        (b"sep=;\nRun 7;\n\xb5s;V\n0,5;-1,25;\n1;0,125;\n1,5;3;\n2;2.500,5;\n1.200;4;\n", ""),
        (b"# y\tx\n-1.25\t0.5\n0.125\t1\n# paused\n3\t1.5\n2500.5\t2\n4\t1200\n", ""),
        (b"  0,5  \xe2\x88\x921,25\r1 0,125\r1,5 3\r2 2500,5\r1200 4\r", ""),
        (b",a,b,c\n0,-1.25,0.5,A\n1,0.125,1,B\n2,3,1.5,\n3,2500.5,2,\n4,4,1200,\n", "--x b --y 2"),
    ],
    ids=range(6),
)
def test_a_csv_file_as_people_save_it(content, options, command, tmp_path):
    (tmp_path / "data.csv").write_bytes(content)
    assert command(f"fit data.csv --degree 1 --pieces 2 -o t.json {options}")[0] == 0
    expected = pypace.fit_samples(X, Y, degree=1, pieces=2)
    assert pypace.load("t.json")(X).tolist() == expected(X).tolist()


def test_samples_with_weights_a_decimal_mark_and_a_plot(command, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "data.txt").write_text("w;t;v\n1;1.000;2\n3;1.000;6\n1;2.000;5\n")
    options = "--weight w --decimal , --no-continuous --degree 0 --pieces 1"
    assert command(f"fit data.txt {options} -o t.json --plot t.png")[0] == 0
    assert pypace.load("t.json")([1000, 2000]).tolist() == [5, 5]
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("a,b\n1,2\n2,\n3,4", "", "line 3 has an empty cell"),
        ("a,b\n1,n/a\n2,3\n3,4", "", "line 2 has 'n/a'"),
        ("1,2\n#N/A,3\n3,4", "", "line 2 has '#N/A'"),
        ("1,2\n2,nan\n3,4", "", "line 2 has 'nan'"),
        ("1,2\n2,1e999\n3,4", "", "line 2 .* range"),
        ("x,y\n1,2\n2,1,000.5\n", "", "line 3 has 3 cells"),
        ('x,y,z\n1,2,a\n2,3,"b\n3,4,c\n', "", "line 3 opens a quote"),
        ("n,x,y\na,1,2\nb,2,3\nTotal,3,5\n", "", "line 4 is a total"),
        ("1;1,234\n2;2\n", "", "line 1 has '1,234'.* --decimal"),
        ("1;0.5\n2;0,5\n", "", "line 2 has '0,5'"),
        ("a,b,c\n1,2,3\n2,3,4", "", "'a', 'b', 'c' with --x and --y"),
        ("a,b\n1,2\n2,3", "--y c", "0 columns match --y c"),
        ("a,b\n1,2\n2,3", "--x a --y 1", "chosen twice"),
        ("a,b\n", "", "no line holds two numbers"),
        ("1\0,\0002\0", "", "UTF-8"),
        ("1,2\n2,3", "--domain 0 1", "--domain does not apply"),
        ("1,2\n2,3", "-o ./data.csv", "an input and an output"),
    ],
)
def test_a_bad_csv_file_is_named(content, options, cause, command, tmp_path):
    (tmp_path / "data.csv").write_text(content)
    status, _, errors = command(f"fit data.csv {options}")
    assert status == 1
    assert re.search(cause, errors)
    assert (tmp_path / "data.csv").read_text() == content


def test_a_csv_file_past_the_limit_is_refused_unread(command):
    with open("data.csv", "wb") as file:
        file.truncate((256 << 20) + 1)
    assert "limit of 256 MiB" in command("fit data.csv")[2]
