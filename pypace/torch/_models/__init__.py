"""Whole models on tables.

A `Recipe` says which tables each module gets. `convert` applies it for good, and `approximate` for
the length of a block. Both work in the same way:

1. `entries` puts an `Entry` in place of each module's methods. It makes the module's `Scope` the
   current one while the method runs.
2. `mode` sees every PyTorch call in that time, and `functions` tells it which are non-linear.
3. `rules` expresses such a call in the operations of `tables`.

`sweep`, `sensitivity` and `calibrate` run a model in such blocks.
"""
