"""The `rewrite` command. docs/cli.md describes it."""

from rewrite.cli.commands import main

__all__ = ["main"]
