"""The calls that a model made, each with the arrays that it took and gave.

A graph says what a call means over the reals. Only the call itself has torch's rounding, NaNs, gradients and speed, so
lowering makes it again wherever the search has left it alone.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import linecache
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import Index, Symbol
from hypergraph.wire import Array, Wire
from rewrite.capturing import private
from rewrite.capturing.operators.complex import Complex, joined
from rewrite.capturing.operators.registry import bind, operator_name
from rewrite.capturing.placing import Placement, View, placements
from rewrite.capturing.private import OpOverload
from rewrite.capturing.slots import Slot

Autocast: TypeAlias = Mapping[str, str | None]
"""For some types of device, the datatype that autocast gives, or None where it is turned off."""

_ASSIGNMENT = re.compile(r"\s*(\w+) [-+*/]?= ")
_STORED = ("parameter", "variable")


@dataclass(eq=False)
class Value:
    """What a tensor or a Python number holds at one moment."""

    variable: int
    """Values with one number are one object of the model's program."""
    array: Array | None
    """None for a number, and for a tensor whose size depends on the data."""
    call: TorchCall | None = None
    """None for an input, a weight or a constant, and for what a write to shared memory has changed."""
    is_number: bool = False


class Write(NamedTuple):
    before: Value
    after: Value


@dataclass(eq=False)
class TorchCall:
    """`name` is an operator such as "aten.add.Tensor", or a function on numbers such as "operator.mul"."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    origin: Origin
    autocast: Autocast
    """What the model's own regions set, around the call."""
    tracks_gradients: bool
    returned: Any = None
    """A value, or a list that nests as the call's result does."""
    writes: list[Write] = field(default_factory=list)
    effects: Sequence[Wire] = ()
    """The draws and impure edges that stand for it in the graph."""
    is_fresh: bool = False
    """Whether its results share no memory with its operands, whatever their strides."""
    is_pointwise: bool = False

    @functools.cached_property
    def operands(self) -> list[Value]:
        return list(values_in([self.args, list(self.kwargs.values())]))

    @property
    def is_reindexing(self) -> bool:
        """Whether it only rearranges the entries of its first argument."""
        source, result = self.args[0] if self.args else None, self.returned
        if self.writes or not (isinstance(source, Value) and isinstance(result, Value)):
            return False
        return bool(source.array and result.array and source.array.wire is result.array.wire)

    @property
    def results(self) -> list[Value]:
        return [*values_in(self.returned), *(write.after for write in self.writes)]


@dataclass(frozen=True)
class Transcript:
    calls: tuple[TorchCall, ...]
    leaves: tuple[Value, ...]
    """The inputs, weights and constants."""
    outputs: tuple[Value, ...] | None
    """None if making the calls again would not do all that the model does, as when it replaces a buffer."""
    placements: tuple[Placement, ...]
    variables: Mapping[Origin, str]
    """The names that the model's code gives to results."""


def values_in(nested: Any) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from values_in(part)


def ambient_autocast() -> dict[str, str]:
    """The types of device that autocast is on for, each with its datatype."""
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return {device: str(torch.get_autocast_dtype(device)).removeprefix("torch.") for device in enabled}


class Recorder:
    """`read` gives what a slot holds now, and `frozen` an array as a region without gradients sees it."""

    def __init__(
        self, read: Callable[[Slot], Any], frozen: Callable[[Any], Any], effects: list[Wire], sizes: frozenset[Symbol]
    ) -> None:
        self._read, self._frozen, self._effects, self._sizes = read, frozen, effects, sizes
        self._calls: list[TorchCall] = []
        self._leaves: list[Value] = []
        self._latest: dict[Slot, Value] = {}
        self._variables = itertools.count()
        self._autocast: Autocast = {}
        self._in_call = False

    def recorded(
        self, run: Callable[[], Any], target: Any, args: Any, kwargs: Any, origin: Origin, tracks_gradients: bool
    ) -> Any:
        """`run()`, which interprets one node. The nodes of a decomposition are not the model's calls."""
        name = operator_name(target)
        if self._in_call or target is operator.getitem or name == "wrap_with_set_grad_enabled":
            return run()
        if name == "wrap_with_autocast":
            return self._under_autocast(run, *args[:3])
        slots = list(dict.fromkeys(_slots_in([args, list(kwargs.values())])))
        before = {slot: self._operand(slot) for slot in slots}
        done = len(self._effects)
        self._in_call = True
        try:
            result = run()
        finally:
            self._in_call = False
        effects = self._effects[done:]
        returned = list(_slots_in(result))
        written = self._written(target, args, kwargs, before) if isinstance(target, OpOverload) else []
        if not effects and not written and all(self._is_literal(slot) for slot in returned):
            return result

        given = {slot: self._as_seen(slot, x, slot in written, tracks_gradients) for slot, x in before.items()}
        call = TorchCall(
            str(target) if isinstance(target, OpOverload) else f"{target.__module__.lstrip('_')}.{name}",
            _mapped(args, given.__getitem__),
            {key: _mapped(x, given.__getitem__) for key, x in kwargs.items()},
            origin,
            self._autocast,
            tracks_gradients,
            effects=effects,
        )
        for slot in written:
            self._latest[slot] = Value(given[slot].variable, self._array(slot), call)
            call.writes.append(Write(given[slot], self._latest[slot]))
        call.returned = _mapped(result, lambda slot: self._result(slot, call))
        if isinstance(target, OpOverload):
            call.is_pointwise = torch.Tag.pointwise in target.tags
            call.is_fresh = _is_fresh(target, call, returned)
        self._calls.append(call)
        return result

    def _under_autocast(self, run: Callable[[], Any], device: str, dtype: torch.dtype | None, enabled: bool) -> Any:
        outer = self._autocast
        narrow = str(dtype or torch.get_autocast_dtype(device)).removeprefix("torch.")
        self._autocast = {**outer, device: narrow if enabled else None}
        try:
            return run()
        finally:
            self._autocast = outer

    def _is_literal(self, slot: Slot) -> bool:
        """Whether a slot holds a number that is known without running anything."""
        if isinstance(slot.example, Tensor):
            return False
        if isinstance(slot.value, Index):
            return slot.value.symbols <= self._sizes
        return not isinstance(slot.value, Array)

    def _array(self, slot: Slot) -> Array | None:
        held = self._read(slot)
        return joined(held) if isinstance(held, Array | Complex) and isinstance(slot.example, Tensor) else None

    def _operand(self, slot: Slot) -> Any:
        if self._is_literal(slot):
            return slot.value
        array, known = self._array(slot), self._latest.get(slot)
        if known is None:
            self._latest[slot] = Value(next(self._variables), array)
            self._leaves.append(self._latest[slot])
        elif known.array != array:
            self._latest[slot] = Value(known.variable, array)
        return self._latest[slot]

    def _written(self, op: OpOverload, args: Any, kwargs: Any, before: Mapping[Slot, Any]) -> list[Slot]:
        declared = [a.name for a in private.schema(op).arguments if a.alias_info and a.alias_info.is_write]
        if declared:
            arguments = bind(op, args, kwargs)
            return list(dict.fromkeys(_slots_in([arguments[name] for name in declared])))
        # A batch norm writes to its statistics without saying so. A constant also changes when it is classified.
        tensors = (slot for slot, x in before.items() if isinstance(x, Value))
        return [slot for slot in tensors if slot.seen != slot.value and self._array(slot) != before[slot].array]

    def _as_seen(self, slot: Slot, value: Any, written: bool, tracks_gradients: bool) -> Any:
        """An operand as the edges of its call read it: classified if it is a constant, and cut off from gradients."""
        if not isinstance(value, Value) or value.array is None:
            return value
        array = slot.seen if slot.seen is not None and slot.seen == slot.value and not written else value.array
        array = array if tracks_gradients else self._frozen(array)
        return value if array == value.array else dataclasses.replace(value, array=array)

    def _result(self, slot: Slot, call: TorchCall) -> Any:
        if self._is_literal(slot):
            return None
        self._latest[slot] = Value(next(self._variables), self._array(slot), call, not isinstance(slot.example, Tensor))
        return self._latest[slot]

    def transcript(self, outputs: Sequence[Slot], is_complete: bool, view: View) -> Transcript:
        """The calls that the outputs rest on, and those with effects. If `is_complete`, the model does no more."""
        returned = tuple(map(self._operand, outputs))
        is_complete = is_complete and all(isinstance(x, Value) and x.array for x in returned)
        live = {value.variable for value in values_in(returned)}
        kept = []
        for call in reversed(self._calls):
            is_read = any(value.variable in live for value in call.results)
            if is_read or call.writes or call.effects or not is_complete:
                kept.append(call)
                live.update(value.variable for value in call.operands)
        leaves = tuple(x for x in self._leaves if x.variable in live)
        firsts = {x.variable: x.array for x in self._leaves}
        sources = {slot: firsts.get(x.variable) for slot, x in self._latest.items() if slot.role in _STORED}
        placed = placements(outputs, {slot: x.wire for slot, x in sources.items() if x}, view)
        return Transcript(tuple(kept[::-1]), leaves, returned if is_complete else None, placed, _variables(kept))


def followed(graph: Hypergraph, change: Callable[[Hypergraph], Hypergraph]) -> Hypergraph:
    """`change(graph)`, with the transcript's arrays moved as activations are. Those that have no image are cleared."""
    transcript: Transcript = graph.transcript
    values = dict.fromkeys(x for call in transcript.calls for x in (*call.operands, *call.results))
    computed = {f"\0{k}": x for k, x in enumerate(values) if x.array and (x.array.wire.operands or x.array.free)}
    marked = {key: (x.array,) for key, x in computed.items() if x.array}
    changed = change(dataclasses.replace(graph, activations={**graph.activations, **marked}))
    activations = dict(changed.activations)
    leaves = set(transcript.leaves)
    for key, value in computed.items():
        (image,) = activations.pop(key, (None,))
        value.array = value.array if value in leaves else image
    return dataclasses.replace(changed, activations=activations)


def _variables(last_first: Sequence[TorchCall]) -> dict[Origin, str]:
    """Of the calls on a line that assigns to a variable, the last that computes anything takes its name."""
    by_line: dict[tuple[str, str], Origin] = {}
    for call in last_first:
        if not call.is_reindexing:
            by_line.setdefault((call.origin.module, call.origin.source), call.origin)
    found = {}
    for origin in by_line.values():
        path, _, number = origin.source.rpartition(":")
        if number.isdigit() and (target := _ASSIGNMENT.match(linecache.getline(path, int(number)))):
            found[origin] = target[1]
    return found


def _is_fresh(op: OpOverload, call: TorchCall, returned: Sequence[Slot]) -> bool:
    if call.writes or op.namespace != "aten" or any(result.alias_info for result in private.schema(op).returns):
        return False
    # Idle dropout and `type_as` may return their argument, though their schemas do not say so.
    read = {x.array.wire for x in call.operands if x.array}
    computes = all(x.array and x.array.wire not in read for x in call.results) and operator_name(op) != "type_as"
    return computes and all(slot.base is None for slot in returned)


def _slots_in(nested: Any) -> Iterator[Slot]:
    if isinstance(nested, Slot):
        yield nested
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from _slots_in(part)


def _mapped(nested: Any, change: Callable[[Slot], Any]) -> Any:
    if isinstance(nested, list | tuple):
        return [_mapped(part, change) for part in nested]
    return change(nested) if isinstance(nested, Slot) else nested
