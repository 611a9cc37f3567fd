"""The compiled half of pypace: libpace, its header and its cffi declarations.

It is a package of its own so that a checkout's `pypace/`, which shadows the installed one for a
Python started there, still finds it.
"""
