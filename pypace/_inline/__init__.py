"""A table as an expression, for code that libpace cannot be called from.

- `nodes` has the handful of operations that expressions are made of.
- `numbers` turns a table's arrays into the ones that an expression reads.
- `evaluation` spells a table out, and `roles` what the row operations make of one.
- `c`, `triton` and `torch` print an expression. They know nothing about tables.
"""
