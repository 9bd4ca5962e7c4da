"""`rewrite compare`."""

from __future__ import annotations

from typing import Any

import click

from rewrite.cli.models import Request, open_models
from rewrite.cli.options import json_option, model_options, output_option, timeout_option
from rewrite.cli.python_code import find
from rewrite.cli.terminal import Exit, check_output, report, working

_SENSES = ("syntax", "graph", "function", "shadow", "marked")


def _one_or_two(ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
    """An option for both sides, or one for each: given twice, or with a comma between."""
    values: list[Any] = [part.strip() for text in given for part in text.split(",")]
    if len(values) > 2:
        raise click.BadParameter("give one for both sides, or one for each")
    if parameter.name == "mark":
        values = [click.INT.convert(value, parameter, ctx) for value in values]
    return tuple(values) if len(values) == 2 else next(iter(values), None)


@click.command()
@click.argument("left")
@click.argument("right")
@model_options
@click.option("--cut", multiple=True, callback=_one_or_two, metavar="PATH[,PATH]", help="Where to compare the states.")
@click.option("--mark", multiple=True, callback=_one_or_two, metavar="N[,N]", help="The cut's marked axis (-1).")
@click.option("--permute", is_flag=True, help="Admit permuting the marks.")
@click.option("--prefix", metavar="MODEL", help="What takes the inputs and feeds both sides.")
@click.option("--on", "finite", metavar="FILE.py:NAME", help="A list of inputs on which to decide the shadows.")
@click.option("--tolerance", type=float, metavar="X", help="Decide ranks in floats, with this relative tolerance.")
@click.option("--weights", metavar="FILE.py:NAME", help="A function from the left state_dict to the right one.")
@click.option("--require", multiple=True, type=click.Choice(_SENSES), help="The senses that set the exit code.")
@timeout_option
@output_option("Write the report here.")
@json_option
def compare(
    left: str,
    right: str,
    request: Request,
    prefix: str | None,
    finite: str | None,
    weights: str | None,
    require: tuple[str, ...],
    output: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Say in what senses two models are the same: syntax, graph, function, shadow and marked.

    The exit code follows the function, and with --cut the shadow too.
    """
    check_output(output, [left, right, prefix or "", finite or "", weights or ""])
    with working("loading the two sides") as progress:
        models, example = open_models([*filter(None, [prefix]), left, right], request)
        options |= {"prefix": models[0] if prefix else None, "inputs": find(finite) if finite else None}
        options |= {"weights": find(weights) if weights else None, **example.options}
        from rewrite import comparing

        result = comparing.compare(models[-2], models[-1], example.args, **options, progress=progress)
    report(str(result), result.to_json(), as_json, output)
    senses = require or (["function"] if options["cut"] is None else ["function", "shadow"])
    statuses = {getattr(result, sense).status for sense in senses}
    code = Exit.DIFFERENT if "different" in statuses else Exit.UNKNOWN if "unknown" in statuses else Exit.DONE
    raise click.exceptions.Exit(code)
