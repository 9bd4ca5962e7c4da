"""The syntax of terms: broadcasted operators, composed in sequence and side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from hypergraph.dtypes import BITS, is_float
from hypergraph.errors import AxisError
from hypergraph.graph import Hypergraph, display
from hypergraph.index import Ix, Shape
from hypergraph.ops import Params
from hypergraph.terms.axes import Axes, Axis, Size, axes, size_of
from hypergraph.terms.operators import OPERATORS

if TYPE_CHECKING:
    from hypergraph.terms.alignment import Aligned

MAX_DEPTH = 150
MAX_PARTS = 500_000
MAX_WIRES = 10_000
FAMILIES = ("any", "real", "integer", "complex")
"""Datatypes that alignment settles. Within one operator, a family stands for one datatype."""

_CHECKED = 48


@dataclass(frozen=True)
class Weave:
    """An array as an operator meets it: which axes are its targets, and where the others are read.

    `reindexing` has an entry for each batch axis of an operand, in the positions of the result's batch
    axes. With `padded` it may point outside the array, at an empty entry. Integers lie below `bound`.
    """

    dtype: str
    axes: tuple[Axis, ...]
    targets: tuple[int, ...] = ()
    reindexing: Shape = ()
    padded: bool = False
    bound: Ix | None = None

    def __post_init__(self) -> None:
        if self.dtype not in FAMILIES and (self.dtype not in BITS or "complex" in self.dtype):
            raise AxisError(f"there is no datatype called {self.dtype!r}; use real, integer, complex or a torch name")
        if len(set(self.targets) & set(range(len(self.axes)))) != len(self.targets) or len(self.axes) > 32:
            raise AxisError(f"{list(self.targets)} are not distinct positions among at most 32 axes")

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(k for k in range(len(self.axes)) if k not in self.targets)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.axes)}"


class Term:
    """A model as a formula: `f @ g` runs f then g, `f * g` runs them side by side, `axes >> f` broadcasts f."""

    arity: tuple[int, int]
    """How many wires go in and come out."""
    _depth: int
    _count: int

    def _measure(self, inputs: int, outputs: int, *parts: Term) -> None:
        depth, count = 1 + max((p._depth for p in parts), default=0), 1 + sum(p._count for p in parts)
        if depth > MAX_DEPTH:
            raise AxisError(f"the term is too deep: the limit is {MAX_DEPTH} levels")
        if count > MAX_PARTS or max(inputs, outputs) > MAX_WIRES:
            raise AxisError(f"the term is too large: the limits are {MAX_PARTS:,} parts and {MAX_WIRES:,} wires")
        self.__dict__.update(arity=(inputs, outputs), _depth=depth, _count=count)

    def __matmul__(self, other: Operand) -> Term:
        first, second = (p.parts if isinstance(p, Composed) else (p,) for p in (self, term_of(other)))
        # Only the parts near the joint are checked now, so that writing a long chain takes linear time.
        Composed(first[-_CHECKED:] + second[:_CHECKED]).aligned()
        return Composed(first + second)

    def __rmatmul__(self, other: Operand) -> Term:
        return term_of(other) @ self

    def __mul__(self, other: Operand) -> Term:
        return Parallel(tuple(q for p in (self, term_of(other)) for q in (p.parts if isinstance(p, Parallel) else [p])))

    def __rmul__(self, other: Operand) -> Term:
        return term_of(other) * self

    def __rrshift__(self, leading: Axes) -> Term:
        return Lifted(self, axes(leading))

    def named(self, name: str) -> Term:
        """A labelled block. The name goes into those of its weights."""
        return Block(self, name)

    def tied(self, name: str = "") -> Term:
        """A block that shares its weights with every other block tied to this name, which is their whole path."""
        return Block(self, name, "tied")

    def repeated(self, count: Size, name: str = "layers", *, tied: bool = False, sliced: int = 0) -> Term:
        """`count` copies in sequence, each with its own weights unless `tied`.

        The last `sliced` inputs gain an axis of `count`, and each copy reads its own slice. Outputs beyond
        those that the next copy takes are stacked in the same way.
        """
        return _checked(Repeated(self, size_of(count), name, tied, sliced))

    def folded(self, length: Size, name: str = "layers", *, sliced: int = 1) -> Term:
        """A recurrence: as `repeated` with tied weights, but one scan edge, so that `length` may stay free."""
        return _checked(Folded(self, size_of(length), name, True, sliced))

    def reparameterised(self, weights: str, source: Operand) -> Term:
        """Compute each weight whose name matches a glob pattern by `source`, from the stored weight or from none."""
        return Reparameterised(self, weights, term_of(source))

    def sized(self, /, **sizes: Size) -> Term:
        """The term with values for some of its settings. Numbers that were given last may be changed."""
        given, term = {name: size_of(size) for name, size in sizes.items()}, self
        if isinstance(self, Configured) and given:
            changed = tuple((n, given.pop(n, old) if isinstance(old, int) else old) for n, old in self.given)
            term = dataclasses.replace(self, given=changed)
        return _checked(Configured(term, tuple(given.items())) if given else term) if sizes else self

    def astype(self, dtype: str) -> Term:
        """The term with a datatype for the reals that have none."""
        return Configured(self, dtype=dtype)

    def accepting(self, types: Sequence[tuple[Sequence[Size], str]]) -> Term:
        """The term for inputs of these shapes and datatypes."""
        from hypergraph.terms.arrays import typed

        if len(types) != self.arity[0]:
            raise AxisError(f"the term takes {self.arity[0]} inputs, {self.dom}, but was given {len(types)}")
        result = _checked(Composed((Parallel(tuple(typed(shape, dtype) for shape, dtype in types)), self)))
        for (shape, _), found in zip(types, result.dom, strict=True):
            if len(shape) != len(found.axes):
                raise AxisError(f"an input of shape {list(shape)} has too few axes: the term takes {self.dom}")
        return result

    @property
    def dom(self) -> tuple[Weave, ...]:
        """The inputs, each with `.dtype` and `.axes`."""
        return tuple(map(self._whole.weave, self._whole.inputs))

    @property
    def cod(self) -> tuple[Weave, ...]:
        return tuple(map(self._whole.weave, self._whole.outputs))

    @property
    def settings(self) -> tuple[str, ...]:
        """The sizes that are still free."""
        return self._whole.settings

    @property
    def sizes(self) -> Mapping[str, Ix]:
        """The named sizes that are given or derived, as numbers or as expressions in the settings."""
        return self._whole.known

    def graph(self, /, **sizes: Size) -> Hypergraph:
        """The hypergraph. Settings that are left free become symbolic sizes."""
        return self.sized(**sizes)._graph

    def aligned(self) -> Aligned:
        """Every operator with its wires' axes. Raises `AxisError` where two do not fit."""
        from hypergraph.terms.alignment import Aligned

        return Aligned(self)

    @cached_property
    def _whole(self) -> Aligned:
        return self.aligned().finish()

    @cached_property
    def _graph(self) -> Hypergraph:
        from hypergraph.terms.building import build

        return build(self._whole)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_whole", "_graph")}

    def _repr_svg_(self) -> str | None:
        return display(self)

    def __repr__(self) -> str:
        text = str(self)
        return f"Term({text if len(text) <= 200 else text[:199] + '…'})"


Operand: TypeAlias = Term | tuple[int, ...]


def term_of(value: object) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, tuple) and all(type(k) is int for k in value):
        return Rearrangement(value, max(value, default=-1) + 1)
    hint = f"; call it, as in {value.__name__}()" if callable(value) and hasattr(value, "__name__") else ""
    raise AxisError(f"only terms and tuples of wire numbers compose, not {getattr(value, '__name__', value)!r}{hint}")


def _checked(term: Term) -> Term:
    term.aligned()
    return term


@dataclass(frozen=True, repr=False)
class Broadcasted(Term):
    """An operator of `operators.OPERATORS`, repeated along the batch axes that its results share.

    Each of `requires` is an expression in the sizes that must not be negative.
    """

    operator: str
    inputs: tuple[Weave, ...]
    outputs: tuple[Weave, ...]
    params: Params = ()
    requires: Shape = ()
    text: str = ""

    def __post_init__(self) -> None:
        if self.operator not in OPERATORS:
            raise AxisError(f"there is no operator called {self.operator!r}")
        if len({tuple(w.axes[k] for k in w.batch) for w in self.outputs}) != 1:
            raise AxisError(f"{self} needs results that share their batch axes")
        if any(len(w.reindexing) != len(w.batch) for w in self.inputs):
            raise AxisError(f"{self} needs a reindexing for each batch axis of each operand")
        self._measure(len(self.inputs), len(self.outputs))

    @property
    def batch_axes(self) -> tuple[Axis, ...]:
        return tuple(self.outputs[0].axes[k] for k in self.outputs[0].batch)

    def __str__(self) -> str:
        return self.text or self.operator


@dataclass(frozen=True, repr=False)
class Rearrangement(Term):
    """Output `j` is input `mapping[j]` of `count`: copying, swapping and discarding."""

    mapping: tuple[int, ...]
    count: int

    def __post_init__(self) -> None:
        if self.count < 0 or not all(0 <= k < self.count for k in self.mapping):
            raise AxisError(f"the rearrangement {self.mapping} must pick among wires 0 to {self.count - 1}")
        self._measure(self.count, len(self.mapping))

    def __str__(self) -> str:
        whole = self.count == max(self.mapping, default=-1) + 1
        return str(self.mapping) if whole else f"rearrange({self.mapping}, {self.count})"


@dataclass(frozen=True, repr=False)
class Composed(Term):
    """Each part takes the first wires. The others pass it by, and missing ones become further inputs."""

    parts: tuple[Term, ...]

    def __post_init__(self) -> None:
        inputs = wires = 0
        for takes, gives in (part.arity for part in self.parts):
            inputs += max(0, takes - wires)
            wires = max(0, wires - takes) + gives
            if wires > MAX_WIRES:
                break
        self._measure(inputs, wires, *self.parts)

    def __str__(self) -> str:
        return " @ ".join(map(_bracketed, self.parts)) or "()"


@dataclass(frozen=True, repr=False)
class Parallel(Term):
    parts: tuple[Term, ...]

    def __post_init__(self) -> None:
        self._measure(sum(p.arity[0] for p in self.parts), sum(p.arity[1] for p in self.parts), *self.parts)

    def __str__(self) -> str:
        return " * ".join(map(_bracketed, self.parts)) or "()"


@dataclass(frozen=True, repr=False)
class Wrapper(Term):
    body: Term

    def __post_init__(self) -> None:
        self._measure(*self.body.arity, self.body)


@dataclass(frozen=True, repr=False)
class Lifted(Wrapper):
    """`axes >> body`: every wire gains these leading axes. The weights do not."""

    axes: tuple[Axis, ...]

    def __str__(self) -> str:
        return f"{list(self.axes)} >> {_bracketed(self.body)}"


@dataclass(frozen=True, repr=False)
class Block(Wrapper):
    """A label. That of a "hint" came from a format without weight names, so it does not identify weights."""

    name: str
    role: Literal["own", "tied", "hint"] = "own"

    def __post_init__(self) -> None:
        if self.name or self.role != "tied":
            _check_name(self.name)
        super().__post_init__()

    def __str__(self) -> str:
        return f"{_bracketed(self.body)}.{'tied' if self.role == 'tied' else 'named'}({self.name!r})"


@dataclass(frozen=True, repr=False)
class Repeated(Wrapper):
    count: Ix
    name: str = "layers"
    shared: bool = False
    sliced: int = 0

    def __post_init__(self) -> None:
        _check_name(self.name)
        if not (self.sliced >= 0 and 0 <= self.carries <= self.body.arity[1]):
            takes, gives = self.body.arity
            raise AxisError(f"cannot repeat a term of {takes} inputs ({self.sliced} sliced) and {gives} outputs")
        super().__post_init__()

    @property
    def carries(self) -> int:
        return self.body.arity[0] - self.sliced

    def __str__(self) -> str:
        return f"{_bracketed(self.body)}.repeated({self.count}{', tied=True' if self.shared else ''})"


@dataclass(frozen=True, repr=False)
class Folded(Repeated):
    def __str__(self) -> str:
        return f"{_bracketed(self.body)}.folded({self.count}, sliced={self.sliced})"


@dataclass(frozen=True, repr=False)
class Reparameterised(Wrapper):
    weights: str
    source: Term

    def __post_init__(self) -> None:
        if self.source.arity not in ((0, 1), (1, 1)):
            raise AxisError("a reparameterisation gives one array, from the stored weight or from no input")
        self._measure(*self.body.arity, self.body, self.source)

    def __str__(self) -> str:
        return f"{_bracketed(self.body)}.reparameterised({self.weights!r}, {self.source})"


@dataclass(frozen=True, repr=False)
class Configured(Wrapper):
    """Values for settings, a datatype for the reals, and notes that the graph lists as its assumptions."""

    given: tuple[tuple[str, Ix], ...] = ()
    dtype: str | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype is not None and not (self.dtype in BITS and is_float(self.dtype)):
            raise AxisError(f"{self.dtype!r} is not a datatype of reals, such as 'float32' or 'bfloat16'")
        for name, size in self.given:
            if isinstance(size, int) and not 0 <= size < 1 << 62:
                raise AxisError(f"the setting {name} cannot be {size}")
        super().__post_init__()

    def __str__(self) -> str:
        given = ", ".join(f"{name}={size}" for name, size in self.given)
        text = f"{_bracketed(self.body)}.sized({given})" if given else _bracketed(self.body)
        return f"{text}.astype({self.dtype!r})" if self.dtype else text


RECORDS = (
    Axis,
    Weave,
    Broadcasted,
    Rearrangement,
    Composed,
    Parallel,
    Lifted,
    Block,
    Repeated,
    Folded,
    Reparameterised,
    Configured,
)
"""What a term is made of, for `formats.table.Reader`."""


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not all(name.split(".")):
        raise AxisError(f"{name!r} cannot name a block: a name is text with no empty part between dots")


def _bracketed(term: Term) -> str:
    return f"({term})" if isinstance(term, Composed | Parallel | Lifted) else str(term)
