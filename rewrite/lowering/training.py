"""A graph with its gradients as a forward pass and a backward pass, under one autograd function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.passes.transform import substituted
from hypergraph.wire import Wire, children, ordered, walk
from rewrite.lowering.code import quoted, tupled
from rewrite.lowering.lowered import Lowered
from rewrite.lowering.merging import merged

_FUNCTION = """\
# The function's arguments are the inputs and then these weights. The backward pass reads those in READ, and gives
# the gradients of those in DERIVED.
ARGUMENTS, READ, DERIVED = {names}, {read}, {derived}
# For each result, the arguments that its gradient reaches.
FOLLOWS = {follows}


def forward(weights, *inputs):
    tensors = [*inputs, *(weights[name] for name in ARGUMENTS)]
    asked = {{k for k, x in enumerate(tensors) if getattr(x, "requires_grad", False)}}
    if not torch.is_grad_enabled() or not asked or not asked <= set(DERIVED):
        return forward_only(weights, *inputs)
    results = Differentiated.apply(*tensors)
    return results if len(results) > 1 else results[0]


class Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        found = forward_pass(dict(zip(ARGUMENTS, tensors[{inputs}:])), *tensors[:{inputs}])
        found = found if isinstance(found, tuple) else (found,)
        results, saved = found[:{outputs}], found[{outputs}:]
        # The caller may write to a result, so the backward pass must not share its memory.
        returned = [y.untyped_storage() for y in results]
        saved = [x.clone() if any(x.untyped_storage() is memory for memory in returned) else x for x in saved]
        ctx.save_for_backward(*(tensors[k] for k in READ), *saved)
        results = tuple(y.detach() for y in results)
        fixed = [y for y, places in zip(results, FOLLOWS) if not any(ctx.needs_input_grad[k] for k in places)]
        ctx.mark_non_differentiable(*fixed)
        ctx.set_materialize_grads(False)
        ctx.types = [(y.shape, y.dtype, y.device) for y in results]
        return results

    @staticmethod
    def backward(ctx, *cotangents):
        if torch.is_grad_enabled():
            raise RuntimeError("a form made with backward=True has no second derivative. Make it without.")
        # An optimiser passes over a weight with no gradient, but decays one whose gradient is zero.
        reached = {{k for g, places in zip(cotangents, FOLLOWS) if g is not None for k in places}}
        cotangents = [
            torch.zeros(shape, dtype=dtype, device=device) if g is None else g
            for g, (shape, dtype, device) in zip(cotangents, ctx.types)
        ]
        held = ctx.saved_tensors
        weights = {{ARGUMENTS[k - {inputs}]: x for k, x in zip(READ, held) if k >= {inputs}}}
        inputs = [x for k, x in zip(READ, held) if k < {inputs}]
        with torch.autocast(next((x.device.type for x in held if not x.is_meta), "cpu"), enabled=False):
            found = backward_pass(weights, *inputs, *held[len(READ) :], *(cotangents[k] for k in {floats}))
        gradients = dict(zip(DERIVED, found if isinstance(found, tuple) else (found,)))
        return tuple(gradients.get(k) if k in reached else None for k in range(len(ctx.needs_input_grad)))"""


class Passes(NamedTuple):
    """`forward` gives the results and what is saved. `backward` takes `read`, what is saved, and the cotangents."""

    forward: Hypergraph
    backward: Hypergraph
    read: list[Wire]


def passes_of(joint: Hypergraph, inputs: int, outputs: int) -> Passes:
    """What the results need anyway is saved for the backward pass, and all else is computed there.

    `joint` takes this many inputs before the cotangents, and has this many outputs before the gradients.
    """
    results, gradients = joint.outputs[:outputs], joint.outputs[outputs:]
    roots = [*(x.wire for x in results), *(x.wire for _, x in joint.updates), *joint.effects]
    early = {
        w.sibling(port) for w in ordered(roots, children) if w.operands or w.op.is_effect for port in range(w.ports)
    }
    late = list(ordered([x.wire for x in gradients], lambda w: () if w in early else children(w)))
    saved = [wire for wire in late if wire in early]
    # Free sizes are read off the inputs.
    read = [wire for wire in joint.inputs[:inputs] if wire in late or wire.free]
    given = [*read, *saved, *joint.inputs[inputs:]]
    arguments = {wire: b.argument(k, *wire.type) for k, wire in enumerate(given)}
    meta = {"autocast": joint.meta["autocast"]} if "autocast" in joint.meta else {}
    forward = dataclasses.replace(
        joint, inputs=joint.inputs[:inputs], outputs=(*results, *(w.array for w in saved)), meta=meta, activations={}
    )
    backward = Hypergraph(tuple(x.wire for x in arguments.values()), tuple(substituted(gradients, arguments)))
    return Passes(forward, backward, read)


def reads_what_is_written(passes: Passes) -> bool:
    written = {target for target, _ in passes.forward.updates}
    return not written.isdisjoint([*passes.read, *walk(x.wire for x in passes.backward.outputs)])


def followed_sources(graph: Hypergraph, sources: Sequence[Wire]) -> list[list[Wire]]:
    """For each output, the sources that autograd would reach from it."""

    def stops(wire: Wire) -> bool:
        return wire.op == ops.Map("detach") or not (is_float(wire.dtype) or "complex" in wire.dtype)

    cones = (set(walk([x.wire], stops)) for x in graph.outputs)
    return [[source for source in sources if source in cone] for cone in cones]


def with_backward(
    plain: Lowered,
    passes: Passes,
    sources: Sequence[Wire],
    follows: Sequence[Sequence[Wire]],
    lowered: Callable[[Hypergraph], Lowered],
) -> Lowered:
    """`plain` runs where no gradient is asked for, or one that is not among those of `sources`."""
    parts = [plain, lowered(passes.forward), lowered(passes.backward)]
    inputs = passes.forward.inputs
    derived = [source.op.label for source in sources if source not in inputs]
    names = list(dict.fromkeys([*(name for part in parts for name in part.program.weights), *derived]))

    def place(wire: Wire) -> int:
        return inputs.index(wire) if wire in inputs else len(inputs) + names.index(wire.op.label)

    read = [*map(place, passes.read), *(len(inputs) + names.index(name) for name in parts[2].program.weights)]
    outputs = plain.graph.outputs
    function = _FUNCTION.format(
        names=tupled(map(quoted, names)),
        read=tuple(read),
        derived=tuple(map(place, sources)),
        follows=tuple(tuple(map(place, own)) for own in follows),
        inputs=len(inputs),
        outputs=len(outputs),
        floats=tuple(k for k, x in enumerate(outputs) if is_float(x.dtype)),
    )
    source = merged([part.source for part in parts], ["forward_only", "forward_pass", "backward_pass"], function)
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    return plain.running(dataclasses.replace(plain.program, source=source, notes=notes, weights=tuple(names)))
