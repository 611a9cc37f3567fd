"""Tables as hardware: the PACE unit's parameter memory, and fixed point with its Verilog."""

from pypace._spec.circuit import Cost
from pypace._spec.fixed import Fixed
from pypace.hardware._vectors import vectors, verilog_testbench
from pypace.hardware._verilog import verilog
from pypace.hardware._words import from_words, to_words

__all__ = ["Cost", "Fixed", "from_words", "to_words", "vectors", "verilog", "verilog_testbench"]
