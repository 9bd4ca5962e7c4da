"""The commands. Each imports what it needs when it runs, as torch alone takes seconds."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import click

from hypergraph import Hypergraph, RewriteError, Term
from hypergraph.formats.files import write_text
from rewrite import loading
from rewrite.cli.draw import check_report, draw, report_option, write_report
from rewrite.cli.inputs import Example
from rewrite.cli.models import Request, open_models
from rewrite.cli.options import (
    backward_option,
    byte_count,
    cache_option,
    freeze_option,
    graph_of,
    json_option,
    keep_option,
    model_options,
    output_option,
    rules_option,
    target_option,
    timeout_option,
)
from rewrite.cli.python_code import find
from rewrite.cli.summary import Summary
from rewrite.cli.terminal import Commands, Exit, check_output, report, working, wrote


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hypergraph-rewrite")
def main() -> None:
    """Prove deep-learning blocks equal and find their fastest form.

    \b
    MODEL is file.py:Name, package.module:Name, zoo:NAME, hf:ID, x.json, x.cyb or x.pt2.
    The exit code is 0 for done or equal, 1 for different or a rejected proof,
    2 for bad input and 3 for unknown.

    \b
    rewrite optimize model.py:Block --input 'f32[2,128,64]' -o fast.py
    rewrite prove zoo:standard_block zoo:parallel_block
    """


@main.command()
@click.argument("model")
@model_options
@target_option
@output_option("Write the report here.")
@json_option
def show(model: str, request: Request, target: str | None, output: str | None, as_json: bool) -> None:
    """Describe a model: its inputs, weights, operators and predicted cost."""
    check_output(output, [model])
    with working(f"loading {model}") as progress:
        (opened,), example = open_models([model], dataclasses.replace(request, weights=False, preset="published"))
        progress(f"capturing {model}")
        graph = graph_of(opened, example)
        from rewrite.optimising import describe

        cost = describe(graph, target or "cpu")
    summary = Summary(model, opened, graph, cost)
    report(str(summary), summary.to_json(), as_json, output)


@main.command()
@click.argument("model")
@model_options
@target_option
@click.option("--limit", default=10, type=click.IntRange(1), metavar="N", help="The most forms to list (10).")
@freeze_option
@keep_option
@backward_option
@rules_option
@timeout_option
@cache_option
@output_option("Write the report here.")
@report_option
@json_option
def forms(model: str, request: Request, output: str | None, page: str | None, as_json: bool, **options: Any) -> None:
    """List a model's forms, cheapest first, with the steps that lead to each."""
    check_output(output, [model])
    check_report(page, [model], output)
    with working(f"loading {model}") as progress:
        (opened,), example = open_models([model], request)
        from rewrite import optimising

        found = optimising.forms(opened, example.args, **example.options, **options, progress=progress)
        text = "\n\n".join(f"Form {number} of {len(found)}\n{form}" for number, form in enumerate(found, 1))
        facts = {"model": model, "forms": [form.to_json() for form in found]}
    write_report(page, found, model)
    report(text, facts, as_json, output)


@main.command()
@click.argument("model")
@model_options
@target_option
@click.option("--backend", type=click.Choice(["torch", "c", "inductor", "triton"]), help="What the source runs on.")
@freeze_option
@keep_option
@backward_option
@rules_option
@click.option("--measure", is_flag=True, help="Time the best few forms and tile sizes, and keep the fastest.")
@click.option("--memory-limit", callback=byte_count, metavar="BYTES", help="A bound on the peak, as 512M or 2G.")
@timeout_option
@cache_option
@output_option("Write the form's Python source here.")
@click.option("--proof", metavar="FILE", help="Write the proof that the form equals the model here.")
@report_option
@json_option
def optimize(
    model: str, request: Request, output: str | None, proof: str | None, page: str | None, as_json: bool, **options: Any
) -> None:
    """Find a model's fastest form, and write it as Python."""
    for path in (output, proof):
        check_output(path, [model])
    check_report(page, [model], output, proof)
    with working(f"loading {model}") as progress:
        (opened,), example = open_models([model], request)
        from rewrite import optimising

        form = optimising.optimize(opened, example.args, **example.options, **options, progress=progress)
        text, facts, source = str(form), form.to_json(), form.source if output else ""
    if output:
        write_text(output, source)
        wrote(output, "the source")
    if proof:
        form.proof.save(proof)
        wrote(proof, "the proof")
    write_report(page, form, model)
    report(text, facts, as_json)


@main.command()
@click.argument("left")
@click.argument("right")
@model_options
@click.option("--weights", metavar="FILE.py:NAME", help="A function from the left state_dict to the right one.")
@click.option("--assume", multiple=True, metavar="FACT", help="A sign to take for granted, as 'scale >= 0'.")
@click.option("--backward", is_flag=True, help="Compare the gradients too.")
@click.option("--writes/--no-writes", default=True, help="Whether to compare what the models store, such as caches.")
@rules_option
@timeout_option
@output_option("Write the proof here, or a script that reproduces the difference.")
@report_option
@json_option
def prove(
    left: str,
    right: str,
    request: Request,
    weights: str | None,
    output: str | None,
    page: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Prove two models equal, or show where they differ."""
    check_output(output, [left, right, weights or ""])
    check_report(page, [left, right, weights or ""], output)
    with working("loading the two sides") as progress:
        (first, second), example = open_models([left, right], request)
        conversion = find(weights) if weights else None
        from rewrite import proving
        from rewrite.proving.facts import facts_of

        if request.inputs and (example.args or example.kwargs) and options["assume"]:
            graphs = graph_of(first, example), graph_of(second, example)
            example = example.respecting(facts_of(options["assume"], graphs))
        verdict = proving.prove(
            first, second, example.args, **example.options, weights=conversion, **options, progress=progress
        )
    report(str(verdict), verdict.to_json(), as_json)
    if output and verdict.status != "unknown":
        verdict.save(output)
        wrote(output, "the proof" if verdict.proof else "a script that reproduces the difference")
    write_report(page, verdict, f"{left} and {right}")
    raise click.exceptions.Exit({"equal": Exit.DONE, "different": Exit.DIFFERENT}.get(verdict.status, Exit.UNKNOWN))


main.add_command(draw)


@main.command()
@click.argument("proof")
@click.argument("models", nargs=-1, metavar="[LEFT [RIGHT]]")
@model_options
@json_option
def check(proof: str, models: tuple[str, ...], request: Request, as_json: bool) -> None:
    """Replay a saved proof, and print what it proves. With models, it must be about those."""
    from rules import checker, conventions, proof_file
    from rules.proof import ProofError

    if len(models) > 2:
        raise click.UsageError("a proof has two sides, so give at most two models")
    if not Path(proof).exists() or Path(proof).is_dir():
        raise RewriteError(f"there is no file {proof}. Save a proof with: rewrite prove LEFT RIGHT -o FILE")
    try:
        with working(f"checking {proof}"):
            opened, example = open_models(models, request) if models else ([], Example())
            loaded = proof_file.load(proof)
            graphs = [graph_of(model, example, into_operators=loaded.conventions) for model in opened]
            if graphs:
                from rewrite.proving.checking import compares_writes, require_about  # These bring in torch.
                from rewrite.proving.writes import without_writes

                if not compares_writes(loaded):
                    graphs = list(map(without_writes, graphs, opened))
                require_about(loaded, *graphs)
            assumptions = (conventions.sizes_covered(loaded.left, loaded.right), *checker.check(loaded))
    except ProofError as error:
        report(f"rejected: {error}", {"status": "rejected", "reason": str(error)}, as_json)
        raise click.exceptions.Exit(Exit.DIFFERENT) from None
    lines = ["accepted: these are equal", f"  left:  {_named(loaded.left)}", f"  right: {_named(loaded.right)}"]
    if loaded.steps:
        lines.append(loaded.calculation(most=6))
    lines += ["It rests on:", *(f"  {line}" for line in assumptions)]
    facts = {
        "status": "accepted",
        "left": loaded.left.digest,
        "right": loaded.right.digest,
        "steps": [step.law for step in loaded.steps],
        "assumptions": list(assumptions),
    }
    report("\n".join(lines), facts, as_json)


def _named(graph: Hypergraph) -> str:
    return f"{graph!r} with digest {graph.digest[:12]}"


@main.command()
@click.argument("model")
@model_options
@click.option("--format", "kind", type=click.Choice(loading.FORMATS), default="native", help="The JSON to write.")
@output_option("The file to write.", required=True)
@json_option
def convert(model: str, request: Request, kind: str, output: str, as_json: bool) -> None:
    """Save a model's structure, without its weights' values, as JSON."""
    check_output(output, [model])
    if Path(output).suffix.lower() in (".py", ".cyb", ".pt2"):
        raise RewriteError(
            f"convert writes JSON, so name a .json file. For Python, use: rewrite optimize {model} -o FILE"
        )
    with working(f"loading {model}"):
        (opened,), example = open_models([model], request)
        loading.save(opened if isinstance(opened, Term) else graph_of(opened, example), output, format=kind)
    report(f"wrote {model} to {output}", {"model": model, "output": output, "format": kind}, as_json)
