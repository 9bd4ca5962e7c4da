"""Comparing a captured graph with the torch code that it came from."""

import copy

import numpy as np
import torch
from torch import nn

from hypergraph.evaluate import Evaluator
from rewrite.capturing import Signature, call_opaque, capture, state_of
from rewrite.capturing.signature import take_apart


class Holder(nn.Module):
    """A function of (module, *inputs), with the given submodules, parameters and buffers."""

    def __init__(self, function, **state):
        super().__init__()
        self.function = function
        for name, value in state.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def tensors_of(value):
    found = []
    take_apart(value, found)
    return found


def evaluator_for(graph, model, tensors):
    def call(wire, operands):
        pairs = zip(operands, wire.operands, strict=True)
        tensors = [torch.from_numpy(np.array(value)).to(getattr(torch, x.dtype)) for value, x in pairs]
        return numpy_of(call_opaque(wire.op, tensors)[wire.port])

    state = state_of(model) | (dict(model.named_buffers()) if isinstance(model, nn.Module) else {})
    leaves = dict(zip(graph.inputs, tensors, strict=True)) | {w: state[name] for name, w in graph.weights.items()}
    return Evaluator({wire: numpy_of(value) for wire, value in leaves.items()}, call=call)


def numpy_of(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True).copy()


def assert_agrees(graph, model, args, kwargs=None, tolerance=1e-9):
    """The graph gives the model's outputs, and writes what the model writes."""
    evaluator = evaluator_for(graph, model, Signature.of(graph).flatten(args, kwargs))
    model = copy.deepcopy(model) if isinstance(model, nn.Module) else model
    args, kwargs = copy.deepcopy((args, kwargs or {}))
    inputs = Signature.of(graph).flatten(args, kwargs)
    before = evaluator_for(graph, model, inputs)
    expected = tensors_of(model(*args, **kwargs))
    for array, tensor in zip(graph.outputs, expected, strict=True):
        assert f"torch.{array.dtype}" == str(tensor.dtype)
        np.testing.assert_allclose(evaluator.read(array), numpy_of(tensor), rtol=tolerance, atol=tolerance, strict=True)
    after, updates = evaluator_for(graph, model, inputs), dict(graph.updates)
    for leaf, value in after.values.items():
        found = evaluator.read(updates[leaf]) if leaf in updates else before.values[leaf]
        np.testing.assert_allclose(found, value, rtol=tolerance, atol=tolerance)
    assert all(x.in_bounds() for wire in graph.wires for x in wire.operands)
    assert all(x.in_bounds() for x in graph.results)


def captured_whole(model, *args, tolerance=1e-9, **options):
    graph = capture(model, args, **options)
    assert graph.opaque == ()
    assert_agrees(graph, model, args, options.get("kwargs"), tolerance)
    return graph
