"""An exported program as a hypergraph: its inputs, weights and tables, and what it writes back."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import LOWEST
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import Index, nonnegative
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing.casts import exact_casts
from rewrite.capturing.constants import Recipe, as_mask, constant_array, table_of
from rewrite.capturing.exporting import Traced
from rewrite.capturing.gradients import resolved
from rewrite.capturing.interpreter import Interpreter
from rewrite.capturing.loops.rolling import rolled
from rewrite.capturing.operators.complex import joined
from rewrite.capturing.operators.registry import operator_name
from rewrite.capturing.private import shape_environment
from rewrite.capturing.selections import is_open, widen_selections
from rewrite.capturing.sizes import dtype_name
from rewrite.capturing.slots import Slot
from rewrite.capturing.transcript import Transcript, ambient_autocast, followed
from rewrite.capturing.watching import check_size

_PASSES_A_MASK_ON = frozenset(
    """slice select narrow view reshape unsqueeze squeeze expand expand_as permute transpose t contiguous clone
    alias detach to _to_copy type_as repeat eq ne gt lt ge le logical_not bitwise_not __invert__""".split()
)
_COMBINES_MASKS = frozenset(["logical_and", "logical_or", "bitwise_and", "bitwise_or", "__and__", "__or__"])
_MASK_ARGUMENT = {"where": 0, "masked_fill": 1, "masked_fill_": 1, "scaled_dot_product_attention": 3}


def translate(traced: Traced, ones: Collection[str] = (), fixed: Collection[str] = ()) -> Hypergraph:
    """Free sizes are at least 2, as torch takes them to be. Those in `ones` may be 1, and those in `fixed` are."""
    program = traced.program
    if not traced.prefix:
        # The calls of a model that was traced here have been counted.
        check_size(sum(len(m.graph.nodes) for m in program.graph_module.modules() if isinstance(m, GraphModule)))
    return _Translation(traced, ones, fixed).run()


class _Translation:
    def __init__(self, traced: Traced, ones: Collection[str], fixed: Collection[str]) -> None:
        self.traced, self.program, self.free = traced, traced.program, (ones, fixed)
        self.mutable: set[str] = set()
        """Buffers that turned out to be written to, and so are not constants."""
        self.aliases: dict[str, str] = {}
        first: dict[int, str] = {}
        for name, tensor in {**self.program.state_dict, **self.program.constants}.items():
            name = name.removeprefix(traced.prefix)
            if first.setdefault(id(tensor), name) != name:
                self.aliases[name] = first[id(tensor)]

    def run(self) -> Hypergraph:
        self.sizes = self.traced.sizes(*self.free)
        self.interpreter = Interpreter(self.sizes, trusts_storage=bool(self.traced.prefix))
        self.interpreter.tracks_unwritten = bool(self.traced.kernels.launches)
        self.inputs: list[Wire] = []
        self.leaves: dict[str, tuple[Slot, Any]] = {}
        self.fixed: dict[str, str] = {}
        self.transient: list[str] = []
        self.unkept = [f"{line}. {remedy}" for line, remedy in self.traced.unkept]
        signature = self.program.graph_signature
        nodes = self.program.graph.find_nodes(op="placeholder")
        slots = {spec.arg.name: self._leaf(node, spec) for node, spec in zip(nodes, signature.input_specs, strict=True)}
        starts = {slot: slot.value for slot in slots.values()}
        results = self.interpreter.run(self.program.graph_module, list(slots.values()))
        if self.free[0] and not all(x.in_bounds() and all(map(nonnegative, x.shape)) for x in self.interpreter.made):
            raise RewriteError("torch gave a slice a length that holds only for sizes of at least 2")
        outputs = []
        for spec, result in zip(signature.output_specs, results, strict=True):
            value = self.interpreter.read(result)
            if spec.kind.name == "USER_INPUT_MUTATION":
                slots[str(spec.target)].value = value
            elif spec.kind.name.endswith("MUTATION"):
                self.leaves[self._name(spec)][0].value = value
            elif spec.kind.name == "USER_OUTPUT" and isinstance(result, Slot):
                outputs.append(b.position((), value) if isinstance(value, int | Index) else joined(value))
        for name in reversed(self.traced.rebound):
            self.leaves[self.aliases.get(name, name)][0].value = outputs.pop()
        written = {
            name for name, (slot, start) in self.leaves.items() if slot.value != start and slot.role == "constant"
        }
        if written - self.mutable:
            self.mutable |= written
            return self.run()
        changed = [(start, slot.value) for slot, start in starts.items() if slot.value != start]
        # Calls alone neither replace a buffer, nor store what a functional program returns in the place of a write.
        only_calls = not self.traced.rebound and all(s.kind.name == "USER_OUTPUT" for s in signature.output_specs)
        # Autograd cannot follow the writes that the forward of a custom function is free to make.
        only_calls &= not (self.traced.has_functions and self.interpreter.has_written)
        returned = [result for result in results if isinstance(result, Slot)]
        transcript = self.interpreter.recorder.transcript(returned[: len(outputs)], only_calls, self.interpreter.view)
        return self._graph(outputs, [(start.wire, joined(value)) for start, value in changed], transcript)

    def _graph(self, outputs: list[Array], updates: list[tuple[Wire, Array]], transcript: Transcript) -> Hypergraph:
        interpreter, signature = self.interpreter, self.traced.signature
        paths = signature.paths
        for path, wire in zip(paths, self.inputs, strict=True):
            interpreter.origins[wire] = Origin(f"input {path}")
        state = {name.removeprefix(self.traced.prefix) for name in self.program.state_dict}
        activations = self._activations()
        trees = {path: self.traced.activation_trees[path] for path in activations}
        meta = {
            "signature": signature.to_json(),
            "input_names": paths,
            "aliases": {name: first for name, first in self.aliases.items() if name in state},
            "fixed": self.fixed,
            "buffers": [name for name, (slot, _) in self.leaves.items() if slot.role == "variable"],
            "activation_trees": {path: tree for path, tree in trees.items() if tree != ["tensor"]},
            **({"autocast": autocast} if (autocast := ambient_autocast()) else {}),
            **({"custom_backward": True} if self.traced.has_functions else {}),
            **({"transient": self.transient} if self.transient else {}),
            **({"unkept": self.unkept} if self.unkept else {}),
        }
        effects = tuple(interpreter.effects)
        roots = [*self.inputs, *effects, *(x.wire for x in outputs), *(w for t, x in updates for w in (t, x.wire))]
        origins = {w: interpreter.origins.get(w) or Origin(w.op.label) for w in walk(roots)}
        if updates:
            interpreter.note("what the model writes to shares no memory with its other inputs and weights")
        if signature.has_numbers:
            interpreter.note("the numbers among the arguments are fixed at their values")
        for assumption in exact_casts(walk(roots)):
            interpreter.note(assumption)
        notes = tuple(dict.fromkeys([*self.traced.assumptions, *self._conditions(), *interpreter.assumptions]))
        graph = Hypergraph(tuple(self.inputs), tuple(outputs), effects, tuple(updates), origins, notes, meta)
        graph = dataclasses.replace(graph, activations=activations, transcript=transcript)
        if selections := [x for x in interpreter.selections.values() if is_open(x)]:
            graph = followed(graph, lambda narrow: widen_selections(narrow, selections))
        return resolved(followed(graph, lambda unrolled: rolled(unrolled, interpreter.origins)))

    def _activations(self) -> dict[str, tuple[Array, ...]]:
        interpreter = self.interpreter
        returned = {path: map(joined, interpreter.returned.get(path, ())) for path in self.traced.activation_trees}
        return {path: tuple(interpreter.classes.get(x, x) for x in xs) for path, xs in returned.items()}

    def _conditions(self) -> list[str]:
        """What the trace took for granted about the sizes, beyond their ranges."""
        values = (node.meta.get("val") for node in self.program.graph.find_nodes(op="placeholder"))
        symbolic: list[Any] = [n for x in values if isinstance(x, Tensor) for n in x.shape if not isinstance(n, int)]
        environment = shape_environment(symbolic[0]) if symbolic else None
        guards = [environment.replace(guard.expr) for guard in environment.guards] if environment else []
        guards += self.interpreter.conditions
        if self.traced.prefix:
            # torch's own tests for inequality choose strides, which a graph does not have, or else one spelling of
            # a composite call. `decompose` uses a spelling only if it holds at all sizes.
            guards = [guard for guard in guards if getattr(guard, "rel_op", "") != "!="]
        usual = self.traced.sizes()
        for branch in self.traced.conditions:
            usual.require(branch, proved=True)
        return [note for guard in guards if (note := usual.require(guard))]

    def _name(self, spec: Any) -> str:
        name = str(spec.target).removeprefix(self.traced.prefix)
        return self.aliases.get(name, name)

    def _leaf(self, node: Node, spec: Any) -> Slot:
        kind, example = spec.kind.name, node.meta.get("val")
        if kind == "USER_INPUT" and isinstance(example, Tensor):
            self.inputs.append(Wire(ops.Input(self.sizes.type_of(example), str(len(self.inputs)))))
            return Slot(self.inputs[-1].array, example, role="variable")
        if kind == "TOKEN" or (kind == "USER_INPUT" and hasattr(spec.arg, "value")):
            return Slot(getattr(spec.arg, "value", None), example)
        if kind not in ("PARAMETER", "BUFFER", "CONSTANT_TENSOR"):
            raise RewriteError(f"the program's input {node.name} is not a tensor. Pass it as one, or fix its value.")
        name = self._name(spec)
        if name not in self.leaves:
            slot = self._state(node, spec, name)
            self.leaves[name] = slot, slot.value
            origin = Origin(name, name.rpartition(".")[0])
            self.interpreter.attribute(slot.value, origin)
        return self.leaves[name][0]

    def _state(self, node: Node, spec: Any, name: str) -> Slot:
        kind, example, notes = spec.kind.name, node.meta["val"], self.interpreter.assumptions
        saved = kind == "PARAMETER" or (kind == "BUFFER" and spec.persistent)
        tensor: Any = self.program.state_dict.get(spec.target, self.program.constants.get(spec.target))
        if name in self.mutable:
            if kind != "BUFFER" and "lifted_tensor" in name:
                raise RewriteError("the model writes to a tensor that it closes over. Make it a buffer or an input.")
            if kind != "BUFFER":
                self.unkept.append(f"the model writes to the tensor {name}. Register it with register_buffer.")
            if not saved:
                self.transient.append(name)
        elif not saved:
            nameless = kind != "BUFFER" and "lifted_tensor" in name
            if tensor.is_meta and nameless:
                raise RewriteError(
                    "the model uses a constant on the meta device, which has neither a value nor a name. "
                    "Register it as a buffer, or make it on the CPU."
                )
            if tensor.is_meta:
                if node.users:
                    notes[f"the buffer {name} has no values on the meta device, and is matched by name"] = None
                table = ops.Table(ops.Type(tuple(tensor.shape), dtype_name(tensor.dtype)), name)
                return Slot(Wire(table).array, example, role="constant")
            if nameless and any(operator_name(user.target) != "lift_fresh_copy" for user in node.users):
                notes["the tensors that the model closes over are constants, taken at their present values"] = None
            elif node.users and not nameless:
                notes[f"the buffer {name} is outside the state_dict, and is taken at its present value"] = None
            value = constant_array(tensor, self.interpreter.exact)
            return Slot(value, example, Recipe.of(tensor), role="constant")
        elif kind == "BUFFER" and name not in self.aliases.values() and _only_masks(node, tensor):
            mask = as_mask(tensor, self.interpreter.exact)
            if mask is not None:
                self.fixed[name] = table_of(tensor).digest
                notes[f"the buffer {name} serves only as a mask, and is taken at its present value"] = None
                return Slot(mask, example, Recipe.of(tensor), role="constant")
        role: Any = "parameter" if kind == "PARAMETER" else "variable"
        return Slot(b.weight(name, *self.sizes.type_of(example)), example, role=role)


def _only_masks(buffer: Node, tensor: Tensor) -> bool:
    """Whether a buffer only ever selects entries, or is added to them while it holds just 0 and −∞."""
    if tensor.is_meta or tensor.is_complex() or not buffer.users:
        return False
    lowest = float(LOWEST.get(dtype_name(tensor.dtype), -torch.inf))
    pending, adds = [buffer], False
    while pending:
        node = pending.pop()
        for user in node.users:
            name = operator_name(user.target)
            places = [k for k, argument in enumerate(user.args) if argument is node]
            alone = places == [0] and all(not isinstance(x.meta.get("val"), Tensor) for x in user.all_input_nodes[1:])
            if (name in _PASSES_A_MASK_ON and alone) or name in _COMBINES_MASKS or user.target is operator.getitem:
                pending.append(user)
            elif name in ("add", "add_") or places == [_MASK_ARGUMENT.get(name)]:
                adds |= node.meta["val"].dtype != torch.bool or name in ("add", "add_")
            elif name not in ("_assert_tensor_metadata", "sym_size"):
                return False
    return not adds or (tensor.is_floating_point() and bool(((tensor == 0) | (tensor <= lowest)).all()))
