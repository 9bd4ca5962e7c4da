"""Exit codes, the progress display, and where results go."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from hypergraph.errors import RewriteError
from hypergraph.formats.files import write_text
from rewrite.cli.models import file_of


class Exit(enum.IntEnum):
    DONE = 0
    DIFFERENT = 1
    BAD_INPUT = 2
    UNKNOWN = 3
    FAULT = 70
    """Python's own code for a crash is 1, which a script would take for "different"."""
    INTERRUPTED = 130


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except RewriteError as error:
            code, message = Exit.BAD_INPUT, f"error: {error}"
        except SystemExit as error:
            code, message = Exit.BAD_INPUT, f"error: the model's code called sys.exit({error.code!r})"
        except MemoryError:
            code, message = Exit.BAD_INPUT, "error: out of memory. Use smaller sizes, or pass --device meta."
        except KeyboardInterrupt:
            code, message = Exit.INTERRUPTED, "interrupted"
        except Exception:
            code, message = Exit.FAULT, f"{traceback.format_exc()}\nThis is a fault in rewrite, not in the input."
        click.echo(message, err=True)
        ctx.exit(code)


@contextlib.contextmanager
def working(first: str) -> Iterator[Callable[[str], None]]:
    """A line of progress on a terminal's stderr. Whatever the user's code prints goes to stderr too."""
    if not sys.stderr.isatty():
        with contextlib.redirect_stdout(sys.stderr):
            yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=Console(file=sys.stderr), transient=True) as display:
        task = display.add_task(first, total=None)
        yield lambda text: display.update(task, description=text)


def check_output(path: str | None, specs: Sequence[str], option: str = "-o") -> None:
    """Fail before the work rather than after it."""
    if path is None:
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise RewriteError(f"{option} {path} is a folder. Name a file.")
    if not target.parent.is_dir():
        raise RewriteError(f"cannot write {path}: there is no folder {Path(path).parent}")
    if target.exists() and any(source.samefile(target) for spec in specs if (source := file_of(spec))):
        raise RewriteError(f"{option} {path} would overwrite the model's own file. Choose another name.")


def report(text: str, facts: Any, as_json: bool, path: str | None = None) -> None:
    content = json.dumps(facts, indent=2) if as_json else text
    if path is not None:
        write_text(path, content + "\n")
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        click.echo(content.encode(encoding, "backslashreplace").decode(encoding))


def wrote(path: str, what: str) -> None:
    click.echo(f"wrote {what} to {path}", err=True)
