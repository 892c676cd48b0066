"""The `tensorkeep` command: one module for each of its commands."""

from tensorkeep.cli.run import main

__all__ = ["main"]
