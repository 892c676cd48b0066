"""The `tensorkeep` command: one module for each of its commands."""

from .program import main

__all__ = ["main"]
