"""The options that several commands share."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import click

from hypergraph import Hypergraph, Term
from rewrite.cli.inputs import Example, Input, settings_of, sizes_of
from rewrite.cli.models import Request
from rewrite.cli.python_code import rules_of

Command = Callable[..., None]


def _finite(ctx: click.Context, parameter: click.Parameter, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise click.BadParameter("give a positive number of seconds")
    return seconds


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
target_option = click.option("--target", metavar="NAME", help="cpu, a100 or h100. The default is the inputs' device.")
timeout_option = click.option(
    "--timeout", default=60.0, callback=_finite, metavar="SECONDS", help="The search's budget (60)."
)
freeze_option = click.option("--freeze", is_flag=True, help="Allow work on the weights ahead of time.")
backward_option = click.option("--backward", is_flag=True, help="Derive the backward pass too.")
keep_option = click.option("--keep", multiple=True, metavar="PATH", help="A submodule whose result must survive.")
cache_option = click.option("--no-cache", "cache", flag_value=False, default=True, help="Leave the disk cache alone.")


def _rules_in(ctx: click.Context, parameter: click.Parameter, places: tuple[str, ...]) -> list[Any]:
    return [rule for place in places for rule in rules_of(place)]


rules_option = click.option(
    "--rules", multiple=True, callback=_rules_in, metavar="FILE.py", help="Equations of your own: all, or FILE.py:NAME."
)


def byte_count(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", text.lower())):
        raise click.BadParameter("give a number of bytes, as 1000000, 512M or 2G")
    return float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " "))


def output_option(text: str, required: bool = False) -> Callable[[Command], Command]:
    return click.option("-o", "--output", metavar="FILE", required=required, help=text)


def model_options(command: Command) -> Command:
    """The options that say how to make a model, gathered into one `request`."""

    @click.option("--input", "inputs", multiple=True, metavar="TYPE", help="An input, as 'f32[2,128,64]'. One each.")
    @click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="A setting, or a name in --input.")
    @click.option("--graph", metavar="FILE", help="A graph with typed edges, for the sizes of a .cyb file.")
    @click.option("--option", "options", multiple=True, metavar="NAME=VALUE", help="A reading of a pyncd or .cyb file.")
    @click.option("--device", metavar="NAME", help="cpu, cuda, or meta to allocate nothing.")
    @functools.wraps(command)
    def gathered(inputs: list[str], sizes: list[str], graph: str, options: list[str], device: str, **rest: Any) -> None:
        parsed = [Input.parse(text) for text in inputs]
        command(request=Request(parsed, sizes_of(sizes), graph, settings_of(options, "--option"), device), **rest)

    return gathered


def graph_of(model: Any, example: Example, into_operators: bool = False) -> Hypergraph:
    """With `into_operators`, custom operators that launch Triton kernels are read, as `prove` reads them."""
    if isinstance(model, Term | Hypergraph):
        return model.graph() if isinstance(model, Term) else model
    if into_operators:
        from rewrite.proving.sides import Call

        return Call(example.args, **example.options).capture(model)
    from rewrite.capturing import capture

    return capture(model, example.args, **example.options)
