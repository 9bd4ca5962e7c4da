"""A model together with its gradients, as one model. Proving two of these equal compares their backward passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hypergraph import build as b
from hypergraph import ops
from hypergraph.differentiating import pullback
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import compute, sizes_in
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing import private
from rewrite.capturing.signature import put_together, take_apart
from rewrite.lowering import lower
from rewrite.proving.sides import Call, Side
from rules.proof import Proof

WeightMap = Sequence[tuple[Wire, Array]]
COMPARED = "the gradients of all float inputs and parameters are compared too, for every cotangent"


class WithGradients:
    """Takes the model's arguments and `cotangents`, one for each float result, and gives the results and gradients.

    `names` are the parameters to report. `back` turns the gradients of the model's own, `targets`, into theirs.
    """

    def __init__(
        self,
        model: Any,
        names: Sequence[str],
        targets: Sequence[str] = (),
        back: Callable[..., Any] | None = None,
    ) -> None:
        # Capture and replay find a callable's weights here, as they do a method's.
        self.__self__ = getattr(model, "__self__", model)
        self.__wrapped__, self.names, self.targets, self.back = model, names, targets, back

    def __call__(self, *args: Any, cotangents: Sequence[Tensor], **kwargs: Any) -> dict[str, Tensor]:
        tensors: list[Tensor] = []
        layout = take_apart((args, kwargs), tensors)
        parameters = parameters_of(self.__self__)
        with torch.enable_grad():
            leaves = {k: x.detach().requires_grad_() for k, x in enumerate(tensors) if x.is_floating_point()}
            args, kwargs = put_together(layout, (leaves.get(k, x).clone() for k, x in enumerate(tensors)))
            for parameter in parameters.values():
                if not parameter.requires_grad:
                    parameter.requires_grad_()
            outputs: list[Tensor] = []
            take_apart(self.__wrapped__(*args, **kwargs), outputs)
            sources = [*leaves.values(), *parameters.values()]
            # Autograd refuses a result that follows no source, so such a one is given this zero.
            zero = sources[0].flatten()[:0].sum()
            floats = [y if y.requires_grad else y + zero.to(y.dtype) for y in outputs if y.is_floating_point()]
            gradients = torch.autograd.grad(floats, sources, list(cotangents), materialize_grads=True)
        of_weights = dict(zip(parameters, gradients[len(leaves) :], strict=True))
        if self.back is not None:
            parts = self.back(*(of_weights.pop(name) for name in self.targets))
            for name, part in zip(self.names, parts if isinstance(parts, tuple) else (parts,), strict=True):
                of_weights[name] = of_weights[name] + part if name in of_weights else part
        results = {f"output {k}": y for k, y in enumerate(outputs)}
        results |= {f"the gradient of args[{k}]": g for k, g in zip(leaves, gradients, strict=False)}
        return results | {f"the gradient of {name}": of_weights[name] for name in self.names}


def about_gradients(sides: Sequence[Side]) -> list[str]:
    """What a verdict has to say of gradients: that it covers them, or that they may differ though the values do not."""
    if isinstance(sides[0].model, WithGradients):
        return [COMPARED]
    detaches = any(w.op == ops.Map("detach") for side in sides for w in side.graph.wires)
    if detaches or any(side.graph.meta.get("custom_backward") for side in sides):
        return [
            "gradients were not compared, and a side has a detach or a custom backward: backward=True compares them"
        ]
    return []


def with_gradients(
    models: tuple[Any, Any], proof: Proof, call: Call, graphs: Sequence[Hypergraph] = ()
) -> tuple[tuple[WithGradients, WithGradients], Call]:
    """Both sides with the gradients of the left's parameters, and their example.

    `proof` has the map of weights. The sides' own `graphs` are its two, unless they are given.
    """
    graphs, weights = graphs or (proof.left, proof.right), proof.weights
    if any(type(model).__module__.startswith("hypergraph.") for model in models):
        raise RewriteError("backward=True compares torch models. For terms and graphs, prove their gradient()s equal.")
    for model in models:
        _require_no_hooks(getattr(model, "__self__", model))
    left, right = (parameters_of(getattr(model, "__self__", model)) for model in models)
    mapped = [(target, x) for target, x in weights if target.op.label in right]
    used = {name for graph in graphs for name in graph.weights}
    names = [name for name in left if name in used]
    if not names and not any(is_float(w.dtype) for w in graphs[0].inputs):
        raise RewriteError("backward=True has nothing to compare, as the models have no float input or parameter")
    if "order" in graphs[1].meta:
        raise RewriteError("backward=True needs the two sides to return their results in one order")
    back = None
    if mapped or any(name not in right for name in names):
        sources = [
            b.weight(name, left[name].shape, str(left[name].dtype).removeprefix("torch.")).wire for name in names
        ]
        back = _transposed(mapped, sources)
    targets = [target.op.label for target, _ in mapped]
    return (WithGradients(models[0], names), WithGradients(models[1], names, targets, back)), _example(graphs[0], call)


def _require_no_hooks(model: Any) -> None:
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    hooked = [path or "the model" for path, module in modules if private.has_backward_hooks(module)]
    hooked += [name for name, x in parameters_of(model).items() if private.has_gradient_hooks(x)]
    if hooked:
        raise RewriteError(
            f"backward=True cannot follow the backward hooks of {hooked[0]}. "
            "Remove them, or write their effect with detach()."
        )


def parameters_of(model: Any) -> dict[str, Tensor]:
    named = model.named_parameters() if isinstance(model, nn.Module) else ()
    return {name: x for name, x in named if x.is_floating_point()}


def _transposed(mapped: WeightMap, sources: Sequence[Wire]) -> Callable[..., Any]:
    """From the gradients of the weights that a map makes, those of the weights that it makes them from."""
    cotangents = [b.argument(k, *x.type) for k, (_, x) in enumerate(mapped)]
    found = pullback([x for _, x in mapped], cotangents, sources)
    gradients = tuple(x or b.constant(0, w.dtype, w.shape) for x, w in zip(found, sources, strict=True))
    if any(isinstance(w.op, ops.Weight) for w in walk(x.wire for x in gradients)):
        raise RewriteError("backward=True needs a linear map of weights, such as renaming, joining or transposing")
    return lower(Hypergraph(tuple(x.wire for x in cotangents), gradients)).module


def _example(graph: Hypergraph, call: Call) -> Call:
    tensors = call.tensors(graph)
    sizes = sizes_in((w.shape, x.shape) for w, x in zip(graph.inputs, tensors, strict=False))
    device, generator = tensors[0].device if tensors else "cpu", torch.Generator().manual_seed(0)
    outputs = [x for x in graph.outputs if is_float(x.dtype)]
    shapes = [[compute(n, sizes) for n in x.shape] for x in outputs]
    cotangents = [
        torch.randn(shape, generator=generator).to(device, getattr(torch, x.dtype))
        for x, shape in zip(outputs, shapes, strict=True)
    ]
    specs = [{k: torch.export.Dim.DYNAMIC for k, n in enumerate(x.shape) if not isinstance(n, int)} for x in outputs]
    free = call.dynamic_shapes
    if free is not None:
        free = {**free, "cotangents": specs} if isinstance(free, Mapping) else (*free, specs)
    return dataclasses.replace(call, kwargs={**(call.kwargs or {}), "cotangents": cotangents}, dynamic_shapes=free)
