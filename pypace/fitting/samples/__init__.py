"""Tables for measured samples.

`_fit` checks the arguments, chooses the number of pieces and stores the table. `_search` finds the
pieces on a few thousand stand-ins for the samples, which `_samples` makes. It starts from the best
independent pieces (`_cuts`), and moves the points of those that have to meet (`_knots`).
"""

from pypace.fitting.samples._fit import fit_samples

__all__ = ["fit_samples"]
