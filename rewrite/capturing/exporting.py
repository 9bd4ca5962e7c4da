"""Running `torch.export` on a model, and saying why when it fails."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from hypergraph.errors import RewriteError
from hypergraph.index import size
from rewrite.capturing.activations import marking
from rewrite.capturing.arguments import fixed_at_one, flat_specs, positional_names, size_names
from rewrite.capturing.signature import Layout, Signature, take_apart
from rewrite.capturing.sizes import Range, Sizes, read_symbols
from rewrite.capturing.watching import Watcher, is_users, vet_backward


@dataclass(frozen=True)
class Traced:
    """An exported program. `prefix` starts the names of its weights, and is not part of the model's own."""

    program: ExportedProgram
    signature: Signature
    prefix: str = ""
    size_names: Mapping[tuple[int, int], str] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    conditions: tuple[Any, ...] = ()
    """What the model's own code found to be true of the sizes."""
    rebound: tuple[str, ...] = ()
    """The buffers that the model replaces. Their new values are the program's last outputs."""
    at_one: Callable[[Collection[str]], Traced] | None = None
    """Traces the model again, with the sizes of these names fixed at 1."""
    activation_trees: Mapping[str, Layout] = field(default_factory=dict)

    @functools.cached_property
    def ranges(self) -> dict[Any, Range]:
        nodes, specs = self.program.graph.find_nodes(op="placeholder"), self.program.graph_signature.input_specs
        given = [node.meta.get("val") for node, s in zip(nodes, specs, strict=True) if s.kind.name == "USER_INPUT"]
        return read_symbols(
            [x for x in given if isinstance(x, Tensor)], self.program.range_constraints, self.size_names
        )

    def sizes(self, ones: Collection[str] = (), fixed: Collection[str] = ()) -> Sizes:
        return Sizes(
            {
                s: 1 if name in fixed else size(name, low if name in ones else max(low, 2), high)
                for s, (name, low, high) in self.ranges.items()
            }
        )


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, so that export meets none of the user's classes."""

    def __init__(self, model: Any, run: Callable[[Sequence[Tensor]], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.run(tensors)


def trace(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Traced:
    tensors: list[Tensor] = []
    layouts = [take_apart(value, tensors) for value in (*args, *kwargs.values())]
    signature = Signature([*positional_names(model, len(args)), *kwargs], len(args), layouts, [])
    return _trace(model, signature, tensors, flat_specs(model, args, kwargs, dynamic_shapes))


def _trace(model: Any, signature: Signature, tensors: Sequence[Tensor], specs: Sequence[dict[int, Any]]) -> Traced:
    owner = getattr(model, "__self__", model)
    signatures: list[Signature] = []
    rebound: list[str] = []
    notes: list[str] = []
    trees: dict[str, Layout] = {}

    def run(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        call = signature.call(inputs)
        before = _attributes(owner)
        branches = watcher.branches() if any(specs) else contextlib.nullcontext()
        with marking(owner) as marked, watcher, watcher.seeds(), branches:
            result = model(*call[0], **call[1])
        trees.update(marked)
        replaced = _replaced_buffers(owner, before, notes)
        rebound[:] = replaced
        outputs: list[Tensor] = []
        returning = dataclasses.replace(signature, result=take_apart(result, outputs))
        signatures.append(_with_stores(returning, [*call[0], *call[1].values()], inputs, outputs))
        return (*outputs, *replaced.values())

    watcher = Watcher(owner, run.__code__)
    flat = _Flat(owner if isinstance(owner, nn.Module) else None, run)
    with _isolated():
        try:
            # Each input is an object of its own, or export would take `f(x, x)` for a function of one tensor.
            examples = tuple(x.clone() if x.is_inference() else x.detach() for x in tensors)
            shapes = (tuple(spec or None for spec in specs),) if any(specs) else None
            program = _export(flat, examples, shapes)
        except RewriteError:
            raise
        except Exception as error:
            raise RewriteError(_explain(error, model, signature.paths)) from error
        notes += [vet_backward(function, *call) for function, call in watcher.functions.items()]
    # Sizes that torch found to be equal are replaced by one of them.
    conditions = tuple(node.shape_env.replace(test) for node, test in watcher.conditions)
    return Traced(
        program,
        signatures[-1],
        "model.",
        size_names(specs),
        tuple(notes),
        conditions,
        tuple(rebound),
        lambda names: _trace(model, signature, *fixed_at_one(tensors, specs, names)),
        trees,
    )


def _export(module: nn.Module, examples: tuple[Tensor, ...], shapes: Any) -> ExportedProgram:
    export = functools.partial(torch.export.export, module, examples, dynamic_shapes=shapes, strict=False)
    try:
        return export()
    except Exception as error:
        if "satisfy the generated guard" not in str(error):
            raise
    # torch cannot show even `min(n, 2 * n) == n`. Such conditions are left in the program, and `Sizes` decides them.
    return export(prefer_deferred_runtime_asserts_over_guards=True)


def _with_stores(
    signature: Signature, arguments: Sequence[Any], inputs: Sequence[Tensor], outputs: list[Tensor]
) -> Signature:
    """Note what the call has stored in its arguments. New tensors that it does not return join `outputs`."""
    held: list[Tensor] = []
    layouts = [take_apart(value, held) for value in arguments]
    if layouts == signature.arguments and [*map(id, held)] == [*map(id, inputs)]:
        return signature
    places = {id(x): k for k, x in reversed(list(enumerate([*inputs, *outputs])))}
    for x in held:
        if id(x) not in places:
            places[id(x)] = len(inputs) + len(outputs)
            outputs.append(x)
    return dataclasses.replace(signature, afterwards=layouts, stored=[places[id(x)] for x in held])


def _attributes(model: Any) -> dict[tuple[str, nn.Module, str], Any]:
    """The buffers, plain tensors and numbers that the modules hold."""
    return {
        (path, module, name): value
        for path, module in (model.named_modules() if isinstance(model, nn.Module) else ())
        for name, value in (*module._buffers.items(), *vars(module).items())
        if isinstance(value, Tensor | int | float)
    }


def _replaced_buffers(model: Any, before: Mapping[Any, Any], notes: list[str]) -> dict[str, Tensor]:
    """export forgets `self.name = value`. For a buffer that is an update; any other is noted, and undone."""
    replaced = {}
    for (path, module, name), new in _attributes(model).items():
        old, full = before.get((path, module, name)), f"{path}.{name}".removeprefix(".")
        if new is old or (type(new) in (int, float) and type(old) is type(new) and old == new):
            continue
        if name in module._buffers and isinstance(old, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
            replaced[full] = new
        elif name in module._buffers and name not in module._non_persistent_buffers_set:
            raise RewriteError(f"the model changes the shape or datatype of its buffer {full}. Write into it instead.")
        else:
            notes.append(f"the model sets its attribute {full}; the graph describes one call, and does not set it")
    return replaced


def adopt(program: ExportedProgram) -> Traced:
    """A program that the user exported."""
    kinds = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}

    def examples(specs: Sequence[Any], kind: str) -> list[Any]:
        arguments = [spec.arg for spec in specs if spec.kind.name == kind]
        return [a.value if hasattr(a, "value") else nodes[a.name].meta["val"] for a in arguments]

    args, kwargs = program.call_spec.in_spec.unflatten(examples(kinds.input_specs, "USER_INPUT"))
    result = program.call_spec.out_spec.unflatten(examples(kinds.output_specs, "USER_OUTPUT"))
    layouts = [take_apart(value, []) for value in (*args, *kwargs.values())]
    return Traced(program, Signature([*[None] * len(args), *kwargs], len(args), layouts, take_apart(result, [])))


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """The same trace whatever the caller's gradient mode, with the generators left alone and torch kept quiet."""
    level = logging.root.manager.disable
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    traces = getattr(torch.fx.config, "do_not_emit_stack_traces", None)
    with (
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        logging.disable(logging.CRITICAL)
        torch.fx.config.do_not_emit_stack_traces = True
        try:
            yield
        finally:
            logging.disable(level)
            torch.fx.config.do_not_emit_stack_traces = bool(traces)


def _explain(error: BaseException, model: Any, inputs: Sequence[str]) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    where = f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
    name = getattr(model, "__name__", type(model).__name__)
    kind, lines = type(error).__name__, [line.strip() for line in str(error).splitlines() if line.strip()]
    if "DataDependent" in kind or "data-dependent" in str(error):
        return (
            f"cannot capture {name}: its control flow depends on the values in a tensor{where}\n"
            "Compute both branches and choose with torch.where, or move the decision out of the model."
            + ' A transformers mixture of experts takes experts_implementation="batched_mm".'
            * ("expert" in where)
        )
    if "Constraints violated" in str(error) or "dynamic_shapes" in str(error):
        details = "\n  ".join(line[:400] for line in lines[:8] if "draft_export" not in line)
        details = re.sub(r"L\['tensors'\]\[(\d+)\]", lambda match: inputs[int(match[1])], details)
        details = re.sub(r" (For more information|If you're using).*", "", details)
        return f"cannot capture {name} with these dynamic_shapes:\n  {details}\nNarrow the ranges, or fix those axes."
    return (
        f"cannot capture {name}: {kind}: {lines[0][:400] if lines else 'no message'}{where}\n"
        "Check that the model runs on these arguments (their number, shapes and datatypes) and under torch.export."
    )
