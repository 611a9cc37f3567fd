"""Best polynomials for many intervals at once. Each row of an array belongs to one interval."""

import numpy as np

from pypace.fitting._types import EPSILON, Floats, Indices


def chebyshev_basis(t: Floats, terms: int) -> Floats:
    """T_0 .. T_(terms-1) at t (N, G), as (N, terms, G)."""
    basis = np.empty((t.shape[0], terms, t.shape[1]))
    basis[:, :1] = 1
    basis[:, 1:2] = t[:, None]
    for k in range(2, terms):
        basis[:, k] = 2 * t * basis[:, k - 1] - basis[:, k - 2]
    return basis


def combine(coeffs: Floats, basis: Floats) -> Floats:
    """The values (N, G) of the polynomials (N, terms) in `basis` (N, terms, G)."""
    return (coeffs[:, None] @ basis)[:, 0]


def triangular_factor(matrices: Floats) -> Floats:
    """The R of each matrix's QR decomposition."""
    return np.asarray(np.linalg.qr(matrices, mode="r"))


def least_squares(basis: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Coefficients (N, terms) with the least 2-norm of y - p, and that norm (N,)."""
    # The normal equations would lose a piece whose weight is mostly in one corner.
    factor = triangular_factor(np.concatenate([basis, y[:, None]], axis=1).transpose(0, 2, 1))
    coeffs = _solve(factor[:, :-1, :-1], factor[:, :-1, -1])
    return coeffs, np.linalg.norm(y - combine(coeffs, basis), axis=1)


def minimax(
    t: Floats, basis: Floats, y: Floats, slack: float, exchanges: int
) -> tuple[Floats, Floats]:
    """Coefficients (N, terms) whose largest |y - p| is within 1 + slack of the least, and it (N,).

    This is Remez exchange on the sorted nodes t in [-1, 1]. Weights go into both `basis` and y.
    """
    count, terms, _ = basis.shape
    best_coeffs, best_error = np.zeros((count, terms)), np.abs(y).max(axis=1)
    if terms == 0:
        return best_coeffs, best_error
    noise = 4 * EPSILON * best_error
    alternating = (-1.0) ** np.arange(terms + 1)
    reference = _first_reference(t, terms + 1)
    active = np.arange(count)
    previous_level = np.full(count, -1.0)
    for _ in range(exchanges):
        rows = np.arange(active.size)[:, None]
        system = np.empty((active.size, terms + 1, terms + 1))
        system[:, :, :terms] = basis[rows, :, reference]
        system[:, :, terms] = alternating
        solution = _solve(system, y[rows, reference])
        coeffs, level = solution[:, :terms], solution[:, terms]
        residual = y - combine(coeffs, basis)
        error = np.abs(residual).max(axis=1)
        better = error < best_error[active]
        best_coeffs[active[better]], best_error[active[better]] = coeffs[better], error[better]
        # The level is a lower bound, and rises with each exchange until rounding stops it.
        residual[level < 0] *= -1
        level = np.abs(level)
        going = (error > level * (1 + slack) + noise[active]) & (
            level > previous_level - noise[active]
        )
        if not going.any():
            break
        if not going.all():
            active, basis, y = active[going], basis[going], y[going]
        previous_level = level[going]
        reference = _exchange(reference[going], residual[going])
    return best_coeffs, best_error


def _solve(matrices: Floats, right: Floats) -> Floats:
    try:
        solution = np.linalg.solve(matrices, right[..., None])
    except np.linalg.LinAlgError:  # An interval may hold fewer floats than there are unknowns.
        solution = np.linalg.pinv(np.nan_to_num(matrices)) @ right[..., None]
    return np.asarray(solution[..., 0], dtype=np.float64)


def _first_reference(t: Floats, size: int) -> Indices:
    """The nodes at Chebyshev's extrema, which are the answer for a narrow interval."""
    extrema = -np.cos(np.linspace(0, np.pi, size)) - 1e-9
    order = np.arange(size)
    spare = (t[:, None] < extrema[:, None]).sum(axis=2) - order
    distinct: Indices = np.minimum(np.maximum.accumulate(spare, axis=1), t.shape[1] - size) + order
    return distinct


def _exchange(reference: Indices, residual: Floats) -> Indices:
    """Move a reference, at which the residual's signs are +, -, +, ..., to the residual's peaks."""
    count, size = reference.shape
    nodes = np.arange(residual.shape[1])
    bounds = np.empty((count, size + 2), dtype=np.intp)
    bounds[:, 0], bounds[:, 1:-1], bounds[:, -1] = -1, reference, nodes.size
    signed = (residual, -residual)
    for j in range(size):
        between = (nodes > bounds[:, j, None]) & (nodes < bounds[:, j + 2, None])
        bounds[:, j + 1] = np.where(between, signed[j % 2], -np.inf).argmax(axis=1)
    moved = bounds[:, 1:-1]

    # The highest peak must be among them. Beyond the ends, it may push the far end out.
    peak = np.abs(residual).argmax(axis=1)
    missed = np.flatnonzero((moved != peak[:, None]).all(axis=1))
    if missed.size:
        peak = peak[missed]
        place = (moved[missed] < peak[:, None]).sum(axis=1)
        place -= (place % 2 == 1) != (residual[missed, peak] < 0)
        moved[missed, place % size] = peak
        moved[missed] = np.sort(moved[missed], axis=1)
    return moved
