"""Fitting: the best table for a function.

`fit` (_fit.py) takes these steps, and a `Fitter` (_fitter.py) holds what they share.

1. _task.py turns the arguments into a `Task`, with a `Metric` (_metrics.py) and a `Shape`
   (_shape.py). _named.py knows the named functions.
2. survey/ samples f and the weight, finds f's features, and builds a quick copy of f.
   _column.py keeps the result for each column of f.
3. partition/ places the points. It asks a `Problem` (_problem.py) what each piece would cost.
4. The `Problem` solves for each polynomial alone (_remez.py). Where the shape ties them together,
   _shaping.py solves for all at once (_spline.py and _solver.py).
5. _rounding.py rounds them to the dtype, and _storing.py mends what that does to the shape. For
   the hardware unit, hardware/ then searches among the coefficients that it can hold.
6. _measure.py runs the stored table to find its `max_error`.

With a tolerance, _tolerance.py repeats steps 3 to 6 to choose the dtype, degree and pieces.

`fit_samples` (samples/) has its own steps 1 to 3, and shares steps 4 and 5. A fixed-point
table (fixed/) has its own steps from 2 on.
"""

from pypace.fitting._fit import fit
from pypace.fitting.samples import fit_samples

__all__ = ["fit", "fit_samples"]
