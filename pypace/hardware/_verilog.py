"""A fixed-point table as a pipelined Verilog-2001 module."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from pypace._spec.circuit import (
    Circuit,
    rounded_sum,
    signed_width,
    significant_width,
    trailing_zeros,
)
from pypace._spec.identifiers import identifier_near, is_free_identifier
from pypace._table import Table
from pypace.hardware._words import require_table

_MODULE = """\
// Written by pypace: {summary}.
// In two's complement, as (bits, fraction bits), x is {x} and y is {y}.
// Each rising edge takes an x, whose y is there after LATENCY edges. No reset is needed.
module {name} #(
    parameter LATENCY = {latency}  // A greater one adds registers at the output.
) (
    input wire clk,
    input wire signed [{x_top}:0] x,
    output wire signed [{y_top}:0] y
);
{body}

  wire [{y_top}:0] delayed[0:LATENCY-{inner}];
  assign delayed[0] = {result};
  genvar i;
  generate
    for (i = 0; i < LATENCY - {inner}; i = i + 1) begin : delay
      reg [{y_top}:0] held;
      always @(posedge clk) held <= delayed[i];
      assign delayed[i+1] = held;
    end
  endgenerate
  assign y = delayed[LATENCY-{inner}];

  // Linters know this name for signals of which some bits are dropped.
  wire unused = &{{1'b0, {dropped}}};
endmodule
"""

# The keywords of Verilog and SystemVerilog, and the module's own names, which would hide its name.
_TAKEN = re.compile(
    r"""
    (?:sync_)?(?:accept|reject)_on | alias | always(?:_comb|_ff|_latch)? | x?n?or | n?and | assert
    | (?:de)?assign | assume | automatic | before | begin | bind | (?:ignore_|illegal_)?bins
    | binsof | bit | break | (?:buf|not|r?tran)(?:if[01])? | byte | (?:rand)?case | case[xz] | cell
    | chandle
    | (?:end)?(?:checker|class|clocking|config|function|generate|interface|module|package|primitive)
    | (?:end)?(?:program|property|sequence|specify|table|task) | end(?:case|group)? | r?[cnp]mos
    | const(?:raint)? | context | continue | cover(?:group|point)? | cross | default | design
    | (?:def|local|spec)param | disable | dist | do | (?:neg|pos)?edge | else | enum | event
    | expect | (?:s_)?(?:eventually|nexttime|until(?:_with)?) | s_always | (?:ex|im|mod)port
    | extends | extern | final | first_match | for(?:ce|each|ever|k|kjoin)? | genvar | global
    | highz[01] | iff? | ifnone | implements | implies | incdir | include | initial
    | in(?:out|put|side|stance) | interconnect | (?:long|short)?int | integer | intersect
    | join(?:_any|_none)? | large | let | liblist | library | local | logic | macromodule | matches
    | medium | nettype | new | (?:no)?showcancelled | null | output | packed | parameter | priority
    | protected | pull(?:0|1|down|up) | pure | randc? | pulsestyle_on(?:detect|event) | randsequence
    | (?:short)?real | (?:real)?time | ref | reg | release | repeat | restrict | return | scalared
    | (?:un)?signed | small | soft | solve | static | string | (?:strong|weak)[01]? | struct | super
    | supply[01] | tagged | this | throughout | time(?:precision|unit) | tri(?:0|1|and|or|reg)?
    | type(?:def)? | union | unique0? | untyped | use | u?wire | var | vectored | virtual | void
    | wait(?:_order)? | wand | wor | while | wildcard | with(?:in)? | bool | wone | wreal | mailbox
    | process | semaphore | std | TOP | clk | x | y | i | LATENCY | delay | delayed | held | unused
    | bounded | distance | found | rounded | start | (?:code|piece|offset|word|product|sum)_\d+
    """,
    re.VERBOSE,
)
_LONGEST_NAME = 100


def module_name(text: str) -> str:
    """A name that a module can have, as near the text as may be."""
    return identifier_near(text, _TAKEN, _LONGEST_NAME - len("my_"))


def checked_circuit(table: Table, name: str) -> Circuit:
    """The circuit of a table that can become a module of this name."""
    require_table(table)
    if not is_free_identifier(name, _TAKEN) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"name is {name!r:.60}; expected an identifier that Verilog and the module do not use "
            f"themselves, such as {module_name(name)!r}"
        )
    if (circuit := table.definition.circuit()) is None:
        raise ValueError(
            f"only a fixed-point table has Verilog, and this one's arithmetic is "
            f"{table.arithmetic!r}. Fit it with arithmetic=pypace.hardware.Fixed(...)"
        )
    return circuit


def verilog(table: Table, name: str = "pwpa") -> str:
    """A synthesisable module with the ports `clk`, `x` and `y`, and the parameter `LATENCY`.

    It gives the table's own bits, one result each clock. Of a range-reduced table it is the part
    that takes the mantissa.

    Raises:
        ValueError: The table is not fixed-point, or a module cannot have this name.

    >>> import pypace
    >>> table = pypace.fit("tanh", pieces=4, degree=1, arithmetic=pypace.hardware.Fixed((8, 5), 8))
    >>> "module squash" in verilog(table, name="squash")
    True
    """
    circuit = checked_circuit(table, name)
    writer, x, y = _Writer(circuit), circuit.path.x, circuit.path.y
    result = writer.datapath()
    return _MODULE.format(
        summary=f"{table.pieces} pieces of degree {table.degree}"
        + f" for the mantissa of a {table.reduction}" * bool(table.reduction),
        name=name,
        x=x,
        y=y,
        x_top=x.bits - 1,
        y_top=y.bits - 1,
        latency=writer.stage + 1,
        inner=writer.stage,
        body=textwrap.indent("\n".join(writer.lines), "  "),
        result=result,
        dropped=", ".join(writer.dropped),
    )


class _Signal(NamedTuple):
    """An integer, of which the bits from `low` up are wires and those below are zero."""

    name: str
    width: int
    low: int = 0
    is_signed: bool = True

    def bits(self, low: int, width: int) -> str:
        """So many of the integer's bits from `low` up, as an expression of just that width."""
        first, stop = low - self.low, low + width - self.low
        below, above = min(max(-first, 0), width), min(max(stop - self.width, 0), width)
        sign = f"{self.name}[{self.width - 1}]" if self.is_signed else "1'b0"
        own = f"{self.name}[{stop - above - 1}:{first + below}]"
        own = self.name if (first + below, stop - above) == (0, self.width) else own
        parts = [f"{{{above}{{{sign}}}}}"] * bool(above) + [own] * (below + above < width)
        parts += [f"{below}'d0"] * bool(below)
        return parts[0] if len(parts) == 1 else f"{{{', '.join(parts)}}}"


def _literal(value: int, width: int) -> str:
    return f"{width}'h{int(value) % (1 << width):x}"


def _signed_literal(value: int, width: int) -> str:
    return _literal(value, width).replace("'", "'s")


class _Writer:
    """Writes the datapath. Every sum has just the width that its values at all codes need."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self.stage = circuit, 0
        self._pieces = circuit.starts.size
        self.lines: list[str] = []
        self.dropped = {"x": None}

    def datapath(self) -> str:
        """Writes the stages, and gives the expression of y before its register."""
        circuit = self._circuit
        piece, offset = self._locate()
        total = None
        for step, (stored, values) in enumerate(zip(circuit.stored, circuit.sums, strict=True)):
            power, terms = len(circuit.coeffs) - 1 - step, []
            self.lines += ["", f"// Horner's step for the power {power}."]
            if stored.any():
                word = self._memory(f"word_{power}", piece, stored)
                terms.append(word._replace(low=circuit.zeros[step]))
            if not (total and offset):  # The leading coefficient needs no stage of its own.
                total = terms[0] if terms else None
                continue
            previous = circuit.sums[step - 1]
            low, width = trailing_zeros(previous), significant_width(previous)
            factors = f"$signed({total.bits(low, width)}) * $signed({{1'b0, {offset.name}}})"
            product = self._wire(f"product_{power}", width + offset.width + 1, factors)
            terms.append(product._replace(low=low - circuit.path.shift))
            total, low = None, max(min(term.low for term in terms), 0)
            if width := signed_width(values >> low):
                self.stage += 1
                added = " + ".join(term.bits(low, width) for term in terms)
                total = self._register(f"sum_{power}", width, added)._replace(low=low)
                if power:
                    piece, offset = self._delayed(piece), self._delayed(offset)
        return self._output(total)

    def _locate(self) -> tuple[_Signal | None, _Signal | None]:
        """The piece and the offset from its start, each None if it is always 0."""
        circuit, x = self._circuit, self._circuit.path.x
        first, code = int(circuit.starts[0]), _Signal("x", x.bits)
        if (bounded := _saturated(code, x.least, x.most, first, circuit.last, x.bits)) != "x":
            self.lines.append("// x saturates at the ends of the domain.")
            code = self._wire("bounded", x.bits, bounded)
        piece_bits, offset_bits = (self._pieces - 1).bit_length(), circuit.offset_bits
        self.stage += 1
        if circuit.cost.comparators:
            self.lines += ["// The comparators find the piece.", f"reg [{piece_bits - 1}:0] found;"]
            self.lines += ["always @*", *self._search(code.name, 0, self._pieces, piece_bits, "  ")]
            piece = self._register("piece_1", piece_bits, "found")._replace(is_signed=False)
            code = self._register("code_1", x.bits, code.name)
            self.lines += ["", "// The offset from the start of the piece."]
            start = self._memory("start", piece, circuit.starts)
            offset_text = f"{code.bits(0, offset_bits)} - {start.bits(0, offset_bits)}"
            self.stage += 1
            return self._delayed(piece), self._stage_of("offset", offset_bits, offset_text)

        self.lines.append("// The upper bits of this are the piece, and the lower ones the offset.")
        distance = self._wire("distance", x.bits, f"{code.name} - {_literal(first, x.bits)}")
        distance, low = distance._replace(is_signed=False), circuit.slice_bits or 0
        piece_text, offset_text = distance.bits(low, piece_bits), distance.bits(0, offset_bits)
        if self._pieces > 1 and offset_bits > low:
            # Only the closing code is beyond the last slice, so only it has all these bits set.
            set_bits = (n + low for n in range(piece_bits + 1) if self._pieces >> n & 1)
            closes = f"(&{{{', '.join(distance.bits(n, 1) for n in set_bits)}}})"
            piece_text = f"{closes} ? {_literal(self._pieces - 1, piece_bits)} : {piece_text}"
            offset_text = f"{{{closes}, {distance.bits(0, low)}}}" if low else closes
        return (
            self._stage_of("piece", piece_bits, piece_text),
            self._stage_of("offset", offset_bits, offset_text),
        )

    def _search(self, code: str, first: int, stop: int, width: int, indent: str) -> Iterator[str]:
        """A balanced tree of comparisons among these pieces."""
        if stop == first + 1:
            yield f"{indent}found = {width}'d{first};"
            return
        middle = (first + stop) // 2
        point = _signed_literal(self._circuit.starts[middle], self._circuit.path.x_bits)
        yield f"{indent}if ($signed({code}) < {point})"
        yield from self._search(code, first, middle, width, indent + "  ")
        yield f"{indent}else"
        yield from self._search(code, middle, stop, width, indent + "  ")

    def _output(self, total: _Signal | None) -> str:
        path = self._circuit.path
        results = rounded_sum(self._circuit.sums[-1], path.guard_bits)
        if total is None:
            return _literal(min(max(0, path.y_least), path.y_most), path.y_bits)
        self.lines += ["", "// The sum is rounded to y's last place, and saturates."]
        width = max(signed_width(results), path.y_bits)
        text = total.bits(path.guard_bits, width)
        if path.guard_bits > total.low:
            carry = total.bits(path.guard_bits - 1, 1)
            text += f" + {{{width - 1}'d0, {carry}}}"
        rounded = self._wire("rounded", width, text)
        ends = int(results.min()), int(results.max()), path.y_least, path.y_most
        return _saturated(rounded, *ends, path.y_bits)

    def _memory(self, name: str, piece: _Signal | None, values: Any) -> _Signal:
        """Each piece's value."""
        width = max(signed_width(values), 1)
        if piece is None:
            return self._wire(name, width, _literal(values[0], width))
        labels = [*(f"{piece.width}'d{index}" for index in range(self._pieces - 1)), "default"]
        self.lines += [f"reg [{width - 1}:0] {name};", "always @*", f"  case ({piece.name})"]
        for label, value in zip(labels, values, strict=True):
            self.lines.append(f"    {label}: {name} = {_literal(value, width)};")
        self.lines.append("  endcase")
        self.dropped[name] = None
        return _Signal(name, width)

    def _delayed(self, signal: _Signal | None) -> _Signal | None:
        """A piece or an offset, one stage on."""
        return signal and self._stage_of(signal.name.split("_")[0], signal.width, signal.name)

    def _stage_of(self, kind: str, width: int, value: str) -> _Signal | None:
        name = f"{kind}_{self.stage}"
        return self._register(name, width, value)._replace(is_signed=False) if width else None

    def _wire(self, name: str, width: int, value: str) -> _Signal:
        self.lines.append(f"wire [{width - 1}:0] {name} = {value};")
        self.dropped[name] = None
        return _Signal(name, width)

    def _register(self, name: str, width: int, value: str) -> _Signal:
        self.lines += [f"reg [{width - 1}:0] {name};", f"always @(posedge clk) {name} <= {value};"]
        self.dropped[name] = None
        return _Signal(name, width)


def _saturated(signal: _Signal, low: int, high: int, least: int, most: int, width: int) -> str:
    """A signal that runs from `low` to `high`, kept from `least` to `most`, in so many bits."""
    text = signal.bits(0, width)
    for is_reached, sign, end in (low < least, "<", least), (high > most, ">", most):
        if is_reached:
            limit = _signed_literal(end, signal.width)
            text = f"$signed({signal.name}) {sign} {limit} ? {_literal(end, width)} : {text}"
    return text
