"""Reading an fx graph call by call. Writes in place become new values of the tensors that share the memory."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.errors import AxisError, RewriteError
from hypergraph.exact import Exact, snap
from hypergraph.graph import Origin
from hypergraph.index import interval
from hypergraph.ops import Type
from hypergraph.wire import Array, Wire, free_in, walk
from rewrite.capturing import private
from rewrite.capturing.activations import returned_by
from rewrite.capturing.casts import largest
from rewrite.capturing.constants import Recipe, classified, constant_array, rounded
from rewrite.capturing.decomposing import Decompositions, shares_memory, with_casts
from rewrite.capturing.gradients import is_source
from rewrite.capturing.opaque import Scalar, opaque_edge
from rewrite.capturing.operators.complex import Complex, joined, parts, translate_call
from rewrite.capturing.operators.registry import Call, Unsupported, bind, functional, operator_name, written_arguments
from rewrite.capturing.operators.scalars import scalar_call
from rewrite.capturing.positional import convert
from rewrite.capturing.private import OpOverload, tree_leaves, tree_map_only
from rewrite.capturing.selections import selected
from rewrite.capturing.sizes import SizeError, Sizes
from rewrite.capturing.slots import Slot, Step, may_be_shared, recipe_of
from rewrite.capturing.transcript import Recorder, ambient_autocast
from rewrite.capturing.writing import written_through
from rewrite.lifting import UNWRITTEN, cause_of, undefined

_IGNORED = frozenset({"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"})
_VIEW_OR_COPY = frozenset(["reshape", "reshape_as", "flatten", "ravel", "contiguous"])
_SELECTS = {"index": "indices", "masked_select": "mask", "where": "condition"}
_SELECTS |= dict.fromkeys(("nonzero", "nonzero_numpy", "argwhere"), "self")
"""The operators that select entries, each with the argument that holds its mask."""
_CHECKS = frozenset({"_assert_async", "_assert_scalar", "_functional_assert_async"})


class Interpreter:
    """`trusts_storage` says that the graph's example values share memory as the real tensors would."""

    def __init__(self, sizes: Sizes, trusts_storage: bool) -> None:
        self.sizes, self.trusts_storage = sizes, trusts_storage
        self._given_sizes = set(sizes.symbols)
        self.conditions: list[Any] = []
        """What the program asserts about the sizes of its inputs."""
        self.effects: list[Wire] = []
        self.origins: dict[Wire, Origin] = {}
        self.assumptions: dict[str, None] = {}
        self._differentiable: dict[Wire, bool] = {}
        self.selections: dict[Array, Array] = {}
        """The positions at which each mask holds."""
        self.returned: dict[str, list[Any]] = {}
        """What each call of a submodule returned, as it was at that moment."""
        self.classes: dict[Array, Array] = {}
        """What each constant became when it was classified."""
        self._tracks_gradients = True
        self._autocast = {device: getattr(torch, dtype) for device, dtype in ambient_autocast().items()}
        self.made: set[Array] = set()
        """The result of every understood call, even of one that only has its shape read."""
        self._within: Origin | None = None
        """The call whose decomposition is being read."""
        self._may_be_opaque = True
        self.has_written = False
        self.tracks_unwritten = False
        """Whether the entries of a `torch.empty` are unknowns, as they are for a model that launches kernels."""
        self._empties = 0
        self._decompositions = Decompositions(sizes)
        self.recorder = Recorder(self.read, self._frozen, self.effects, free_in(tuple(sizes.symbols.values())))

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
        slots: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(held, Tensor)
                slots[node] = Slot(constant_array(held, self.exact), held, Recipe.of(held)) if is_tensor else held
            elif (path := returned_by(node)) is not None:
                self.returned.setdefault(path, []).append(self.read(slots[node.all_input_nodes[0]]))
            elif node.op == "call_function":
                origin = self._within or _origin(node)
                args, kwargs = map_arg((node.args, node.kwargs), slots.__getitem__)
                try:
                    infers = (node.meta.get("custom") or {}).get("mode") == "inference"
                    with self._setting("_tracks_gradients", False) if infers else contextlib.nullcontext():
                        run = functools.partial(self._node, node.target, args, kwargs, node.meta.get("val"), origin)
                        call = (node.target, args, kwargs, origin, self._tracks_gradients)
                        slots[node] = self.recorder.recorded(run, *call)
                except RewriteError as error:
                    if self._within or str(error).startswith("cannot capture"):
                        raise
                    raise type(error)(f"cannot capture {origin}: {error}") from None
        results = map_arg(module.graph.output_node().args[0], slots.__getitem__)
        return list(results) if isinstance(results, tuple | list) else [results]

    def read(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [self.read(part) for part in x]
        if not isinstance(x, Slot):
            return x
        chain = [x]
        while chain[-1].stale and chain[-1].base:
            chain.append(chain[-1].base)
        for slot in reversed(chain[:-1]):
            assert slot.base is not None and slot.view is not None
            slot.value, slot.stale = self.view(slot, slot.base.value), False
            recipe = Recipe.after(slot.view.op, slot.view.arguments, slot.view.example, recipe_of)
            slot.recipe = recipe.pick(slot.pick) if recipe and slot.pick is not None else recipe
        return x.value

    def exact(self, value: float, single: bool = False) -> Exact:
        """A literal as an exact number. A reading that is more than its decimal digits is noted."""
        result = snap(value, single)
        if not isinstance(result, float) and result != value and result != Fraction(repr(value)):
            self.assumptions[f"the literal {value:.{9 if single else 17}g} is read as {result}"] = None
        return result

    def note(self, assumption: str) -> None:
        self.assumptions[assumption] = None

    def draw(self, kind: Type, name: str, **params: Any) -> Array:
        self.effects.append(Wire(ops.Draw(kind, name, len(self.effects), tuple(sorted(params.items())))))
        return self.effects[-1].array

    def empty(self, kind: Type) -> Array:
        if not self.tracks_unwritten:
            self.note("no entry of a torch.empty is read before it is written")
            return b.constant(0, kind.dtype, kind.shape)
        self._empties += 1
        return undefined(f"{UNWRITTEN} (number {self._empties} of the model's)", *kind)

    def detach(self, x: Array) -> Array:
        return b.pointwise("detach", x) if self._has_gradient(x.wire) else x

    def selected(self, mask: Array) -> Array:
        return self.selections.setdefault(mask, selected(mask))

    def _frozen(self, x: Any) -> Any:
        """An operand as a `no_grad` region sees it. Stopping gradients at the border leaves the inside plain."""
        if isinstance(x, list | Complex):
            return x.map(self._frozen) if isinstance(x, Complex) else [self._frozen(part) for part in x]
        return x.over(self.detach(x.wire.array)) if isinstance(x, Array) and self._has_gradient(x.wire) else x

    def attribute(self, value: Any, origin: Origin) -> None:
        for wire in walk([x.wire for x in _arrays(value)], self.origins.__contains__):
            self.origins.setdefault(wire, origin)

    def _has_gradient(self, root: Wire) -> bool:
        known = self._differentiable
        for wire in walk([root], known.__contains__):
            if wire not in known:
                is_variable = wire.op.variable and not cause_of(wire)
                flows = is_variable or is_source(wire) or any(known[w] for w in wire.inputs)
                inexact = is_float(wire.dtype) or "complex" in wire.dtype
                known[wire] = flows and inexact and wire.op != ops.Map("detach")
        return known[root]

    def _node(self, target: Any, args: Any, kwargs: Any, example: Any, origin: Origin) -> Any:
        name = operator_name(target)
        if target is operator.getitem:
            return args[0][args[1]]
        if name == "_set_grad_enabled":
            self._tracks_gradients = args[0]
        elif name == "wrap_with_set_grad_enabled":
            with self._setting("_tracks_gradients", args[0]):
                return self.run(args[1], args[2:])
        elif name == "wrap_with_autocast":
            device, dtype, enabled = args[:3]
            others = {kind: narrow for kind, narrow in self._autocast.items() if kind != device}
            with self._setting("_autocast", {**others, device: dtype} if enabled else others):
                return self.run(args[4], args[5:])
        elif name in _CHECKS:
            self._check(args[0], origin)
        elif isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return Slot(scalar_call(self, name, self.read(args), example), example)
        elif isinstance(target, OpOverload) and name not in _IGNORED:
            return self._step(Step(target, bind(target, args, kwargs), example, origin, self._tracks_gradients))
        elif name not in _IGNORED:
            raise RewriteError(f"{name} is not an operator. Write it with tensor operators, such as torch.where.")
        return None

    def _check(self, condition: Any, origin: Origin) -> None:
        example: Any = getattr(condition, "example", True)
        symbols = private.expression(example).free_symbols if isinstance(example, torch.SymBool) else None
        if symbols is not None and symbols <= self._given_sizes:
            self.conditions.append(private.expression(example))
        elif example is not True and (symbols is None or not symbols <= self.sizes.symbols.keys()):
            self.note(f"the model's own check passes: {origin.shareable}")

    @contextlib.contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _step(self, step: Step) -> Any:
        written = written_arguments(step.op)
        first: Any = next(iter(step.arguments.values()), None)
        changes_only_the_view = torch.Tag.inplace_view in step.op.tags
        self.read(list(step.arguments.values()))
        recipe = Recipe.after(step.op, step.arguments, step.example, recipe_of)
        for slot in step.slots if recipe is None else ():
            # A constant is classified only now that it meets the data, and only once.
            if slot.recipe and isinstance(slot.value, Array) and slot.seen != slot.value:
                slot.seen = self.classes[slot.value] = classified(slot.value, slot.recipe, self.exact)
                slot.value = slot.seen
                self.attribute(slot.value, step.origin)
        done = len(self.effects)
        try:
            if written and not functional(step.op):
                raise Unsupported
            value = self._understood(step, {key: self.read(x) for key, x in step.arguments.items()})
        except Unsupported:
            del self.effects[done:]
            if changes_only_the_view:
                raise RewriteError("it changes the layout of a tensor in place. Use a view instead.") from None
            if self._autocast:
                return self._under_autocast(step)
            with contextlib.suppress(Unsupported), self._setting("_may_be_opaque", False):
                return self._spelled_out(step, self._decompositions.of(step.op, step.arguments, step.slots))
            del self.effects[done:]
            if recipe and not written and getattr(step.example, "layout", None) == torch.strided:
                # No input enters it, so torch can compute it now.
                value = constant_array(recipe.follow(), self.exact)
                self.attribute(value, step.origin)
                return self._slots(step, value, recipe)
            if not self._may_be_opaque:
                raise
            return self._opaque(step, written)
        value = rounded(value, recipe, operator_name(step.op), self.exact)
        self.made.update(_arrays(value))
        recipe = recipe or Recipe.filled(value, step.example)
        self.attribute(value, step.origin)
        if written and changes_only_the_view:
            return self._relaid(first, step, value, recipe)
        if written:
            self.write(first, value, step.origin, recipe)
            return first
        return self._slots(step, value, recipe)

    def _understood(self, step: Step, values: dict[str, Any]) -> Any:
        self._bind_count(step, values)
        if not step.tracks_gradients:
            values = {key: self._frozen(x) for key, x in values.items()}
        types = [self.sizes.type_of(x) for x in tree_leaves(step.example) if isinstance(x, Tensor)]
        call = Call(self, step.op, types, step.examples, lambda key, x: self.write(step.arguments[key], x, step.origin))
        try:
            value = translate_call(call, values)
        except (AxisError, ValueError) as error:
            raise Unsupported from error
        found = [x.type for x in (value if isinstance(value, list) else [value]) if x is not None]
        if found != types:
            raise Unsupported
        return value

    def _bind_count(self, step: Step, values: dict[str, Any]) -> None:
        """Tell the sizes how many entries a mask selects, or how many bins there are, if the result has that size."""
        extents = [n for x in tree_leaves(step.example) if isinstance(x, Tensor) for n in x.shape]
        free = {s for n in extents if not isinstance(n, int) for s in private.expression(n).free_symbols}
        new, name = free - self.sizes.symbols.keys(), operator_name(step.op)
        if len(new) == 1 and name == "bincount" and largest(values["self"]) < interval(values["minlength"])[0]:
            self.sizes.symbols[new.pop()] = values["minlength"]
        if len(new) != 1 or name not in _SELECTS:
            return
        slots = [x for x in tree_leaves(step.arguments[_SELECTS[name]]) if x is not None]
        if len(slots) != 1 or not isinstance(slots[0].value, Array):
            return
        mask, recipe = convert(slots[0].value, "bool"), slots[0].recipe
        if name == "masked_select":
            mask = mask.expand(b.broadcast(mask, b.constant(0, "bool", values["self"].type.shape))[0].shape)
        if recipe and mask.shape == slots[0].value.shape:
            places = constant_array(recipe.follow().flatten().nonzero()[:, 0], self.exact)
            self.selections[mask] = joined(places)
        self.sizes.symbols[new.pop()] = self.selected(mask).shape[0]

    def _slots(self, step: Step, value: Any, recipe: Recipe | None = None) -> Any:
        many = isinstance(value, list)
        first = next(iter(step.arguments.values()), None)
        is_view = isinstance(first, Slot) and shares_memory(step.op, step.examples, step.example, self.trusts_storage)
        slots = []
        for k, (part, example) in enumerate(zip(value, step.example, strict=True) if many else [(value, step.example)]):
            slots.append(Slot(part, example, recipe.pick(k) if recipe and many else recipe))
            if operator_name(step.op) in _VIEW_OR_COPY and isinstance(first, Slot) and not first.recipe:
                first.by_strides = slots[-1].by_strides = True
            if is_view and isinstance(first, Slot):
                slots[-1].base, slots[-1].view, slots[-1].pick = first, step, k if many else None
                first.views.append(slots[-1])
        return slots if many else slots[0]

    def _relaid(self, slot: Any, step: Step, value: Any, recipe: Recipe | None) -> Slot:
        """After a call such as `t_` or `detach_`, the graph refers to the tensor only by the call's result."""
        result = Slot(value, step.example, recipe, base=slot, view=step)
        slot.views.append(result)
        return result

    def view(self, slot: Slot, base: Any) -> Any:
        """What a view holds when its base holds `base`."""
        step = slot.view
        assert step is not None
        values = {key: self.read(x) if k else base for k, (key, x) in enumerate(step.arguments.items())}
        try:
            value = self._understood(step, values)
        except Unsupported:
            raise RewriteError(f"memory is written to while {step.op} views it. Clone that view.") from None
        self.attribute(value, step.origin)
        return value if slot.pick is None else value[slot.pick]

    def write(self, slot: Slot, value: Any, origin: Origin, recipe: Recipe | None = None) -> None:
        self.has_written = True
        hidden, written, detached = not self._tracks_gradients, slot, None
        if may_be_shared(slot):
            self.note("inputs have the strides of the example, which decide whether a write reaches a tensor's source")
        while slot.base is not None:
            assert slot.view is not None
            if operator_name(slot.view.op) in ("detach", "detach_") or not slot.view.tracks_gradients:
                # A detached tensor shares its memory with its base, and not its history.
                hidden, detached, value = True, detached or (slot, value), self._frozen(value)
            base = self.read(slot.base)
            with self._setting("detach", lambda x: x):
                value = written_through(base, functools.partial(self.view, slot), value)
            slot = slot.base
        if hidden and slot.role == "parameter":
            # The new value takes the parameter's gradient.
            value = b.add(self._frozen(value), b.sub(slot.value, self._frozen(slot.value)))
        elif hidden and slot.role == "result" and any(self._has_gradient(x.wire) for x in _arrays(slot.value)):
            raise RewriteError("it changes a tensor behind autograd's back. Write to a detached clone instead.")
        self.attribute(value, origin)
        if written is not slot:
            whole = slot.recipe if self.trusts_storage and slot.example.is_contiguous() else None
            recipe = whole.with_write(recipe, slot.example, written.example) if whole and recipe else None
        slot.value, slot.recipe = value, recipe
        pending = list(slot.views)
        while pending:
            view = pending.pop()
            if not view.stale:
                view.stale, view.recipe = True, None
                pending += view.views
        if detached:
            self.read(detached[0])
            detached[0].value = detached[1]

    def _under_autocast(self, step: Step) -> Any:
        """A call that has no handler, with the casts that autocast gives it made explicit."""
        module = with_casts(step.op, step.arguments, step.slots, self.sizes, self._autocast)
        with contextlib.suppress(Unsupported), self._setting("_autocast", {}):
            if module and not module.graph.find_nodes(op="call_function", target=private.CAST):
                return self._step(step)
            return self._spelled_out(step, module)
        raise RewriteError("it is not understood, and runs under autocast. Turn autocast off around it.")

    def _spelled_out(self, step: Step, module: GraphModule | None) -> Any:
        """The call as torch itself spells it in other operators."""
        if module is None:
            raise Unsupported
        with self._setting("_within", step.origin), self._setting("trusts_storage", True):
            try:
                results = self.run(module, step.slots)
            except SizeError as error:
                raise Unsupported from error
        examples = step.example if isinstance(step.example, tuple | list) else [step.example]
        for result, example in zip(results, examples, strict=True):
            if isinstance(example, Tensor) and self.read(result).type != self.sizes.type_of(example):
                raise Unsupported
        return results if isinstance(step.example, tuple | list) else results[0]

    def _opaque(self, step: Step, written: list[str]) -> Any:
        op, schema = step.op, private.schema(step.op)
        if "strided" in operator_name(op) or operator_name(op) in ("_reshape_alias", "set_"):
            raise RewriteError("it depends on how a tensor lies in memory. Apply it to a contiguous tensor.")

        def operand(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [operand(part) for part in x]
            value = self.read(x) if step.tracks_gradients else self._frozen(self.read(x))
            if isinstance(value, Array | Complex):
                return joined(value) if isinstance(x.example, Tensor) else Scalar(joined(value))
            return value

        if "batch_norm" in operator_name(op) and step.arguments.get("training") and not written:
            # These update their running statistics, though their schemas do not say so.
            written = [name for name in ("running_mean", "running_var") if step.arguments.get(name)]
        args = [operand(step.arguments[a.name]) for a in schema.arguments if not a.kwarg_only]
        kwargs = {a.name: operand(step.arguments[a.name]) for a in schema.arguments if a.kwarg_only}
        writes = [a.name if a.kwarg_only else k for k, a in enumerate(schema.arguments) if a.name in written]
        in_place = bool(schema.returns) and all(r.alias_info and r.alias_info.is_write for r in schema.returns)
        examples = [] if in_place else [x for x in tree_leaves(step.example) if isinstance(x, Tensor)]
        random = torch.Tag.nondeterministic_seeded in op.tags
        impure = random or op.namespace != "aten" or not schema.returns or bool(written and not in_place)
        serial = len(self.effects) if impure else None
        types = [self.sizes.type_of(x) for x in examples]
        results = opaque_edge(str(op), args, kwargs, types, writes=writes, serial=serial, random=random)
        if impure:
            self.effects.append(results[0].wire)
        self.attribute(results, step.origin)
        supply = iter(results)
        returned = {id(x): next(supply) for x in examples}
        targets = [slot for key in written for slot in tree_leaves(step.arguments[key]) if isinstance(slot, Slot)]
        for slot, value in zip(targets, supply, strict=False):
            self.write(slot, value, step.origin)
        if in_place:
            return targets[0] if len(schema.returns) == 1 else targets
        if isinstance(step.example, Tensor):
            return self._slots(step, returned[id(step.example)])
        if any(r.alias_info for r in schema.returns):
            return self._slots(step, [returned.get(id(x)) for x in step.example])
        return tree_map_only(Tensor, lambda x: Slot(returned[id(x)], x), step.example)


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, list):
        return [x for part in value for x in _arrays(part)]
    return list(parts(value)) if isinstance(value, Complex) else [value] if isinstance(value, Array) else []


def _origin(node: Node) -> Origin:
    place = node.meta.get("custom") or {}
    stack = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    source = place.get("source") or (":".join(lines[-1]) if lines else "")
    return Origin(operator_name(node.target), place.get("module", stack[-1] if stack else ""), source)
