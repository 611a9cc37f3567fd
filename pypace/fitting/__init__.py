"""Fitting: the best table for a function."""

from pypace.fitting._fit import fit

__all__ = ["fit"]
