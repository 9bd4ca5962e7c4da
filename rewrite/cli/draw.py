"""`rewrite draw`, and the `--report` option of other commands."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import hypergraph
from hypergraph.drawing.svg import THEMES
from hypergraph.formats.files import write_text
from rewrite.cli.inputs import settings_of
from rewrite.cli.models import Request, open_models
from rewrite.cli.options import graph_of, json_option, model_options, output_option
from rewrite.cli.terminal import check_output, report, working, wrote

report_option = click.option("--report", "page", metavar="FILE.html", help="Write a page with diagrams here.")


@click.command()
@click.argument("model")
@model_options
@click.option("--depth", type=click.IntRange(0), metavar="N", help="How many levels of modules to open (all).")
@click.option("--module", default="", metavar="PATH", help="Draw only this module.")
@click.option("--flat", is_flag=True, help="Fold no modules into boxes.")
@click.option("--axis", "names", multiple=True, metavar="NAME=N", help="A name for the unnamed axes of one size.")
@click.option("--width", default=1200, type=click.IntRange(300), metavar="PIXELS", help="Where rows break (1200).")
@click.option("--theme", type=click.Choice(THEMES), default="auto", help="By default it follows the viewer's.")
@output_option("The SVG file to write. Without one it is printed.")
@json_option
def draw(model: str, request: Request, names: Sequence[str], output: str | None, as_json: bool, **options: Any) -> None:
    """Draw a model as a string diagram."""
    check_output(output, [model])
    if output and Path(output).suffix.lower() not in (".svg", ""):
        raise hypergraph.RewriteError(f"draw writes SVG, so name a .svg file in the place of {output}")
    given = settings_of(names, "--axis")
    if wrong := next((name for name, size in given.items() if not (size.isdecimal() and len(size) < 19)), None):
        raise hypergraph.RewriteError(f"--axis {wrong}={given[wrong]} needs a size, as in --axis tokens=512")
    axes = {name: int(size) for name, size in given.items()}
    axes |= {n: request.sizes[n] for x in request.inputs for n in x.shape if isinstance(n, str) and n in request.sizes}
    with working(f"loading {model}") as progress:
        (opened,), example = open_models([model], dataclasses.replace(request, weights=False, preset="published"))
        progress(f"capturing {model}")
        graph = graph_of(opened, example)
        progress(f"drawing {model}")
        text = hypergraph.draw(graph, axes=axes, **options)
    if output:
        write_text(output, text)
        report(f"drew {model} in {output}", {"model": model, "output": output}, as_json)
    else:
        report(text.encode("ascii", "xmlcharrefreplace").decode(), {"model": model, "svg": text}, as_json)


def check_report(page: str | None, specs: Sequence[str], *others: str | None) -> None:
    check_output(page, specs, "--report")
    if page and any(other and Path(other).resolve() == Path(page).resolve() for other in others):
        raise hypergraph.RewriteError(f"--report {page} is also named for another output. Give each its own file.")


def write_report(page: str | None, result: Any, title: str) -> None:
    if page:
        from rewrite import reporting

        with working("writing the report"):
            reporting.report(result, page, title=title)
        wrote(page, "the report")
