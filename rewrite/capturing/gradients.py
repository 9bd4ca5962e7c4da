"""Gradients inside a trace. Marks stand for `autograd.grad` and for custom backward passes, and then become wires.

A trace cannot run autograd. So the graph that it gives is differentiated instead, as far as each mark asks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from hypergraph import build as b
from hypergraph import ops
from hypergraph.differentiating import CUSTOM, SOURCE, derived
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing import private
from rewrite.capturing.operators.elementwise import clamp_shares_ties
from rewrite.capturing.private import OpOverload, schema, tree_leaves, tree_map_only

_LIBRARY = torch.library.Library("hypergraph_rewrite", "FRAGMENT")  # type: ignore[no-untyped-call]
_wanted: ContextVar[bool] = ContextVar("gradients", default=False)


def _define(signature: str, like: Callable[..., Any]) -> Any:
    name = signature.partition("(")[0]
    _LIBRARY.define(signature)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, like, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    return getattr(torch.ops.hypergraph_rewrite, name).default


def _blanks(tensors: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in tensors]


_SOURCE = _define("source(Tensor x) -> Tensor", torch.empty_like)
"""The same values in a wire of their own, since a gradient belongs to a tensor and not to what it holds."""
_COTANGENT = _define("cotangent(Tensor like) -> Tensor", torch.empty_like)
_GRADIENT = _define("gradient(Tensor[] sources, Tensor[] results, Tensor[] cotangents) -> Tensor[]", _blanks)
_CUSTOM = _define("custom(Tensor[] results, Tensor[] cotangents, Tensor[] inputs, Tensor[] grads) -> Tensor[]", _blanks)


@contextlib.contextmanager
def keeping_backward_passes() -> Iterator[None]:
    """A graph that is captured here keeps each custom backward as a `CUSTOM` call, for `pullback` to follow."""
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def is_source(wire: Wire) -> bool:
    return wire.op.label == SOURCE


def are_wanted() -> bool:
    return _wanted.get()


def traced_grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`. A gradient that no result depends on is zero."""
    if options.get("is_grads_batched") or not all(isinstance(x, Tensor) for x in tree_leaves((outputs, inputs))):
        raise RewriteError("cannot capture autograd.grad with batched gradients, or with edges in place of tensors")
    results = tree_leaves(outputs)
    given = [None] * len(results) if grad_outputs is None else tree_leaves(grad_outputs)
    cotangents = [torch.ones_like(y) if g is None else g.to(y.dtype) for y, g in zip(results, given, strict=True)]
    with torch.enable_grad():
        found = _GRADIENT(
            tree_leaves(inputs), results, [g.expand_as(y) for y, g in zip(results, cotangents, strict=True)]
        )
    return tuple(found) if options.get("create_graph") else tuple(x.detach() for x in found)


def functional_transforms() -> contextlib.AbstractContextManager[Any]:
    """While a model is traced, `torch.func.vjp` and `torch.func.grad` are spelled with `autograd.grad`."""

    def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
        with torch.enable_grad():
            sources = tree_map_only(Tensor, Tensor.clone, primals)
            result, *aux = function(*sources) if has_aux else [function(*sources)]

        def pull(cotangents: Any) -> Any:
            found = iter(
                torch.autograd.grad(
                    tree_leaves(result), tree_leaves(sources), tree_leaves(cotangents), create_graph=True
                )
            )
            return tree_map_only(Tensor, lambda _: next(found), sources)

        return result, pull, *aux

    def grad(function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Any:
        numbers = (argnums,) if isinstance(argnums, int) else argnums

        def run(*args: Any, **kwargs: Any) -> Any:
            def of_chosen(*chosen: Any) -> Any:
                given = dict(zip(numbers, chosen, strict=True))
                return function(*(given.get(k, x) for k, x in enumerate(args)), **kwargs)

            result, pull, *aux = vjp(of_chosen, *(args[k] for k in numbers), has_aux=has_aux)
            found = pull(torch.ones_like(result))
            found = found[0] if isinstance(argnums, int) else found
            return (found, *aux) if has_aux else found

        return run

    return mock.patch.multiple(torch.func, vjp=vjp, grad=grad)


def with_backward(
    result: Any, inputs: Sequence[Any], backward: Callable[..., Any], fixed: Sequence[Tensor] = ()
) -> Any:
    """The result of a function, whose gradient is what `backward` makes of a cotangent for each of its entries.

    The tensors among `fixed` have no gradient.
    """
    entries = list(result) if isinstance(result, tuple) else [result]
    varies = [isinstance(y, Tensor) and y.is_floating_point() and not any(y is x for x in fixed) for y in entries]
    outputs = [y.clone() for y, true in zip(entries, varies, strict=True) if true]
    if not outputs:
        return result
    cotangents = [_COTANGENT(y) for y in outputs]
    supply = iter(cotangents)
    idle = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in entries]
    found = backward(*(next(supply).clone() if true else zero for zero, true in zip(idle, varies, strict=True)))
    pairs = zip(inputs, found if isinstance(found, tuple) else (found,), strict=False)
    shares = [(x, g) for x, g in pairs if g is not None and isinstance(x, Tensor) and x.is_floating_point()]
    # As in autograd, a gradient takes its input's datatype, and is summed where that was broadcast.
    gradients = [g.sum_to_size(x.shape).to(x.dtype) for x, g in shares]
    supply = iter(_CUSTOM(outputs, cotangents, [x for x, _ in shares], gradients))
    others = [y.detach() if isinstance(y, Tensor) else y for y in entries]
    entries = [next(supply) if true else other for other, true in zip(others, varies, strict=True)]
    return tuple(entries) if isinstance(result, tuple) else entries[0]


def with_first_of_ties(result: Any, x: Tensor, dim: int) -> Any:
    """The result of `max` or `min` along an axis. torch gives one entry the gradient, where `amax` shares it out."""

    def backward(cotangent: Tensor) -> Tensor:
        kept = [1 if k == dim % x.dim() else n for k, n in enumerate(x.shape)]
        return torch.zeros_like(x).scatter_add(dim, result.indices.reshape(kept), cotangent.reshape(kept))

    return type(result)((with_backward(result.values, [x], backward), result.indices))


@contextlib.contextmanager
def keeping_names(tracer: Any, arguments: Any) -> Iterator[None]:
    """Keep the nodes that stand for a call's arguments, unless it writes to them.

    A call such as `float` may give back its very argument, and the trace then knows that tensor by the call's node.
    Its gradient would miss the earlier uses, or, if the call was under `no_grad`, the later ones.
    """
    before = [(x, private.node_of(tracer, x)) for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    yield
    for x, node in before:
        latest = private.node_of(tracer, x)
        if node is not None and latest is not None and latest is not node and not _is_a_write(latest):
            private.set_node(tracer, x, node)


def start_tracking(tracer: Any, x: Tensor) -> None:
    """Give a tensor a new node as it comes to require a gradient, since autograd does not see its earlier uses."""
    if private.node_of(tracer, x) and (node := private.node_of(tracer, x.view_as(x))):
        private.set_node(tracer, x, node)


def _is_a_write(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_a_write(node.all_input_nodes[0])
    return not isinstance(node.target, OpOverload) or schema(node.target).is_mutable


def mark_sources(program: ExportedProgram) -> None:
    """Give each computed tensor whose gradient is asked for a wire of its own, from where it is made."""
    for module in program.graph_module.modules():
        nodes = list(module.graph.nodes) if isinstance(module, GraphModule) else []
        requests = (node for node in nodes if node.target is _GRADIENT)
        sources = dict.fromkeys(source for request in requests for source in request.args[0])
        for source in (source for source in sources if source.op != "placeholder"):
            with module.graph.inserting_after(source):
                mark = module.graph.call_function(_SOURCE, (source,))
            source.replace_all_uses_with(mark, lambda user, mark=mark: user is not mark)
            mark.meta = dict(source.meta)


def resolved(graph: Hypergraph) -> Hypergraph:
    """The graph with its marks turned into wires."""
    has_marks = any(w.op.label in _NAMES for w in graph.effects)
    if (has_marks or are_wanted()) and clamp_shares_ties():
        graph = dataclasses.replace(graph, transcript=None).rebuild(_with_bound_first)
    if not has_marks:
        return graph
    found: dict[ops.Opaque, list[Array]] = {}
    origins = {wire: origin for wire, origin in graph.origins.items() if wire.op.label not in _NAMES}

    def differentiate(wire: Wire, operands: list[Array]) -> Array | None:
        if wire.op.label == str(_CUSTOM) and isinstance(wire.op, ops.Opaque):
            return Wire(
                dataclasses.replace(wire.op, name=CUSTOM, arguments="", serial=None), operands, 0, wire.port
            ).array
        if wire.op.label != str(_GRADIENT) or not isinstance(wire.op, ops.Opaque):
            return None
        if wire.op not in found:
            sources, results, cotangents = (
                [operands[x["operand"]] for x in xs] for xs in json.loads(wire.op.arguments)["args"]
            )
            if not all(x.is_whole and (x.wire.op.variable or is_source(x.wire)) for x in sources):
                raise RewriteError(
                    f"cannot capture {graph.origin(wire)}: what it differentiates by has been written to"
                )
            wires = [x.wire for x in sources]
            # A pass ends at each source, so one that lies behind another needs a pass of its own.
            behind = set(walk(w for source in wires for w in source.inputs))
            passes = [wires] if behind.isdisjoint(wires) else [[source] for source in wires]
            found[wire.op] = [x for own in passes for x in derived(results, cotangents, own, origins)]
        return found[wire.op][wire.port]

    effects = tuple(w for w in graph.effects if w.op.label not in _NAMES)
    graph = dataclasses.replace(graph, effects=effects, transcript=None).rebuild(differentiate)
    graph = dataclasses.replace(graph, origins={**graph.origins, **origins})
    return graph.rebuild(_unmarked) if are_wanted() else without_marks(graph)


def without_marks(graph: Hypergraph) -> Hypergraph:
    """Values alone: each custom function has the gradient of its forward again."""

    def plain(wire: Wire, operands: list[Array]) -> Array | None:
        return operands[wire.port] if wire.op.label == CUSTOM else _unmarked(wire, operands)

    return graph.rebuild(plain)


def _with_bound_first(wire: Wire, operands: list[Array]) -> Array | None:
    """A clamp's record gives a tie's gradient to its first operand, where newer torch gives none at a number."""
    is_clamp = wire.op in (ops.Map("clamp_min"), ops.Map("clamp_max")) and b.value_of(operands[1]) is not None
    return b.pointwise(wire.op.label, *reversed(operands)) if is_clamp else None


def _unmarked(wire: Wire, operands: list[Array]) -> Array | None:
    return operands[0] if is_source(wire) else None


_NAMES = frozenset(map(str, (_SOURCE, _COTANGENT, _GRADIENT, _CUSTOM)))
