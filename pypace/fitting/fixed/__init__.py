"""Fixed-point tables, chosen by their error under the integer datapath at every code.

1. codes.py settles the formats, and evaluates f and the weight at every code of x.
2. The pieces begin as the best real ones. lattice.py chooses the datapath's shifts from those, and
   finds the integer polynomials that lie nearest to a real one.
3. pieces.py runs those on every code and keeps the best, and moves the cuts to where narrow
   coefficients do well. For a bound on the error, cover.py makes each piece as long as it can be.
4. by_size.py and by_tolerance.py repeat this for the least error or the fewest pieces, from the
   steps that search.py has for both. narrowing.py then drops the bits that are not needed.
5. entry.py, where a fit begins, makes the table and measures it through libpace.
"""

from pypace.fitting.fixed.entry import fit_fixed

__all__ = ["fit_fixed"]
