"""Running `torch.export` on a model, and saying why when it fails."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from hypergraph.errors import RewriteError
from hypergraph.index import size
from rewrite.capturing import flex, gradients, private
from rewrite.capturing.activations import marking
from rewrite.capturing.arguments import fixed_at_one, flat_specs, positional_names, size_names
from rewrite.capturing.functions import Application, intercepting
from rewrite.capturing.kernels import Kernels
from rewrite.capturing.loops.replay import Replay
from rewrite.capturing.python_state import PythonState
from rewrite.capturing.signature import Layout, Signature, take_apart
from rewrite.capturing.sizes import Range, Sizes, read_symbols
from rewrite.capturing.stand_ins import restore_operators
from rewrite.capturing.watching import Watcher, is_users
from rewrite.lifting import Unreadable

_FOLLOWED_ONCE = "a custom backward is followed by the model's own autograd.grad, and no further"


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
    unkept: tuple[tuple[str, str], ...] = ()
    """What the model does and a module made from the graph would not, each with a remedy."""
    for_export: Callable[[], Traced] | None = None
    """If the model asked whether it is being compiled or exported: traces it again, and answers that it is."""
    kernels: Kernels = field(default_factory=Kernels)
    has_functions: bool = False
    """Whether it applies a custom autograd function."""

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


def _trace(
    model: Any,
    signature: Signature,
    tensors: Sequence[Tensor],
    specs: Sequence[dict[int, Any]],
    asked_at: str | None = None,
) -> Traced:
    """The path that the model takes when it runs, or else, given the line at which it asks, its path for export."""
    notes: list[str] = []
    unkept: list[tuple[str, str]] = []
    if asked_at:
        notes.append(
            "the model computes the same whether or not it is being compiled or exported, which it asks at "
            f"{asked_at}; its path for export is the one captured"
        )
    attempt = functools.partial(_Attempt, model, signature, tensors, specs, eager=not asked_at)
    with _isolated():
        done = attempt(entrywise=(), marks=gradients.are_wanted())
        for_export = functools.partial(_trace, model, signature, tensors, specs, done.watcher.asked_at)
        if done.error and done.watcher.asked_at and not isinstance(done.error, Unreadable):
            return for_export()
        done.require_success()
        if done.watcher.differentiates:
            done = attempt(entrywise=(), marks=True, differentiates=True)
            done.require_success()
        applications = () if done.watcher.marks_gradients else done.applications.values()
        # A backward is tried by running it, which one that goes with a kernel may not survive.
        backwards = [(x, "other" if done.kernels.launches else x.backward()) for x in applications]
        if entrywise := {call.identity for call, kind in backwards if kind == "entrywise"}:
            done = attempt(entrywise=entrywise)
            done.require_success()
    notes += done.kernels.notes
    if done.kernels.launches:
        remedy = "Register its wrapper with torch.library.custom_op, which keeps it as a call."
        unkept.append(("Triton kernels are read for their values, and autograd does not see them", remedy))
    for call, kind in backwards:
        name = call.function.__qualname__
        if kind == "other":
            remedy = "Write it with detach(), or register it with torch.library.custom_op, which keeps it as a call."
            unkept.append((f"the custom backward of {name} ({os.path.basename(call.source)}) is left out", remedy))
        elif call.identity in entrywise:
            notes.append(f"the backward of {name} scales the gradient entry by entry (tested, not proved)")
        else:
            notes.append(f"the backward of {name} is the derivative of its forward (tested, not proved)")
    if done.watcher.marks_gradients and done.applications and not gradients.are_wanted():
        unkept.append((_FOLLOWED_ONCE, "Write the custom function with detach()."))
    for path, module in _modules(done.owner):
        if private.has_backward_hooks(module):
            remedy = "Remove them, or write their effect with detach()."
            unkept.append((f"the backward hooks of {path or 'the model'} are left out", remedy))
    for generator in done.drawn_from:
        remedy = "Draw with torch.rand instead, and choose with torch.where."
        unkept.append((f"the model's random numbers from {generator} are fixed at one draw", remedy))
    for source in done.watcher.experts.sources:
        notes.append(f"the steps that the loop at {source} skips, for experts with no tokens, would change nothing")
    if line := done.watcher.reads_gradient_mode_at:
        notes.append(f"the model computes the same whether or not gradients are needed, which it asks at {line}")
    if done.uses_flex:
        notes.append("a block mask hides nothing that its mask_mod shows, as when create_block_mask made it")
    for name in done.changed:
        notes.append(f"the model sets its attribute {name}; the graph describes one call, and does not set it")
    return Traced(
        done.program,
        done.signature,
        "model.",
        size_names(specs),
        (*notes, *(line for line, _ in unkept if line != _FOLLOWED_ONCE)),
        # Sizes that torch found to be equal are replaced by one of them.
        tuple(environment.replace(test) for environment, test in done.watcher.conditions),
        done.rebound,
        lambda names: _trace(model, signature, *fixed_at_one(tensors, specs, names), asked_at),
        done.activation_trees,
        tuple(unkept),
        for_export if done.watcher.asked_at else None,
        done.kernels,
        has_functions=bool(backwards),
    )


class _Attempt:
    """One run of the model under `torch.export`, and what was seen of it.

    If `eager`, the model is told that it is not being traced. `entrywise` is as for `intercepting`.
    With `marks`, custom backward passes are traced too. `differentiates` says that the model will ask for gradients.
    """

    def __init__(
        self,
        model: Any,
        signature: Signature,
        tensors: Sequence[Tensor],
        specs: Sequence[dict[int, Any]],
        eager: bool,
        entrywise: Collection[Hashable],
        marks: bool = False,
        differentiates: bool = False,
    ) -> None:
        self.model, self.owner = model, getattr(model, "__self__", model)
        self.eager, self.entrywise, self.has_free_sizes = eager, entrywise, any(specs)
        self.given = self.signature = signature
        self.watcher = Watcher(self.owner, _Attempt._run.__code__)
        self.watcher.marks_gradients, self.watcher.differentiates = marks, differentiates
        self.applications: dict[Hashable, Application] = {}
        self.kernels = Kernels(differentiated=marks)
        self.error: Exception | None = None
        self.uses_flex = False
        self.state = PythonState(model)
        # Each input is an object of its own, or export would take `f(x, x)` for a function of one tensor.
        examples = tuple(x.clone() if x.is_inference() else x.detach() for x in tensors)
        shapes = (tuple(spec or None for spec in specs),) if self.has_free_sizes else None
        flat = _Flat(self.owner if isinstance(self.owner, nn.Module) else None, self._run)
        try:
            self.program = self._export(flat, examples, shapes)
            if self.watcher.replay:
                self.watcher.replay.restore(self.program.graph_module)
            self.watcher.experts.require_idle_steps(self.program.graph_module)
            restore_operators(self.program)
            gradients.mark_sources(self.program)
        except Exception as error:
            self.error = error
        finally:
            self.state.restore()

    def require_success(self) -> None:
        if isinstance(self.error, RewriteError):
            raise self.error
        if self.error:
            raise RewriteError(_explain(self.error, self.model, self.given.paths)) from self.error

    def _export(self, module: nn.Module, examples: tuple[Tensor, ...], shapes: Any) -> ExportedProgram:
        export = functools.partial(torch.export.export, module, examples, dynamic_shapes=shapes, strict=False)
        try:
            return export()
        except Exception as error:
            if "satisfy the generated guard" not in str(error):
                raise
        self.state.restore()
        # torch cannot show even `min(n, 2 * n) == n`. Such conditions are left in the program for `Sizes` to decide.
        return export(prefer_deferred_runtime_asserts_over_guards=True)

    def _run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        args, kwargs = self.given.call(inputs)
        before, watcher = _buffers(self.owner), self.watcher
        watcher.tracer = private.current_tracer()
        watcher.replay = replay = Replay()
        tracks = (lambda: watcher.tracks_gradients) if watcher.marks_gradients else None
        with (
            marking(self.owner) as self.activation_trees,
            intercepting(self.entrywise, watcher.source, tracks) as self.applications,
            gradients.functional_transforms(),
            watcher.as_if_eager() if self.eager else contextlib.nullcontext(),
            watcher.branches() if self.has_free_sizes else contextlib.nullcontext(),
            watcher.seeds(),
            watcher.gradient_mode(),
            watcher.experts.unrolling(watcher.source),
            flex.written_out(functools.partial(setattr, self, "uses_flex", True)),
            self.kernels.reading(),
            watcher,
        ):
            result = self.model(*args, **kwargs)
        self.changed, self.drawn_from = self.state.changed(), self.state.drawn_from()
        replaced = _replaced_buffers(self.owner, before, self.changed)
        self.rebound = tuple(replaced)
        outputs: list[Tensor] = []
        returning = dataclasses.replace(self.given, result=take_apart(result, outputs))
        self.signature = _with_stores(returning, [*args, *kwargs.values()], inputs, outputs)
        replay.withdraw([*outputs, *replaced.values()])
        for assignment in watcher.assignments:
            assignment.check([*outputs, *replaced.values()])
        return (*outputs, *replaced.values())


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


def _modules(model: Any) -> list[tuple[str, nn.Module]]:
    return list(model.named_modules()) if isinstance(model, nn.Module) else []


def _buffers(model: Any) -> dict[tuple[str, nn.Module, str], Tensor | None]:
    return {(path, module, name): x for path, module in _modules(model) for name, x in private.buffers(module).items()}


def _replaced_buffers(model: Any, before: Mapping[Any, Any], changed: list[str]) -> dict[str, Tensor]:
    """export forgets `self.name = value`. That is an update if the buffer keeps its type, and else joins `changed`."""
    replaced = {}
    for (path, module, name), new in _buffers(model).items():
        old, full = before.get((path, module, name)), f"{path}.{name}".removeprefix(".")
        if new is old:
            continue
        if old is not None and new is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
            replaced[full] = new
        elif name not in private.transient_buffers(module):
            raise RewriteError(f"the model changes the shape or datatype of its buffer {full}. Write into it instead.")
        else:
            changed.append(full)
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
