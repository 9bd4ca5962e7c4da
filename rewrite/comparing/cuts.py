"""A model as it was captured: alone or after a prefix, whole or up to a cut, and at the weights that it holds."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hypergraph import Term, ops
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import symbols_of
from hypergraph.passes.transform import substituted
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing import Signature, state_of
from rewrite.comparing.graphs import composed
from rewrite.comparing.states import example_sizes
from rewrite.proving.points import to_numpy
from rewrite.proving.sides import Call


@dataclass(frozen=True, eq=False)
class Block:
    model: Any
    own: Hypergraph
    """Without the prefix."""
    call: Call
    """What the model itself was captured with."""
    state: Mapping[str, Tensor]
    prefix: Hypergraph | None = None

    @property
    def graph(self) -> Hypergraph:
        return composed(self.prefix, self.own) if self.prefix else self.own

    def holding(self, state: Any) -> Block:
        """The block with these values for its weights, as a term or a hypergraph has none of its own."""
        if state is None:
            return self
        if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
            raise RewriteError("state= takes a state_dict: a mapping from the names of weights to tensors")
        for name, wire in self.own.weights.items():
            if name in state and state[name].shape != wire.shape:
                shapes = list(state[name].shape), list(wire.shape)
                raise RewriteError(f"state= gives {name!r} the shape {shapes[0]}, but the model needs {shapes[1]}")
        if state and not state.keys() & self.own.weights.keys():
            raise RewriteError(
                f"state= names none of the model's weights: {', '.join(self.own.weights) or 'it has none'}"
            )
        return dataclasses.replace(self, state={**self.state, **state})

    def at(self, cut: Any, whose: str) -> Hypergraph:
        """The graph of the state at a cut. Each weight that has a value is a table."""
        graph = dataclasses.replace(self.own, outputs=self._arrays(cut, whose), effects=(), updates=(), activations={})
        graph = composed(self.prefix, graph) if self.prefix else graph
        known = {w: self.state[name] for name, w in graph.weights.items() if name in self.state}
        tables = {w: _table(tensor, w).array for w, tensor in known.items() if not tensor.is_meta}
        return dataclasses.replace(graph, outputs=tuple(substituted(graph.outputs, tables)), effects=(), updates=())

    def bypasses(self, cut: Any) -> bool:
        """Whether the outputs also read the inputs by a path that avoids the cut."""
        # Capture reads a part of a concatenation from its pieces, so those belong to the cut too.
        stops = set(walk((x.wire for x in self._arrays(cut, "the model")), lambda w: w.op != ops.Concat()))
        reached = walk((x.wire for x in self.own.outputs), stops.__contains__)
        return any(isinstance(w.op, ops.Input) and w not in stops for w in reached)

    def _arrays(self, cut: Any, whose: str) -> tuple[Array, ...]:
        if isinstance(cut, tuple | list) and cut:
            return tuple(x for part in cut for x in self._arrays(part, whose))
        if isinstance(cut, nn.Module) and isinstance(self.model, nn.Module):
            cut = next((path for path, module in self.model.named_modules() if module is cut), cut)
        if isinstance(cut, int) and not isinstance(cut, bool):
            cut = str(cut)
        if cut is not None and not isinstance(cut, str):
            raise RewriteError(f"a cut is the path of one of the submodules or labelled blocks of {whose}, not {cut!r}")
        names = self.own.activations
        if cut and cut not in names:
            close = difflib.get_close_matches(cut, names, 1)
            known = ", ".join([*list(names)[:12], "…"] if len(names) > 12 else names)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its cuts are: {known}."
            hint = hint if names else "Only a module with submodules, or a term with labelled blocks, has cuts."
            raise RewriteError(f"{whose} runs no submodule or labelled block called {cut!r}. {hint}")
        arrays = names[cut] if cut else self.own.outputs
        if not arrays:
            raise RewriteError(f"{whose} returns no tensor{f' at {cut!r}' if cut else ''}")
        return arrays


def open_blocks(models: Sequence[Any], call: Call, prefix: Any = None) -> list[Block]:
    """With a prefix, `call` is the prefix's, and the models take what it returns."""
    if prefix is None:
        return [Block(model, captured(model, call), call, state_of(model)) for model in models]
    first = captured(prefix, call)
    shared = {f"prefix.{name}": value for name, value in state_of(prefix).items()}
    inner = _fed_by(first, call)
    try:
        graphs = [captured(model, inner) for model in models]
    except RewriteError as error:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in first.outputs)
        raise RewriteError(f"a model cannot take what the prefix returns, which is {given}: {error}") from error
    return [Block(m, graph, inner, shared | state_of(m), first) for m, graph in zip(models, graphs, strict=True)]


def captured(model: Any, call: Call) -> Hypergraph:
    """A term takes its sizes from the example, if there is one."""
    if not isinstance(call.args, tuple | list):
        raise RewriteError(
            f"args must be a tuple of example inputs, not a {type(call.args).__name__}: write (x,) for one"
        )
    if isinstance(model, Term) and call.args and not call.dynamic_shapes:
        tensors = [x for x in call.args if isinstance(x, Tensor)]
        model = model.accepting([(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors])
    return call.capture(model)


def _fed_by(prefix: Hypergraph, call: Call) -> Call:
    sizes, given = example_sizes([prefix], call), call.tensors(prefix)
    tensors, specs = [], torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    dims = {
        s.ix: torch.export.Dim(s.name, min=int(s.least), max=int(s.most) if s.highs else None) for s in prefix.sizes
    }
    for x in prefix.outputs:
        if odd := [n for n in x.shape if symbols_of(n) and n not in dims]:
            raise RewriteError(f"the prefix returns an axis of size {odd[0]}. Leave out dynamic_shapes.")
        shape = [n if isinstance(n, int) else sizes[next(iter(symbols_of(n)))] for n in x.shape]
        tensors.append(torch.zeros(shape, dtype=getattr(torch, x.dtype), device=given[0].device if given else "cpu"))
        specs[tensors[-1]] = {k: dims[n] for k, n in enumerate(x.shape) if not isinstance(n, int)}
    result = Signature.of(prefix).unflatten(tensors)
    args = tuple(result) if isinstance(result, tuple | list) else (result,)
    return Call(args, None, specs if dims else None)


def _table(tensor: Tensor, wire: Wire) -> Wire:
    data = tensor.detach().cpu().numpy() if tensor.dtype == torch.float32 else to_numpy(tensor)
    return Wire(ops.Table.of(np.asarray(data), wire.dtype)) if data.shape == wire.shape else wire
