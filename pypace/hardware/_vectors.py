"""Test vectors for a hardware table, and a Verilog test bench that holds them."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._spec.definition import Definition, evaluate_in_dtype
from pypace._spec.dtypes import SIZES, from_bits, to_bits
from pypace._spec.subnormals import keeping_subnormals
from pypace._table import Table
from pypace.hardware._verilog import checked_circuit
from pypace.hardware._words import require_hardware

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PER_ROW = 16
_TESTBENCH = """\
// Written by pypace. It gives the module {name} one of {count} codes of x each clock, and compares
// each y with libpace's. It prints PASS, or else the first errors and stops with $fatal.
module {name}_tb;
  localparam COUNT = {count};
  localparam FIRST = {first};
  localparam ROW = {per_row};

  reg clk = 0;
  reg [{x_top}:0] x = 0;
  wire [{y_top}:0] y;
  {name} dut (.clk(clk), .x(x), .y(y));

  // Each row holds the results of ROW codes, from the left.
  reg [16*ROW-1:0] rows[0:{last_row}];
  reg [15:0] expected;
  integer sent, due, code, errors;

  initial begin
{rows}
    errors = 0;
    for (sent = 0; sent < COUNT + dut.LATENCY - 1; sent = sent + 1) begin
      code = FIRST + sent;
      x = code[{x_top}:0];
      #1 clk = 1;
      #1 clk = 0;
      due = sent + 1 - dut.LATENCY;
      if (due >= 0) begin
        expected = rows[due/ROW][16*(ROW-1-due%ROW)+:16];
        code = FIRST + due;
        if (y !== expected[{y_top}:0]) begin
          errors = errors + 1;
          if (errors <= 10)
            $display("x = %h gives %h; expected %h", code[{x_top}:0], y, expected[{y_top}:0]);
        end
      end
    end
    if (errors != 0) $fatal(1, "FAIL: %0d of %0d results differ", errors, COUNT);
    $display("PASS: all %0d results match", COUNT);
    $finish;
  end
endmodule
"""


@keeping_subnormals()
def vectors(table: Table) -> tuple[NDArray[Any], NDArray[Any]]:
    """The bit patterns of inputs, in ascending order, and of the table's results.

    They are uint16, and cover every input. A range-reduced fixed-point table has only the codes of
    its mantissa. A float32 PACE table has uint32: some 65,536 inputs of every sign and exponent,
    and those at and beside each bound.

    >>> import pypace
    >>> table = pypace.fit("relu", degree=1, arithmetic=pypace.hardware.Fixed((3, 0), (3, 0)))
    >>> [patterns.tolist() for patterns in vectors(table)]
    [[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 0, 0, 0, 0]]
    """
    definition = require_hardware(table)
    if (path := definition.modes.fixed) is None:
        inputs = _unit_inputs(definition)
        outputs = evaluate_in_dtype(definition, from_bits(inputs, table.dtype))
        return inputs, to_bits(outputs, table.dtype).view(inputs.dtype)
    inputs = np.arange(1 << path.x_bits)
    x = np.where(inputs > path.x.most, inputs - inputs.size, inputs) * path.x.place
    if table.reduction:
        is_mantissa = (definition.points[0] <= x) & (x <= definition.points[-1])
        inputs, x = inputs[is_mantissa], x[is_mantissa]
        modes = definition.modes._replace(outside="clamp", reduction=None)
        definition = dataclasses.replace(definition, modes=modes)
    results = (evaluate_in_dtype(definition, x) / path.y.place).astype(np.int64)
    return inputs.astype(np.uint16), (results % (1 << path.y_bits)).astype(np.uint16)


def _unit_inputs(definition: Definition) -> NDArray[Any]:
    upper = np.arange(1 << 16, dtype=np.uint32)
    if SIZES[definition.dtype] == 2:
        return upper.astype(np.uint16)
    lower = upper * 40503 & 0xFFFF  # The odd factor gives each input other low bits.
    eps = definition.modes.eps
    marked = np.array([*definition.points, 0.0, -0.0, eps, -eps], np.float32).view(np.uint32)
    return np.unique(np.concatenate([upper << 16 | lower, marked, marked + 1, marked - 1]))


def spell_vectors(table: Table) -> str:
    """One input and its result a line, in hex, as $readmemh and $fscanf read them."""
    inputs, outputs = vectors(table)
    path = table.definition.modes.fixed
    widths = (path.x_bits, path.y_bits) if path else (8 * inputs.itemsize,) * 2
    line = " ".join(f"{{:0{math.ceil(bits / 4)}x}}" for bits in widths) + "\n"
    return "".join(map(line.format, inputs.tolist(), outputs.tolist()))


def verilog_testbench(table: Table, name: str = "pwpa") -> str:
    """The module `<name>_tb`, which checks `verilog(table, name)` on all of `vectors(table)`.

    It holds the expected results itself, so it needs no other file.

    >>> import pypace
    >>> table = pypace.fit("tanh", pieces=4, degree=1, arithmetic=pypace.hardware.Fixed((8, 5), 8))
    >>> "module squash_tb" in verilog_testbench(table, name="squash")
    True
    """
    path = checked_circuit(table, name).path
    inputs, outputs = vectors(table)
    rows = np.pad(outputs, (0, -outputs.size % _PER_ROW)).reshape(-1, _PER_ROW).astype(">u2")
    return _TESTBENCH.format(
        name=name,
        count=inputs.size,
        first=inputs[0],
        per_row=_PER_ROW,
        x_top=path.x_bits - 1,
        y_top=path.y_bits - 1,
        last_row=len(rows) - 1,
        rows="\n".join(
            f"    rows[{index}] = {16 * _PER_ROW}'h{row.tobytes().hex('_', 2)};"
            for index, row in enumerate(rows)
        ),
    )
