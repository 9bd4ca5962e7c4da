"""The `rewrite` command. docs/cli.md describes it."""

from rewrite.cli.commands import main
from rewrite.cli.compare import compare

main.add_command(compare)

__all__ = ["main"]
