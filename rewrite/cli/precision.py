"""`rewrite precision`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from hypergraph import RewriteError
from hypergraph.formats.files import jsonable
from rewrite.cli.draw import check_report, report_option, write_report
from rewrite.cli.models import Request, open_models
from rewrite.cli.options import json_option, model_options, output_option
from rewrite.cli.python_code import find
from rewrite.cli.terminal import check_output, report, working

if TYPE_CHECKING:
    from rewrite.rounding import Precision


@click.command()
@click.argument("model")
@model_options
@click.option("--autocast", type=click.Choice(["bfloat16", "float16"]), help="Run the model under autocast.")
@click.option("--state", metavar="FILE.py:NAME", help="A state_dict, for a model that holds no weights.")
@click.option("--bits", metavar="WIDTH", help="Predict the error with every weight at this width, as 4 or float8_e5m2.")
@click.option("--mean-bits", type=float, metavar="X", help="Give the best widths that have this mean.")
@click.option("--widths", metavar="N,N", help="The widths that --mean-bits chooses among (2 to 16).")
@click.option("--group", type=click.IntRange(1), metavar="N", help="The entries that share a scale (a row).")
@output_option("Write the report here.")
@report_option
@json_option
def precision(
    model: str,
    request: Request,
    autocast: str | None,
    state: str | None,
    output: str | None,
    page: str | None,
    as_json: bool,
    **quantising: Any,
) -> None:
    """Estimate a model's rounding error, its sources, and the error of quantising its weights."""
    check_output(output, [model, state or ""])
    check_report(page, [model, state or ""], output)
    if quantising["widths"] and quantising["mean_bits"] is None:
        raise RewriteError("--widths goes with --mean-bits")
    if quantising["group"] and quantising["mean_bits"] is None and not quantising["bits"]:
        raise RewriteError("--group goes with --bits or --mean-bits")
    with working(f"loading {model}") as progress:
        (opened,), example = open_models([model], request)
        from rewrite import rounding

        given = find(state) if state else None
        found = rounding.precision(
            opened, example.args, kwargs=example.kwargs, autocast=autocast, state=given, progress=progress
        )
        progress("rounding the weights")
        lines, facts = _quantised(found, **quantising)
    write_report(page, found, model)
    report("\n".join([str(found), *lines]), {"model": model, **found.to_json(), **facts}, as_json, output)


def _quantised(
    found: Precision, bits: str | None, mean_bits: float | None, widths: str | None, group: int | None
) -> tuple[list[str], dict[str, Any]]:
    from rewrite.rounding.quantising import INTEGERS

    lines, facts = [], dict[str, Any]()
    if bits:
        error = found.quantised(bits, group=group)
        lines.append(f"estimated error with every weight at {bits}: {error:.2g}")
        facts["quantised"] = {"bits": bits, "error": jsonable(error)}
    if mean_bits is not None:
        choices = [width.strip() for width in widths.split(",")] if widths else INTEGERS
        chosen = found.allocate(mean_bits, group=group, widths=choices)
        error = found.quantised(chosen, group=group)
        lines.append(f"estimated error with the best widths at a mean of {mean_bits:g} bits: {error:.2g}")
        lines += [f"  {width:>2}  {name}" for name, width in chosen.items()]
        facts["allocation"] = {"bits": chosen, "error": jsonable(error)}
    return lines, facts
