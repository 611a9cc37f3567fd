"""`Table`: a piecewise polynomial that is checked and prepared once."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pypace._frameworks import evaluate, route_for
from pypace._frameworks.columns import evaluate_columns
from pypace._io import scipy
from pypace._io.plot import Curve, plot
from pypace._io.pwpa import to_pwpa
from pypace._ops import DEFAULTS, EVALUATE
from pypace._runtime.compilers import not_compiled
from pypace._runtime.frame import host_values
from pypace._runtime.plans import Plans
from pypace._spec import algebra
from pypace._spec.accuracy import Accuracy, checked_tolerance
from pypace._spec.arguments import checked_count
from pypace._spec.definition import Definition, is_exact_in
from pypace._spec.dtypes import arithmetic_dtype
from pypace._spec.fixed import Fixed
from pypace._spec.inverse import inverse
from pypace._spec.modes import Modes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

    from pypace._spec.circuit import Cost


class Table:
    """A piecewise polynomial, and the quickest way to evaluate one.

    It copies its inputs. It is immutable and picklable, and can be shared between threads,
    streams, devices and array libraries.

    Args:
        coeffs: (P, D+1) or flat, highest power first. Their dtype is the table's. With shape
            (P, D+1, *V) the table has columns, and its value at each x has shape V.
        partition_points: (P+1,), non-decreasing. Only the outer two may be infinite.
        origins: (P,). Piece i is evaluated at `x - origins[i]`, which keeps a table far from zero
            accurate. Origins that float32 cannot hold make the table float64.
        outside: What x beyond the outer points gets: "extend", "clamp", "nan", "zero" or
            "periodic".

    >>> relu = Table([[0, 0], [1, 0]], [-9, 0, 9])
    >>> relu([-2.0, 3.0])
    array([0., 3.])
    """

    # No __slots__: PyTorch 2.4 could not compile a call.
    _plans: Plans
    _error: str | None
    _max_error: float | None
    _curve: Curve | None

    @not_compiled
    def __init__(
        self, coeffs: Any, partition_points: Any, *, origins: Any = None, outside: str = "extend"
    ) -> None:
        coeffs, dtype = host_values(coeffs, "coeffs")
        points, _ = host_values(partition_points, "partition_points")
        if origins is not None:
            origins, _ = host_values(origins, "origins")
            if not is_exact_in(origins, arithmetic_dtype(dtype)):
                dtype = "float64"
        self._plans = Plans(Definition(coeffs, points, origins, dtype, Modes(outside)))
        self._error = self._max_error = self._curve = None

    @classmethod
    def from_definition(
        cls,
        definition: Definition,
        error: str | None = None,
        max_error: float | None = None,
        curve: Curve | None = None,
    ) -> Table:
        """The constructor for pypace's own modules, which can set every mode."""
        table = cls.__new__(cls)
        table._plans, table._error, table._max_error = Plans(definition), error, max_error
        table._curve = curve
        return table

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"a Table is immutable, so {name} cannot be set")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_definition, (self.definition, self._error, self._max_error, self._curve)

    def __repr__(self) -> str:
        first, last = self.partition_points[[0, -1]]
        parts = [f"pieces={self.pieces}", f"degree={self.degree}", f"dtype={self.dtype!r}"]
        if value_shape := self.definition.value_shape:
            parts.insert(2, f"value_shape={value_shape}")
        if self.reduction is None:
            parts += [f"domain=({first:.7g}, {last:.7g})", f"outside={self.outside!r}"]
        else:
            parts.append(f"reduction={self.reduction!r}")
        if self.arithmetic != "wide":
            parts.append(f"arithmetic={self.fixed or self.arithmetic!r}")
        if self._max_error is not None:
            parts += [f"error={self._error!r}", f"max_error={self._max_error:.3g}"]
        return f"Table({', '.join(parts)})"

    def __call__(
        self,
        x: Any,
        *,
        out: Any = None,
        stream: Any = None,
        gate: Any = None,
        axis: int | None = None,
    ) -> Any:
        """Evaluates the table at x. `out`, `stream` and `axis` are as for `pwpa`.

        `gate` has the result's shape, dtype and device. The result is then `table(x) * gate`, bit
        for bit, in one pass.

        >>> double = Table([[2, 0]], [0, 1])
        >>> double([1.0, 2.0], gate=[10.0, -1.0])
        array([20., -4.])
        """
        plans = self._plans
        if plans.value_shape or axis is not None:
            return evaluate_columns(plans, plans.value_shape, x, axis, gate, out, stream)
        if stream is None:  # Each Python call shows in a small call's time.
            return route_for(x, gate).run(EVALUATE, (plans,), (x, gate), DEFAULTS, out)
        return evaluate(plans, x, gate, out, stream)

    def derivative(self, n: int = 1) -> Table:
        """The table of the n-th derivative, in float32 at least. It is zero where x is clamped.

        A range-reduced table has gradients, but no derivative table.

        >>> Table([[1, 0, 0]], [0, 9]).derivative()([3.0])
        array([6.])
        """
        order = checked_count(n, "n", 0)
        return self.from_definition(algebra.derivative(self.definition, order)) if order else self

    def antiderivative(self) -> Table:
        """The float64 table of the integral from the first finite point.

        It is continuous, and right beyond the outer points too.

        Raises:
            ValueError: The table is range-reduced, or periodic with a mean that is not zero.

        >>> Table([[2, 0]], [0, 1], outside="clamp").antiderivative()([1.0, 3.0])
        array([1., 5.])
        """
        return self.from_definition(algebra.antiderivative(self.definition, self._accuracy))

    def inverse(self, tol: float | None = None) -> Table:
        """The float64 table that takes this one's values back to x.

        Args:
            tol: A bound for the error in x. By default that error is everywhere within what this
                table's own error amounts to in x, or within rounding if it has none.

        Raises:
            ValueError: The table turns or is flat, by more than its own error explains, or it has
                columns.

        >>> Table([[1, 0, 0]], [1, 4]).inverse()([9.0])
        array([3.])
        """
        definition, max_error = inverse(self.definition, self._accuracy, checked_tolerance(tol))
        return self.from_definition(definition, "abs", max_error)

    def to_pwpa(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Arguments for `pwpa`: coeffs (N, D+1, *V) in powers of x itself, and points (N+1,).

        The coefficients are float64 where the table's dtype would lose accuracy. N is P, and the
        end pieces extend, unless the mode "clamp" or "zero" adds constant pieces beyond them.

        Raises:
            ValueError: Even float64 would lose accuracy, or the table is periodic, range-reduced,
                fixed-point or the hardware unit's.

        >>> Table([[1, 0, 0]], [2, 4], origins=[3]).to_pwpa()
        (array([[ 1., -6.,  9.]]), array([2., 4.]))
        """
        return to_pwpa(self.definition, self._accuracy)

    @classmethod
    def from_scipy(cls, spline: Any) -> Table:
        """A float64 table that is one of SciPy's real splines, to rounding.

        `spline` is a `PPoly` (such as `CubicSpline`), `BPoly`, `BSpline` or `UnivariateSpline`, or
        the tuple (t, c, k) from `splrep`. The table keeps its extrapolation mode, and its side at
        every breakpoint. A piece of high degree is split where that keeps digits. The value's axes
        come last.

        >>> from scipy.interpolate import CubicSpline
        >>> Table.from_scipy(CubicSpline([2, 3, 4, 5], [4, 9, 16, 25]))([3.5])
        array([12.25])
        """
        return cls.from_definition(scipy.from_scipy(spline))

    def to_scipy(self) -> Any:
        """The table as a `scipy.interpolate.PPoly`, for integrals and roots.

        A piece is split where SciPy's form of it would lose digits.

        >>> float(Table([[2, 0]], [0, 3]).to_scipy().integrate(0, 3))
        9.0
        """
        return scipy.to_scipy(self.definition)

    def source(self, name: str, language: str = "c") -> str:
        """The table as a C function `float name(float x)` that needs no libpace.

        It is `double` for a float64 table. The text compiles as C99, C++ and CUDA, and gives the
        table's own bits.

        Raises:
            ValueError: C cannot have a function of this name, or the table has more than 65,536
                coefficients.

        >>> "double relu(double x)" in Table([[0, 0], [1, 0]], [-9, 0, 9]).source("relu")
        True
        """
        from pypace._inline.c import source  # Importing this earlier would slow `import pypace`.

        return source(self.definition, name, language)

    def plot(self, f: Callable[[Any], Any] | None = None) -> Figure:
        """A matplotlib figure of the table, its points and, against `f`, its error.

        `f` maps a NumPy array (N,) to (N, *V). A table that comes from `fit` needs none.

        >>> figure = Table([[1, 0]], [-1, 1]).plot(np.sin)  # doctest: +SKIP
        """
        return plot(self.definition, repr(self), self._accuracy.relative, self._curve, f)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON that `pypace.load` reads to the bit. A failure keeps the old file.

        >>> Table([[1, 0]], [-1, 1]).save("line.json")  # doctest: +SKIP
        """
        # Importing these earlier would slow `import pypace`.
        from pypace._io.atomic import write_atomically
        from pypace._io.table_file import Contents, encode

        write_atomically(path, encode(Contents(self.definition, self._error, self._max_error)))

    @property
    def _accuracy(self) -> Accuracy:
        return Accuracy(self.dtype, self._max_error or 0.0, self._error == "rel")

    @property
    def definition(self) -> Definition:
        """The table's numbers and modes, for pypace's own modules."""
        return self._plans.definition

    @property
    def local_coeffs(self) -> NDArray[Any]:
        """(P, D+1, *V), highest power first, in powers of `x - origins[i]`; bfloat16 as float32."""
        return self.definition.coeffs

    @property
    def origins(self) -> NDArray[Any]:
        """(P,): what each piece subtracts from x."""
        origins = self.definition.origins
        if origins is None:
            dtype = np.dtype(arithmetic_dtype(self.dtype))
            return np.frombuffer(bytes(self.pieces * dtype.itemsize), dtype)
        return origins

    @property
    def partition_points(self) -> NDArray[Any]:
        """(P+1,): where the pieces begin and end."""
        return self.definition.points

    @property
    def value_shape(self) -> tuple[int, ...]:
        """V: the shape of the value at one x, which is () unless the table has columns."""
        return self._plans.value_shape

    @property
    def pieces(self) -> int:
        """P."""
        return self._plans.description.pieces

    @property
    def degree(self) -> int:
        """D."""
        return self._plans.description.degree

    @property
    def dtype(self) -> str:
        """The name of the coefficients' dtype."""
        return self.definition.dtype

    @property
    def outside(self) -> str:
        """What x beyond the outer points gets: "extend", "clamp", "nan", "zero" or "periodic"."""
        return self.definition.modes.outside

    @property
    def arithmetic(self) -> str:
        """One of "wide", "pace" for the hardware unit's, and "fixed"."""
        return self.definition.modes.arithmetic.name

    @property
    def fixed(self) -> Fixed | None:
        """A fixed-point table's formats, with the width of its widest coefficient."""
        path, cost = self.definition.modes.fixed, self.cost
        return path and cost and Fixed(path.x, path.y, max(2, *cost.coeff_bits))

    @property
    def cost(self) -> Cost | None:
        """A fixed-point table's stored bits, comparators, and widths of multipliers and words."""
        circuit = self.definition.circuit()
        return circuit.cost if circuit else None

    @property
    def reduction(self) -> str | None:
        """The range reduction: None, "exp", "reciprocal", "sqrt" or "rsqrt"."""
        return self.definition.modes.reduction

    @property
    def error(self) -> str | None:
        """The metric that the table was fitted for: "abs", "rel" or "l2". None unless fitted."""
        return self._error

    @property
    def max_error(self) -> float | None:
        """The largest error measured: relative for "rel", else absolute. None unless fitted."""
        return self._max_error


def load(path: str | os.PathLike[str]) -> Table:
    """The table that `Table.save` wrote, exact to the bit.

    Raises:
        ValueError: The file is damaged, past a limit, or from a later version. The message says
            which.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Table([[2, 1]], [0, 1]).save(path := os.path.join(folder, "line.json"))
    ...     load(path)([0.5])
    array([2.])
    """
    from pypace._io.table_file import read

    return Table.from_definition(*read(path))
