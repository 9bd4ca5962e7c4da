"""A whole model: its wires, and what people know them by."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, singledispatch
from pathlib import PureWindowsPath
from typing import Any

from hypergraph import ops
from hypergraph.index import Symbol, key_of
from hypergraph.passes.transform import Change, moved, transform
from hypergraph.wire import Array, Wire, walk


@dataclass(frozen=True)
class Origin:
    """Where a wire came from: the call that made it, the module path and the source line."""

    label: str
    module: str = ""
    source: str = ""

    @property
    def shareable(self) -> Origin:
        """Without the folders of the source file, which belong to one machine."""
        return dataclasses.replace(self, source=PureWindowsPath(self.source).name)

    def __str__(self) -> str:
        text = f"{self.label} in {self.module}" if self.module else self.label
        return f"{text} ({self.source})" if self.source else text


@dataclass(frozen=True, eq=False, repr=False)
class Hypergraph:
    """Arrays computed from inputs and weights. Copying, swapping and discarding are only wiring."""

    inputs: tuple[Wire, ...]
    outputs: tuple[Array, ...]
    effects: tuple[Wire, ...] = ()
    """The draws and impure calls, in the order in which they run, whether or not an output needs them."""
    updates: tuple[tuple[Wire, Array], ...] = ()
    """Inputs and weights that the model writes to, each with its new value."""
    origins: Mapping[Wire, Origin] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    """What was taken for granted in making the graph. Verdicts repeat it."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that do not affect the function, such as the nesting of arguments and results."""
    activations: Mapping[str, tuple[Array, ...]] = field(default_factory=dict)
    """The tensors that each submodule or labelled block returns, by its path. A later call is `path@1`, and so on."""
    transcript: Any = None
    """The torch calls that the graph was captured from. Files do not hold it, and no proof rests on it."""

    @property
    def results(self) -> tuple[Array, ...]:
        """All that a caller can observe: the outputs, then the values written back."""
        return (*self.outputs, *(value for _, value in self.updates))

    @cached_property
    def wires(self) -> tuple[Wire, ...]:
        """Every wire, after those that it reads."""
        written = (target for target, _ in self.updates)
        return tuple(walk([*self.inputs, *(x.wire for x in self.results), *self.effects, *written]))

    @property
    def weights(self) -> dict[str, Wire]:
        return {w.op.name: w for w in self.wires if isinstance(w.op, ops.Weight)}

    @property
    def parameters(self) -> dict[str, Wire]:
        """The weights that are trained: all but those that `meta["buffers"]` lists."""
        buffers = set(self.meta.get("buffers", ()))
        return {name: wire for name, wire in self.weights.items() if name not in buffers}

    @property
    def sizes(self) -> tuple[Symbol, ...]:
        """The symbolic sizes."""
        free = [*(w.free for w in self.wires), *(x.free for x in self.results)]
        return tuple(sorted({s for symbols in free for s in symbols if s.kind == "size"}))

    @property
    def opaque(self) -> tuple[str, ...]:
        """The calls that are not understood."""
        calls = {w.sibling(0): w.op.name for w in self.wires if isinstance(w.op, ops.Opaque)}
        return tuple(calls.values())

    @cached_property
    def digest(self) -> str:
        """A hash of what is computed. Origins and metadata do not enter it."""
        groups = [self.inputs, self.effects, [target for target, _ in self.updates]]
        lines = [" ".join(w.digest.hex() for w in group) for group in groups]
        lines += [f"{x.wire.digest.hex()} {[*map(key_of, x.index)]} {[*map(key_of, x.shape)]}" for x in self.results]
        return hashlib.sha256("\n".join(lines).encode(errors="surrogatepass")).hexdigest()

    def origin(self, wire: Wire) -> Origin:
        return self.origins.get(wire) or Origin(wire.op.label)

    def with_results(self, results: Sequence[Array]) -> Hypergraph:
        count = len(self.outputs)
        updates = tuple(zip((target for target, _ in self.updates), results[count:], strict=True))
        return dataclasses.replace(self, outputs=tuple(results[:count]), updates=updates)

    def rebuild(self, change: Change) -> Hypergraph:
        """Remake the graph from its leaves up. `change` sees each wire with its new operands, and may replace it."""
        image = transform(self.wires, change)
        origins: dict[Wire, Origin] = {}
        for wire in self.wires:
            if wire in self.origins:
                origins.setdefault(image[wire].wire, self.origins[wire])
        effects = tuple(image[w].wire for w in self.effects if is_effect(image[w].wire))
        graph = self.with_results([moved(x, image) for x in self.results])
        named = {path: xs for path, xs in self.activations.items() if all(x.wire in image for x in xs)}
        activations = {path: tuple(moved(x, image) for x in xs) for path, xs in named.items()}
        return dataclasses.replace(graph, effects=effects, origins=origins, activations=activations)

    def _repr_svg_(self) -> str | None:
        return display(self)

    def __repr__(self) -> str:
        def listed(arrays: Sequence[Wire | Array]) -> str:
            return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)

        edges = sum(bool(w.operands) for w in self.wires)
        return f"Hypergraph({listed(self.inputs)} -> {listed(self.outputs)}; {edges} edges)"


@singledispatch
def display(model: object) -> str | None:
    """The SVG that a notebook shows for a model. `hypergraph.drawing` registers it for graphs and terms."""
    return None


def is_effect(wire: Wire) -> bool:
    return wire.op.is_effect


def is_random(wire: Wire) -> bool:
    return wire.op.is_random
