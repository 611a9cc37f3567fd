"""Tables to and from files, SciPy, plots and C."""
