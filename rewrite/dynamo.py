"""The backend of `torch.compile(model, backend="rewrite")`."""

from __future__ import annotations

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx import GraphModule, Node

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import sizes_in
from rewrite.capturing import capture, private
from rewrite.optimising import optimize
from rewrite.optimising.cost import CostModel
from rewrite.optimising.targets import resolve

_OWN_OPTIONS = ("model", "args", "kwargs", "dynamic_shapes", "freeze", "keep")
"""What dynamo decides. It passes the weights as inputs and runs the hooks itself."""
OPTIONS = tuple(name for name in inspect.signature(optimize).parameters if name not in _OWN_OPTIONS)
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"measure": True},
    "max-autotune-no-cudagraphs": {"measure": True},
}
_LEAST_DERIVED_BYTES = 1 << 22
MAX_VARIANTS = 16
"""How many searches one graph may take."""
_GROWTH = 32
"""A form for free sizes is searched for again once one of them is this many times what it was tuned for."""


def backend(
    module: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Optimise each graph that dynamo finds, at its first call. The sizes that dynamo leaves free stay free.

    The weights are among the graph's inputs. Where gradients are needed, the backward pass is derived too.
    """
    if unknown := sorted((options or {}).keys() - set(OPTIONS)):
        raise RewriteError(f"the rewrite backend has no option {unknown[0]!r}; it has: {', '.join(OPTIONS)}")
    if mode is not None and mode not in MODES:
        raise RewriteError(f"the rewrite backend has no mode {mode!r}; it has: {', '.join(MODES)}")
    return _Compiled(module, MODES[mode or "default"] | dict(options or {})).run


class _Compiled:
    """Dynamo's guards fix the datatypes, the strides, autocast and every size that is not a symbol."""

    def __init__(self, module: GraphModule, options: dict[str, Any]) -> None:
        self._module, self._options = module, options
        self._examples = [_example(node) for node in module.graph.find_nodes(op="placeholder")]
        self._numbers = [k for k, x in enumerate(self._examples) if not isinstance(x, Tensor)]
        self._dims = _free_dims(self._examples)
        self._axes = [(k, axis) for k, dims in enumerate(self._dims) for axis in dims if k not in self._numbers]
        self._is_free = any(self._dims) and all(self._dims[k] for k in self._numbers)
        self._free: list[tuple[list[int], Callable[..., Any]]] = []
        """The forms for free sizes, each after the sizes that it was tuned for."""
        self._fixed: dict[Hashable, Callable[..., Any]] = {}

    def run(self, *args: Any) -> Any:
        sizes = [*(args[k] for k in self._numbers), *(args[k].shape[axis] for k, axis in self._axes)]
        if self._is_free and min(sizes) >= 2 and (form := self._for_free_sizes(args, sizes)):
            return form(*args)
        key = tuple(sizes)
        if key not in self._fixed:
            if len(self._fixed) >= MAX_VARIANTS:
                return self._as_it_is(f"it has met over {MAX_VARIANTS} shapes, and they cannot be left free")(*args)
            try:
                self._fixed[key] = self._optimised(args, free=False)
            except _NotCaptured as error:
                self._fixed[key] = self._as_it_is(str(error))
        return self._fixed[key](*args)

    def _for_free_sizes(self, args: Sequence[Any], sizes: list[int]) -> Callable[..., Any] | None:
        is_last = len(self._free) >= MAX_VARIANTS
        for tuned, form in self._free[::-1]:
            if is_last or all(n < _GROWTH * m for n, m in zip(sizes, tuned, strict=True)):
                return form
        try:
            self._free.append((sizes, self._optimised(args, free=True)))
        except _NotCaptured as error:
            warnings.warn(f"the rewrite backend searches once for each shape of a graph: {error}", stacklevel=2)
            self._is_free = False
            return None
        return self._free[-1][1]

    def _as_it_is(self, reason: str) -> Callable[..., Any]:
        warnings.warn(f"the rewrite backend runs a graph unoptimised: {reason}", stacklevel=2)
        return self._module.forward

    def _optimised(self, args: Sequence[Any], free: bool) -> Callable[..., Any]:
        """A graph takes only tensors, so a free number travels as the length of one."""
        numbers, module = self._numbers if free else [], _with_shared_bases(self._module)
        device = next((x.device for x in args if isinstance(x, Tensor)), None)
        entry = torch.zeros((), dtype=torch.bool, device=device)

        def packed(given: Sequence[Any]) -> list[Any]:
            return [entry.expand(x) if k in numbers else x for k, x in enumerate(given)] if numbers else list(given)

        def function(*given: Any) -> Any:
            return module.forward(*(x.shape[0] if k in numbers else x for k, x in enumerate(given)))

        sizes = [dims or None for dims in self._dims] if free else None
        graph = _captured(function, packed(args), sizes)
        options = dict(self._options)
        if not _can_be_timed(graph, args, options):
            options["measure"] = False
        trains = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)
        if trains and options.pop("backward", _is_worth_deriving(graph, packed(args))):
            form = optimize(function, packed(args), dynamic_shapes=sizes, backward=True, **options)
        else:
            options["backward"] = False
            form = optimize(graph, packed(args), **options)
        if form.graph.digest == graph.digest and form.graph is form.proof.left:
            return self._module.forward
        optimised, examples = form.module, list(map(_example, _outputs(self._module)))
        gapped = {k: x.stride() for k, x in enumerate(examples) if _has_fixed_gaps(x)}

        def run(*given: Any) -> tuple[Any, ...]:
            results = list(optimised(*packed(given))[: len(examples)])
            for k, strides in gapped.items():
                is_view = k < len(graph.outputs) and graph.transcript.placements[k].base is not None
                results[k] = results[k] if is_view else _with_strides(results[k], strides)
            return tuple(results)

        return run


class _NotCaptured(Exception):
    pass


def _captured(function: Callable[..., Any], args: Sequence[Any], dynamic_shapes: Any) -> Hypergraph:
    try:
        graph = capture(function, args, dynamic_shapes=dynamic_shapes)
    except RewriteError as error:
        raise _NotCaptured(error) from error
    if graph.weights:
        raise _NotCaptured("it holds weights that are not among its inputs")
    storages = [x.untyped_storage().data_ptr() for x in args if isinstance(x, Tensor)]
    if any(storages.count(storages[graph.inputs.index(target)]) > 1 for target, _ in graph.updates):
        raise _NotCaptured("it writes to an input that shares memory with another")
    return graph


def _is_worth_deriving(graph: Hypergraph, args: Sequence[Any]) -> bool:
    """A backward pass gains by not storing what is large, and a search for one takes seconds."""
    shapes = (
        (w.shape, x.shape) for w, x in zip(graph.inputs, (x for x in args if isinstance(x, Tensor)), strict=False)
    )
    return CostModel(resolve(None), sizes_in(shapes)).graph(graph).peak_bytes > _LEAST_DERIVED_BYTES


def _can_be_timed(graph: Hypergraph, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """A mode covers every graph of a model, and timing some of them would repeat a side effect."""
    has_values = bool(args) and not any(isinstance(x, Tensor) and x.is_meta for x in args)
    return has_values and "target" not in options and not any(w.operands for w in graph.effects)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _outputs(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _free_dims(examples: Sequence[Any]) -> list[dict[int, Any]]:
    """For each input, its `dynamic_shapes`. A free integer counts as a vector of that length."""
    named: dict[Any, Any] = {}

    def dim(size: Any) -> Any:
        symbol = private.expression(size)
        if not symbol.is_Symbol:
            return Dim.AUTO
        if symbol not in named:
            known = private.shape_environment(size).var_to_range[symbol]
            low, high = float(known.lower), float(known.upper)
            named[symbol] = Dim(f"n{len(named)}", min=int(max(low, 2)), max=int(high) if math.isfinite(high) else None)
        return named[symbol]

    shapes = [x.shape if isinstance(x, Tensor) else [x] for x in examples]
    return [{k: dim(n) for k, n in enumerate(shape) if _is_free(n)} for shape in shapes]


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(private.expression(size).free_symbols)


def _with_shared_bases(module: GraphModule) -> GraphModule:
    """The module, also returning each tensor that several of its outputs are parts of. They then stay its views."""

    def memory(node: Any) -> int | None:
        x = _example(node)
        return id(x if private.base(x) is None else private.base(x)) if isinstance(x, Tensor) else None

    graph = copy.deepcopy(module.graph)
    outputs = list(graph.output_node().args[0])  # type: ignore[arg-type]
    viewed = [memory(node) for node in outputs]
    makers = {memory(node): node for node in reversed(graph.nodes) if node.op != "output"}
    shared = [makers[key] for key in dict.fromkeys(viewed) if key is not None and viewed.count(key) > 1]
    bases = [node for node in shared if node not in outputs and node.op != "placeholder"]
    if not bases:
        return module
    graph.output_node().args = ((*outputs, *bases),)
    return GraphModule(module, graph)


def _has_fixed_gaps(x: Any) -> bool:
    """Whether a tensor of fixed layout skips or repeats entries in memory. A form keeps only the order of its axes."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or any(map(_is_free, (*x.shape, *x.stride()))):
        return False
    reach = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return bool(x.numel() and reach + 1 != x.numel())


def _with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    distinct = x[tuple(slice(None) if step else slice(1) for step in strides)]
    room = torch.empty_strided(distinct.shape, strides, dtype=x.dtype, device=x.device)
    return room.copy_(distinct).expand(x.shape)
