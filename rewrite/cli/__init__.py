"""The `rewrite` command. docs/cli.md describes it."""

from rewrite.cli.commands import main
from rewrite.cli.compare import compare
from rewrite.cli.precision import precision

main.add_command(compare)
main.add_command(precision)

__all__ = ["main"]
