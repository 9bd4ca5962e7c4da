"""`python -m rewrite` is the `rewrite` command."""

from rewrite.cli import main

main(prog_name="rewrite")
