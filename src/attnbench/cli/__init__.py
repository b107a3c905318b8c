"""Floor 5: the command line."""

from .arguments import main

__all__ = ["main"]
