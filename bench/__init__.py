"""Benchmarks of pypace beside its peers. See `python -m bench --help`."""
