"""Tracing a loop's later steps without `torch.export`, which takes milliseconds for each call.

A call that was traced before, with the same constants and with tensors of the same layout, makes the same nodes again.
Plain indexing is written down directly, since its positions change from step to step. Every step of the user's code
still runs, and any other call is traced as usual. The nodes wait in a graph of their own while export's passes run.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.traceback import get_current_meta

from hypergraph.errors import RewriteError
from rewrite.capturing import private

_WARM_UP = 12
"""How many calls one line of one module makes before it is taken to be in a loop."""
_ROWS = (Tensor.select, torch.select, Tensor.unbind, torch.unbind)
_LITERALS = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format, torch.layout)

aten = torch.ops.aten
_LIBRARY = torch.library.Library("hypergraph_rewrite", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("stretch(Tensor(a!)[] inputs, int number) -> Tensor[]")  # type: ignore[no-untyped-call]
_STRETCH = torch.ops.hypergraph_rewrite.stretch.default
"""Stands for some replayed calls in export's graph. It never runs."""


class _Layout(NamedTuple):
    """A node's value is `like` that of the traced call, `offset` past tensor number `base` or else in new memory."""

    like: Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    base: int | None = None
    offset: int = 0

    def tensor(self, earlier: Sequence[Tensor]) -> Tensor:
        memory = None if self.base is None else earlier[self.base]
        offset = self.offset + (0 if memory is None else int(memory.storage_offset()))
        return private.fake_tensor(self.like, memory, offset, self.shape, self.strides)


class _Template(NamedTuple):
    """What a call did. Its tensors are numbered: first the arguments, then the value of each node."""

    sources: list[Node]
    nodes: list[tuple[Node, _Layout | None]]
    bound: list[tuple[int, int]]
    """The tensors that the caller holds afterwards, each with the number of the node that now stands for it."""
    result: int | None


@dataclass
class _Stretch:
    """Replayed calls in a row. `exits` has the node of export's graph for each of them that is read from outside."""

    marker: Node
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    exits: dict[Node, Node] = field(default_factory=dict)


class Replay:
    """Serves one trace: `call` for each call, `withdraw` when the model has returned, and `restore` after export."""

    def __init__(self) -> None:
        self._tracer, self._graph = private.current_tracer(), Graph()
        self._visits: Counter[Hashable] = Counter()
        self._templates: dict[Hashable, _Template | None] = {}
        self._views: dict[Hashable, Node] = {}
        self._stretches: list[_Stretch] = []
        self._names = (f"replayed_{k}" for k in itertools.count())

    def is_in_loop(self, line: Hashable, func: Callable[..., Any], args: Sequence[Any]) -> bool:
        """Whether a call comes from a line that has made many, or takes a long tensor apart for a loop."""
        self._visits[line] += 1
        if func in (Tensor.unbind, torch.unbind) and args:
            return any(type(n) is int and n > _WARM_UP for n in args[0].shape)
        return self._visits[line] > _WARM_UP

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with private.untraced():
            is_store = func is Tensor.__setitem__ and self._is_plain(args[2:]) and args[0].device == args[2].device
            view = self._indexed(*args[:2]) if is_store else None
            is_copy = view is not None and view.dim() >= args[2].dim()
        if not is_copy:
            return self._call(func, args, kwargs)
        self._call(Tensor.copy_, (view, args[2]), {})
        return None

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        with private.untraced():
            if (views := self._indexing(func, args, kwargs)) is not None:
                return views
            key = self._key(func, args, kwargs, tensors)
            if template := self._templates.get(key):
                return self._replayed(template, tensors)
        if key is None or key in self._templates:
            return func(*args, **kwargs)
        sources, last = [self._node(x) for x in tensors], self._last()
        result = func(*args, **kwargs)
        with private.untraced():
            self._templates[key] = self._template(tensors, sources, last, result)
        return result

    # Calls that repeat

    def _key(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Hashable:
        """All that decides what a call does, or None. Fills `tensors` with the distinct ones among the arguments."""
        parts: list[Any] = [func, *kwargs, torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
        parts += [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
        parts.append(torch.get_default_dtype())
        pending, numbers = [*args, *kwargs.values()], dict[int, int]()
        while pending:
            x = pending.pop()
            if isinstance(x, Tensor):
                if numbers.setdefault(id(x), len(tensors)) == len(tensors):
                    tensors.append(x)
                parts.append(numbers[id(x)])
            elif isinstance(x, tuple | list):
                parts.append((type(x), len(x)))
                pending += x
            elif isinstance(x, _LITERALS):
                parts.append(repr(x))
            else:
                return None
        is_torchs = (getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch"
        if not is_torchs or not tensors or not self._is_plain(tensors):
            return None
        return *parts, *((x.shape, x.stride(), x.dtype, x.device) for x in tensors)

    def _template(self, tensors: list[Tensor], sources: list[Node], last: Node, result: Any) -> _Template | None:
        made = list(itertools.takewhile(lambda node: node is not last, reversed(self._tracer.graph.nodes)))[::-1]
        numbers = {node: k for k, node in enumerate([*sources, *made])}
        held = [*tensors, *([] if result is None or any(result is x for x in tensors) else [result])]
        if not made or len(numbers) < len(sources) + len(made) or not self._is_plain(held):
            return None
        values, nodes = list(tensors), list[tuple[Node, _Layout | None]]()
        for node in made:
            op, x = node.target, node.meta.get("val")
            if not isinstance(op, private.OpOverload) or op.namespace != "aten" or "strided" in str(op):
                return None
            if torch.Tag.inplace_view in op.tags or any(source not in numbers for source in node.all_input_nodes):
                return None
            if x is not None and not private.is_plain_fake(x):
                return None
            nodes.append((node, None if x is None else _layout(x, values)))
            values.append(x)
        ends = [numbers.get(self._node(x), -1) for x in held]
        if -1 in ends:
            return None
        # A new result is the value of its node, and an argument keeps its own number.
        places = [*range(len(tensors)), *ends[len(tensors) :]]
        returned = next((k for k, x in zip(places, held, strict=True) if x is result), None)
        bound = [(k, end) for k, end in zip(places, ends, strict=True) if end >= len(tensors)]
        return _Template(sources, nodes, bound, returned)

    def _replayed(self, template: _Template, tensors: list[Tensor]) -> Tensor | None:
        nodes = [self._node(x) for x in tensors]
        image, values = dict(zip(template.sources, nodes, strict=True)), list[Any](tensors)
        for node, layout in template.nodes:
            values.append(layout and layout.tensor(values))
            args, kwargs = map_arg((node.args, node.kwargs), image.__getitem__)
            image[node] = self._append(node.target, args, kwargs, values[-1])
            nodes.append(image[node])
        for tensor, node_number in template.bound:
            private.set_node(self._tracer, values[tensor], nodes[node_number])
        return None if template.result is None else values[template.result]

    # Indexing

    def _indexing(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that only takes views, or None for any other."""
        if func is Tensor.__getitem__:
            return self._indexed(*args)
        if func not in _ROWS or not args or not self._is_plain(args[:1]):
            return None
        x, given = args[0], dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
        if type(dim := given.get("dim", 0)) is not int or not -x.dim() <= dim < x.dim() or 0 in x.shape:
            return None
        before = (slice(None),) * (dim % x.dim())
        if func in (Tensor.unbind, torch.unbind):
            return tuple(self._indexed(x, (*before, k)) for k in range(x.shape[dim]))
        return self._indexed(x, (*before, given["index"])) if type(given.get("index")) is int else None

    def _indexed(self, x: Tensor, index: Any) -> Tensor | None:
        calls = _view_calls(x, index) if self._is_plain([x]) else None
        if not calls:
            return None
        node = self._node(x)
        for k, (op, *args) in enumerate(calls, 1):
            key = (node, op, *args, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
            if k < len(calls) and key in self._views:
                node = self._views[key]
            else:
                node = self._append(op, (node, *args), {}, _view_layout(x, op, *args).tensor([x]))
            # Only a view that the model never holds can serve again.
            x = (self._views.setdefault(key, node) if k < len(calls) else node).meta["val"]
        private.set_node(self._tracer, x, node)
        return x

    # The graphs

    def _is_plain(self, values: Iterable[Any]) -> bool:
        return all(private.is_plain_fake(x) and private.node_of(self._tracer, x) for x in values)

    def _node(self, x: Tensor) -> Node:
        node = private.node_of(self._tracer, x)
        assert node is not None
        return node

    def _last(self) -> Node:
        node: Node = next(iter(reversed(self._tracer.graph.nodes)))
        return node

    def _append(self, op: Any, args: Any, kwargs: Any, value: Tensor | None) -> Node:
        if not self._stretches or self._last() is not self._stretches[-1].marker:
            marker = self._tracer.create_node("call_function", _STRETCH, ([], len(self._stretches)), {})
            self._stretches.append(_Stretch(marker))
        node = self._graph.create_node("call_function", op, args, kwargs, next(self._names))
        node.meta = {"val": value, "custom": dict(get_current_meta().get("custom", {}))}
        self._stretches[-1].nodes.append(node)
        return node

    def withdraw(self, results: Iterable[Tensor]) -> None:
        """Have export's graph read the replayed nodes only through the markers of their stretches."""
        home, graph = {node: s for s in self._stretches for node in s.nodes}, self._tracer.graph

        def visible(node: Node) -> Node:
            if node in home and node not in (stretch := home[node]).exits:
                with graph.inserting_after(stretch.marker):
                    stretch.exits[node] = graph.call_function(operator.getitem, (stretch.marker, len(stretch.exits)))
                stretch.exits[node].meta = stretch.marker.meta | {"val": node.meta["val"]}
            return home[node].exits[node] if node in home else node

        for node in list(graph.nodes) if home else ():
            if any(source in home for source in node.all_input_nodes):
                node.args, node.kwargs = map_arg((node.args, node.kwargs), visible)
        for stretch in self._stretches:
            read = (source for node in stretch.nodes for source in node.all_input_nodes)
            stretch.inputs = list(dict.fromkeys(source for source in read if home.get(source) is not stretch))
            stretch.marker.update_arg(0, list(map(visible, stretch.inputs)))
        for x in results:
            if private.node_of(self._tracer, x) in home:
                private.set_node(self._tracer, x, visible(self._node(x)))
        for stretch in self._stretches:
            stretch.marker.meta["val"] = [node.meta["val"] for node in stretch.exits]

    def restore(self, module: GraphModule) -> None:
        """Put the replayed nodes in the place of their markers."""
        graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
        markers = [node for graph in graphs for node in graph.find_nodes(op="call_function", target=_STRETCH)]
        if len(markers) != len(self._stretches):
            raise RewriteError(f"torch {torch.__version__} dropped some steps of a loop from its trace")
        for marker in markers:
            inputs, number = marker.args
            graph, stretch = marker.graph, self._stretches[number]
            image = dict(zip(stretch.inputs, inputs, strict=True))
            with graph.inserting_before(marker):
                for node in stretch.nodes:
                    args, kwargs = map_arg((node.args, node.kwargs), image.__getitem__)
                    image[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
                    image[node].meta = node.meta
            exits = [image[node] for node in stretch.exits]
            _replace_results(marker, exits)


def _replace_results(marker: Node, values: Any) -> None:
    image = {user: values[user.args[1]] for user in marker.users}
    for reader in {reader for user in image for reader in user.users}:
        reader.args, reader.kwargs = map_arg((reader.args, reader.kwargs), lambda node: image.get(node, node))
    for node in (*image, marker):
        marker.graph.erase_node(node)


def _layout(x: Tensor, earlier: Sequence[Tensor | None]) -> _Layout:
    for base, y in enumerate(earlier):
        if y is not None and private.share_storage(x, y):
            return _Layout(x, x.shape, x.stride(), base, int(x.storage_offset() - y.storage_offset()))
    return _Layout(x, x.shape, x.stride())


def _view_calls(x: Tensor, index: Any) -> list[tuple[Any, ...]] | None:
    """Operators that give `x[index]`, if the index is made of valid integers, slices, None and an ellipsis.

    The new axes come first, since that much is the same at every step.
    """
    items = list(index) if type(index) is tuple else [index]
    unnamed = x.dim() - sum(type(item) in (int, slice) for item in items)
    ellipses = [k for k, item in enumerate(items) if item is ...]
    if unnamed < 0 or len(ellipses) > 1:
        return None
    for k in ellipses:
        items[k : k + 1] = [slice(None)] * unnamed
    new_axes, parts, sizes = list[tuple[Any, ...]](), list[tuple[Any, ...]](), iter(x.shape)
    for place, item in enumerate(items):
        dim = place - sum(op is aten.select.int for op, *_ in parts)
        if item is None:
            new_axes.append((aten.unsqueeze.default, place))
        elif type(item) is int and -(size := next(sizes)) <= item < size:
            parts.append((aten.select.int, dim, item % size))
        elif type(item) is slice and _is_plain_slice(item) and (kept := range(size := next(sizes))[item]):
            if len(kept) < size:
                parts.append((aten.slice.Tensor, dim, kept.start, kept.stop, kept.step))
        else:
            return None
    return new_axes + parts


def _view_layout(x: Tensor, op: Any, dim: int, *ends: int) -> _Layout:
    shape, strides, offset = list(x.shape), list(x.stride()), 0
    if op is aten.unsqueeze.default:
        strides.insert(dim, shape[dim] * strides[dim] if dim < len(shape) else 1)
        shape.insert(dim, 1)
    elif op is aten.select.int:
        del shape[dim]
        offset = ends[0] * strides.pop(dim)
    else:
        offset, shape[dim] = ends[0] * strides[dim], len(range(*ends))
        strides[dim] *= ends[2]
    return _Layout(x, shape, strides, 0, offset)


def _is_plain_slice(item: slice) -> bool:
    has_integers = all(n is None or type(n) is int for n in (item.start, item.stop, item.step))
    return has_integers and (item.step is None or item.step > 0)
