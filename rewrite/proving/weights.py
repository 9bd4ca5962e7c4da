"""The right side's weights as arrays made from the left's: traced from a function, or inferred from values."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hypergraph import build, ops
from hypergraph.deadline import Deadline
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.passes.transform import substituted
from hypergraph.wire import Array, Wire
from rewrite.capturing import capture
from rewrite.capturing.lock import seeded
from rewrite.proving.points import to_numpy
from rewrite.proving.recording import Recording
from rewrite.proving.running import restoring
from rewrite.proving.sides import Side
from rewrite.proving.views import find_view, read, rearrangements

Conversion = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
WeightMap = tuple[tuple[Wire, Array], ...]


def traced(convert: Conversion, left: Side, right: Side) -> tuple[WeightMap, list[str]]:
    """What a function from the left state_dict to the right one does, for all weights, and what that rests on."""
    aliases = left.graph.meta.get("aliases", {})
    sources = dict(left.graph.weights)
    for name, tensor in left.state.items():
        if name not in sources and name not in aliases:
            sources[name] = build.weight(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")).wire
    if any(not isinstance(n, int) for wire in sources.values() for n in wire.shape):
        raise RewriteError("weights= needs weights whose sizes are numbers. Give the symbolic sizes values first")
    state = {name: _example(wire, left.state.get(name)) for name, wire in sources.items()}
    blanks = tuple(map(torch.empty_like, state.values()))
    recording = Recording(list(state.values()))
    own = [(x, x.data) for side in (left, right) for x in side.state.values()]
    try:
        with restoring(convert), seeded(), torch.no_grad(), recording.running():
            converted = convert(state | {name: state[first] for name, first in aliases.items() if first in state})
        if not isinstance(converted, Mapping) or not all(isinstance(t, Tensor) for t in converted.values()):
            raise RewriteError("it must return a state_dict: a mapping from the right side's names to tensors")
        graph = capture(recording.function(list(converted.values())), blanks)
    except (Exception, SystemExit) as error:  # The user's function may fail in any way.
        why = error if isinstance(error, RewriteError) else f"{type(error).__name__}: {error}"
        raise RewriteError(f"the function given as weights= could not be traced: {why}") from error
    finally:
        for x, data in own:
            x.data = data
    if graph.effects or graph.weights:
        raise RewriteError("the function given as weights= must depend on the state_dict alone, with no randomness")
    made = substituted(graph.outputs, {leaf: w.array for leaf, w in zip(graph.inputs, sources.values(), strict=True)})
    notes = [line for line in graph.assumptions if "literal" in line]
    if recording.tests_values:
        notes.append("weights= tests the values of weights, and those tests come out as they do at present")
    return _fitted(dict(zip(converted, made, strict=True)), right), notes


def _example(wire: Wire, present: Tensor | None) -> Tensor:
    """A copy of a weight. A graph has no values, so its weights are ones."""
    if present is not None:
        return present.detach().clone(memory_format=torch.contiguous_format)
    return torch.ones([n for n in wire.shape if isinstance(n, int)], dtype=getattr(torch, wire.dtype))


def _fitted(made: Mapping[str, Array], right: Side) -> WeightMap:
    wanted, aliases = right.graph.weights, right.graph.meta.get("aliases", {})
    _require_same_keys(made, right)
    pairs: dict[Wire, Array] = {}
    for name, x in made.items():
        wire = wanted.get(aliases.get(name, name))
        if wire is None:
            continue
        if x.shape != wire.shape:
            raise RewriteError(
                f"weights= gives {name!r} the shape {list(x.shape)}, but the right side needs {list(wire.shape)}"
            )
        x = build.cast(x, wire.dtype)
        if pairs.setdefault(wire, x) != x:
            raise RewriteError(
                f"the right side ties {name!r} to another weight, but weights= gives them different values"
            )
    return tuple((wire, x) for wire, x in pairs.items() if x != wire.array)


def _require_same_keys(made: Collection[str], right: Side) -> None:
    """As `load_state_dict`, except that one name is enough for weights that are tied."""
    aliases = right.graph.meta.get("aliases", {})
    expected = {*right.state, *right.graph.weights, *aliases} - set(right.graph.meta.get("transient", ()))
    given = {aliases.get(name, name) for name in made}
    missing = sorted(name for name in expected if aliases.get(name, name) not in given)
    # A graph does not know the names of weights that it never reads.
    is_graph = type(right.model).__module__.startswith("hypergraph.")
    extra = sorted(set(made) - expected) if missing or not is_graph else []
    complaints = []
    if extra:
        close = difflib.get_close_matches(extra[0], missing, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        complaints.append(f"weights= returns {_listed(extra)}, which the right side does not have.{hint}")
    if missing:
        complaints.append(f"weights= does not return {_listed(missing)}, which the right side has.")
    if complaints:
        raise RewriteError("\n".join(complaints))


def _listed(names: Sequence[str], most: int = 20) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def inferred(left: Side, right: Side, deadline: Deadline) -> WeightMap:
    """Renames, transposes, slices and joins that turn the left's present values into the right's."""
    ours, theirs = _own(left, right.graph), _own(right, left.graph)
    pairs = _rearranged_namesakes(left, right, deadline)
    finder = _Finder(ours)
    # Weights such as zero biases say nothing by their values, so they take what the others leave.
    for wire, value in sorted(theirs.items(), key=lambda item: _is_flat(item[1])) if ours else ():
        deadline.check()
        x = finder.flat(wire, value) if _is_flat(value) else finder.array(value)
        if x is not None:
            finder.note(wire, x)
            pairs.append((wire, build.cast(x, wire.dtype)))
    return tuple(pairs)


def _rearranged_namesakes(left: Side, right: Side, deadline: Deadline) -> list[tuple[Wire, Array]]:
    """The weights that have one name and shape on both sides, and the same numbers in another order."""
    pairs = []
    for name, wire in right.graph.weights.items() if left.graph.digest != right.graph.digest else ():
        deadline.check()
        source, a, b = left.graph.weights.get(name), left.state.get(name), right.state.get(name)
        if source is None or a is None or b is None or a.is_meta or b.is_meta or not a.shape == b.shape == wire.shape:
            continue
        ours, theirs = _values(a), _values(b)
        if ours.size and (ours.min(), ours.max()) == (theirs.min(), theirs.max()) and not np.array_equal(ours, theirs):
            plain = (x for x in rearrangements(source, wire.shape, 24) if np.array_equal(read(x, ours), theirs))
            if view := next(plain, None) or find_view(source, ours, theirs):
                pairs.append((wire, build.cast(view, wire.dtype)))
    return pairs


def unmatched(left: Hypergraph, right: Hypergraph) -> tuple[str, ...]:
    """The weights that only one of two graphs reads."""
    sides = {"left": set(left.weights.values()), "right": set(right.weights.values())}
    alone = sides["left"] ^ sides["right"]
    return tuple(sorted(f"{side}: {w.op.label}" for side, wires in sides.items() for w in wires & alone))


def _own(side: Side, other: Hypergraph) -> dict[Wire, Values]:
    """The values of the weights that the other graph lacks, in the order in which they are used."""
    shared = {(name, w.shape) for name, w in other.weights.items()}
    own = {w: side.state.get(name) for name, w in side.graph.weights.items() if (name, w.shape) not in shared}
    return {
        w: _values(t) for w, t in own.items() if t is not None and not t.is_meta and t.numel() and t.shape == w.shape
    }


def _values(tensor: Tensor) -> Values:
    """Without a copy where numpy has the datatype."""
    return tensor.detach().cpu().numpy() if tensor.dtype == torch.float32 else to_numpy(tensor)


def _is_flat(value: Values) -> bool:
    return bool(np.all(value == value.flat[0]))


class _Finder:
    def __init__(self, sources: Mapping[Wire, Values]) -> None:
        self.sources = sources
        self.taken: dict[Wire, int] = {}
        """How many entries of each source have been used up."""
        self.modules: dict[str, Array] = {}
        """For each module of the right side, what one of its weights was made from."""

    def note(self, wire: Wire, x: Array) -> None:
        self.modules.setdefault(wire.op.label.rpartition(".")[0], x)
        for source, part in [(p.wire, p) for p in x.wire.operands] or [(x.wire, x)]:
            self.taken[source] = self.taken.get(source, 0) + int(np.prod(np.array(part.shape, int)))

    def array(self, target: Values) -> Array | None:
        """A view of one source, or views of several joined along an axis."""
        if view := self._view(target):
            return view
        for number in range(target.ndim):
            parts: list[Array] = []
            rest = np.moveaxis(target, number, 0)
            while len(rest) and (part := self._leading(rest, number)):
                parts.append(part)
                rest = rest[np.array(part.shape[number], int) :]
            if not len(rest):
                return build.concat(parts, number)
        return self._interleaved(target)

    def flat(self, wire: Wire, target: Values) -> Array | None:
        """The counterpart of a constant weight: in the modules that its own module matched, or the next unused."""
        module, _, last = wire.op.label.rpartition(".")
        alike = [w for w, x in self.sources.items() if x.flat[0] == target.flat[0] and _is_flat(x)]
        alike = [w for w in alike if self.taken.get(w, 0) < self.sources[w].size]
        if sibling := self.modules.get(module):
            homes = [w.op.label.rpartition(".")[0] for w in sibling.wire.inputs or [sibling.wire]]
            near = [w for home in homes for w in alike if w.op.label.rpartition(".")[0] == home]
            if len(homes) > 1 and target.ndim == 1 and sum(self.sources[w].size for w in near) == target.size:
                return build.concat([w.array.reshape([self.sources[w].size]) for w in near], 0)
            for w in near:
                if len(w.shape) == target.ndim == 1 and self.sources[w].size > target.size:
                    return self._same_rows(sibling, w, target.size)
            alike = near or alike
        fitting = sorted(
            (w for w in alike if self.sources[w].size == target.size), key=lambda w: not w.op.label.endswith(last)
        )
        return fitting[0].array.reshape(wire.shape) if fitting else None

    def _same_rows(self, matrix: Array, bias: Wire, count: int) -> Array | None:
        """The entries of a fused bias that go with the rows taken from its fused matrix."""
        for part, extent in zip(matrix.index, matrix.wire.shape, strict=True):
            for k in range(matrix.rank):
                if extent == bias.shape[0] and matrix.shape[k] == count:
                    rows = Array(bias, (part,), matrix.shape)
                    if [j for j in range(matrix.rank) if rows.uses(j)] == [k]:
                        return rows.reindex([count], lambda i, k=k: [i if j == k else 0 for j in range(matrix.rank)])
        return None

    def _holders(self, target: Values) -> list[Wire]:
        """Sources that have some telling entries of the target. One of the same size is the likeliest."""
        marks = target.flat[:: max(1, target.size // 3)][:4]
        ranked = sorted(self.sources, key=lambda w: (self.sources[w].size != target.size, w in self.taken))
        return [w for w in ranked if all((self.sources[w] == mark).any() for mark in marks)]

    def _view(self, target: Values) -> Array | None:
        for wire, value in self.sources.items():
            if value.size == target.size and value.flat[0] == target.flat[0] and wire not in self.taken:
                for view in rearrangements(wire, target.shape, 6):
                    if np.array_equal(read(view, value), target):
                        return view
        return next(filter(None, (find_view(w, self.sources[w], target) for w in self._holders(target))), None)

    def _leading(self, rest: Values, number: int) -> Array | None:
        """A whole source that makes up the first rows of what is left."""
        for wire in self._holders(rest[:1]):
            rows, extra = divmod(self.sources[wire].size, rest[0].size)
            if not extra and 0 < rows <= len(rest):
                target = np.moveaxis(rest[:rows], 0, number)
                if view := find_view(wire, self.sources[wire], target):
                    return view
        return None

    def _interleaved(self, target: Values) -> Array | None:
        """Sources of one shape whose entries are shuffled together, as q, k and v are when fused head by head."""
        inside = [
            w
            for w, x in self.sources.items()
            if x.size < target.size and not _is_flat(x) and np.isin(x.flat[:4], target).all()
        ]
        if len(inside) < 2 or len({w.type for w in inside}) > 1:
            return None
        joined = Wire(ops.Concat(), [w.array.insert(-1) for w in inside], len(inside[0].shape))
        return find_view(joined, np.stack([self.sources[w] for w in inside], -1), target)
