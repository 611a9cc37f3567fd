"""The `pypace` command."""

from pypace.cli._main import main

__all__ = ["main"]
