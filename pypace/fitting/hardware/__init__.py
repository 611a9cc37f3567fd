"""Tables for the PACE unit, chosen by their error under its own arithmetic.

The unit rounds every Horner step to a short format, so the best real polynomial is only a start.
Around each piece, many nearby representable polynomials are tried and the best join a pool. The
pool then covers the inputs at the least level it can, which gives new pieces to try.
"""

from pypace.fitting.hardware.search import unit_definition

__all__ = ["unit_definition"]
