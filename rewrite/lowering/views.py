"""A reindexing as a chain of torch views, with an index tensor only where no view will do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hypergraph.build import value_of
from hypergraph.index import (
    Floor,
    Ix,
    Symbol,
    atoms_of,
    axis,
    exact_quotient,
    linear_in,
    nonnegative,
    positions,
    product,
    substitute,
    symbol,
    symbols_of,
)
from hypergraph.wire import Array
from rewrite.lowering.code import grouped, listed
from rewrite.lowering.positional import grid, literal
from rewrite.lowering.scopes import Dims, Scopes, apart, extents, flat_index, nominal, variable


def view(scopes: Scopes, x: Array, dims: Dims, full: bool = False, trim: bool = False) -> str:
    """An expression for `x` as a tensor with these dimensions, which must name every axis that it uses.

    A dimension that `x` ignores has size one, unless `full`. With `trim`, leading ones are left out.
    """
    if 0 in extents(x.shape, dims):
        return f"torch.empty({scopes.sizes(extents(x.shape, dims))}, {scopes.made(x.dtype)})"
    shape = extents(x.shape, dims)
    dims = [[k for k in group if x.shape[k] != 1] if any(map(x.uses, group)) else [] for group in dims]
    grows = full and shape != extents(x.shape, dims)
    if trim or grows:
        dims = list(itertools.dropwhile(lambda group: not group, dims))
    wanted = [axis(k, x.shape[k]) for group in dims for k in group]
    chain = _Chain(scopes, x, wanted)
    chain.finish(wanted, extents(x.shape, dims))
    if grows:
        # Last, because merging dimensions may copy.
        chain.expand(shape)
    return chain.result()


def tensor(scopes: Scopes, x: Array) -> str:
    """An expression for `x` in its own shape."""
    return view(scopes, x, apart(range(x.rank)), full=True)


def is_plain(x: Array) -> bool:
    """Whether `x` reads each entry of its wire exactly once, by splitting, merging and reordering axes."""
    return _strides(x) is not None


def inverse(x: Array, values: Array) -> Array:
    """The wire of a plain array `x`, as a reindexing of `values`, which holds `x`."""
    at = positions(x.shape)
    if all(part in at or part == 0 for part in x.index):
        # With no division, as a product of free sizes cannot always be shown to be positive.
        own = dict(zip(x.index, positions(x.wire.shape), strict=True))
        return values.reindex(x.wire.shape, [own.get(p, 0) for p in at])
    strides, flat = _strides(x), flat_index(x.wire.array)
    assert strides is not None
    point = [flat // strides[p] % n if p in strides else 0 for p, n in zip(positions(x.shape), x.shape, strict=True)]
    return values.reindex(x.wire.shape, point)


def _strides(x: Array) -> dict[Ix, Ix] | None:
    """How far each position of a plain array moves in its wire."""
    flat, by_step = flat_index(x), {}
    for s in symbols_of(flat):
        if s.kind == "axis":
            line = linear_in(flat, s)
            if line is None or line[0] in by_step:
                return None
            by_step[line[0]], flat = s, line[1]
    strides: dict[Ix, Ix] = {}
    reach: Ix = 1
    while reach in by_step:
        position = by_step.pop(reach)
        strides[position.ix], reach = reach, reach * _extent(position)
    return strides if flat == 0 and not by_step and reach == product(x.wire.shape) else None


def _moving(x: Ix) -> list[Symbol]:
    """The positions in an expression. Its other symbols are Python integers when the code runs."""
    return sorted(s for s in symbols_of(x) if s.kind in ("axis", "local"))


def _divisions(*parts: Ix) -> list[Floor]:
    return list(dict.fromkeys(a for x in parts for a in atoms_of(x) if isinstance(a, Floor) and _moving(a.ix)))


def _extent(position: Symbol) -> Ix:
    return position.highs[0] + 1


def _affine(x: Ix) -> tuple[Ix, list[tuple[Ix, Symbol]]] | None:
    """The offset and each position's step, largest first."""
    steps = []
    for s in _moving(x):
        line = linear_in(x, s)
        if line is None or _moving(line[0]):
            return None
        steps.append((line[0], s))
        x = line[1]
    return x, sorted(steps, key=lambda pair: -abs(nominal(pair[0])))


def _into_digits(index: Sequence[Ix]) -> tuple[list[Ix], dict[Symbol, tuple[Symbol, Symbol]]]:
    """Split positions in two for as long as that takes them out of divisions."""
    index, splits = list(index), dict[Symbol, tuple[Symbol, Symbol]]()
    while True:
        for division, s in ((a, s) for a in _divisions(*index) for s in _moving(a.top)):
            line = linear_in(division.top, s)
            step = None if line is None or _moving(line[0]) else -line[0] if nominal(line[0]) < 0 else line[0]
            inner = exact_quotient(division.bottom, step) if step else None
            outer = exact_quotient(_extent(s), inner) if inner else None
            if inner is not None and outer is not None and 1 not in (inner, outer):
                high = symbol(f"{s.name}h", "local", (0,), (outer - 1,))
                low = symbol(f"{s.name}l", "local", (0,), (inner - 1,))
                index = [substitute(x, {s: high.ix * inner + low.ix}) for x in index]
                splits[s] = high, low
                break
        else:
            return index, splits


class _Chain:
    """A tensor expression whose entry at `index` is the one wanted. Each step makes `index` simpler."""

    def __init__(self, scopes: Scopes, x: Array, wanted: Sequence[Symbol]) -> None:
        self.scopes, self.source = scopes, variable(x)
        self.splits: dict[Symbol, tuple[Symbol, Symbol]] = {}
        self.shape: list[Ix] = []
        self.index: list[Ix] = []
        if self.source is not None:
            self.text, self.shape, self.index = self.source, list(x.wire.shape), list(x.index)
        elif (value := value_of(x)) is not None:
            self.text = scopes.bind(f"torch.full((), {literal(value, x.dtype)}, {scopes.made(x.dtype)})", "constant")
        else:
            axes = [s for s in wanted if s in symbols_of(x.index[0])]
            self.shape, self.index = [_extent(s) for s in axes], [s.ix for s in axes]
            text = grid(scopes, x.index[0], axes, x.dtype == "bool")
            self.text = scopes.bind(text, "mask" if x.dtype == "bool" else "positions", self.shape)
        self.written = list(self.shape)
        """The shape of `text`. Reshapes are put off, so that those in a row become one or none."""
        self._keep([j for j, n in enumerate(self.shape) if n != 1])
        self._untangle()
        self._cut()

    def result(self) -> str:
        self._flush()
        if self.scopes.depth and self.source is not None and self.scopes.levels[self.source] < self.scopes.depth:
            self._name()
        return self.text

    def _name(self) -> None:
        shares = [self.source] if self.source else []
        role = "tile" if self.scopes.level(self.text) else "view"
        self.text = self.scopes.bind(self.text, f"{self.source or 'index'}_{role}", self.written, shares)

    def _write(self, suffix: str, shape: Sequence[Ix]) -> None:
        if self.scopes.level(suffix) > self.scopes.level(self.text):
            self._name()
        self.text, self.written = grouped(self.text) + suffix, list(shape)

    def _flush(self) -> None:
        if self.shape != self.written:
            self._write(f".reshape({listed(map(self.scopes.spell, self.shape)) or '()'})", self.shape)

    def _apply(self, suffix: str, shape: Sequence[Ix], index: Sequence[Ix]) -> None:
        self._flush()
        self._write(suffix, shape)
        self.shape, self.index = list(shape), list(index)

    def _keep(self, dims: Sequence[int]) -> None:
        self.shape, self.index = [self.shape[j] for j in dims], [self.index[j] for j in dims]

    def _permute(self, order: Sequence[int]) -> None:
        moved = [j for j, k in enumerate(order) if j != k]
        if moved:
            suffix = f".transpose({listed(moved)})" if len(moved) == 2 else f".permute({listed(order)})"
            self._apply(suffix, [self.shape[j] for j in order], [self.index[j] for j in order])

    def _untangle(self) -> None:
        """Get rid of divisions: by splitting positions, which never copies, or else by merging dimensions first."""
        while _divisions(*_into_digits(self.index)[0]):
            pairs = sorted(itertools.permutations(range(len(self.shape)), 2), key=lambda p: p[1] - p[0] != 1)
            for j, k in pairs:
                merged = self.index[j] * self.shape[k] + self.index[k]
                if len(_divisions(merged)) < len(_divisions(self.index[j], self.index[k])):
                    order = [n for n in range(len(self.shape)) if n != k]
                    at = order.index(j)
                    self._permute([*order[: at + 1], k, *order[at + 1 :]])
                    self.shape[at : at + 2], self.index[at : at + 2] = [self.shape[at] * self.shape[at + 1]], [merged]
                    break
            else:
                break
        self.index, self.splits = _into_digits(self.index)

    def _irregular(self) -> list[int]:
        """The dimensions that need index tensors."""
        found = set()
        for j, part in enumerate(self.index):
            line = _affine(part)
            if line is None or not all(isinstance(step, int) or nonnegative(step - 1) for step, _ in line[1]):
                found.add(j)
        for (j, a), (k, b) in itertools.combinations(enumerate(self.index), 2):
            if not set(_moving(a)).isdisjoint(_moving(b)):
                found |= {j, k}
        return sorted(found)

    def _lines(self) -> dict[int, tuple[Ix, list[tuple[Ix, Symbol]]]]:
        irregular = self._irregular()
        return {j: line for j, x in enumerate(self.index) if j not in irregular and (line := _affine(x))}

    def _cut(self) -> None:
        """Slice and split until each dimension is read by one position, whole."""
        backwards = [s for _, steps in self._lines().values() for step, s in steps if nominal(step) < 0]
        self.index = [substitute(x, {s: s.highs[0] - s.ix for s in backwards}) for x in self.index]
        while crowded := [(j, line) for j, line in self._lines().items() if len(line[1]) > 1]:
            self._separate(crowded[0][0], *crowded[0][1])
        while cuts := {j: line for j, line in self._lines().items() if not self._is_whole(j)}:
            # What outer loops decide is cut first, so that it can be hoisted.
            levels = {j: self.scopes.level(self._slice(*line)) for j, line in cuts.items()}
            first = max(min(levels.values()), self.scopes.level(self.text))
            self._take({j: line for j, line in cuts.items() if levels[j] <= first})
        if irregular := self._irregular():
            self._permute([*irregular, *(j for j in range(len(self.shape)) if j not in irregular)])
            count = len(irregular)
            axes = sorted({s for x in self.index[:count] for s in _moving(x)})
            suffix = f"[{listed(grid(self.scopes, x, axes) for x in self.index[:count])}]"
            self._apply(
                suffix, [*map(_extent, axes), *self.shape[count:]], [*(s.ix for s in axes), *self.index[count:]]
            )
        if backwards:
            self._apply(f".flip({listed(self.index.index(s.ix) for s in backwards)})", self.shape, self.index)

    def _is_whole(self, j: int) -> bool:
        return [(s.ix, _extent(s)) for s in _moving(self.index[j])] == [(self.index[j], self.shape[j])]

    def _slice(self, offset: Ix, steps: Sequence[tuple[Ix, Symbol]]) -> str:
        spell = self.scopes.spell
        if not steps:
            return spell(offset)
        ((step, s),) = steps
        stride = f":{spell(step)}" if step != 1 else ""
        return f"{spell(offset) if offset != 0 else ''}:{spell(offset + step * s.highs[0] + 1)}{stride}"

    def _take(self, cuts: dict[int, tuple[Ix, list[tuple[Ix, Symbol]]]]) -> None:
        parts = [self._slice(*cuts[j]) if j in cuts else ":" for j in range(max(cuts) + 1)]
        shape, index = [], []
        for j, (extent, part) in enumerate(zip(self.shape, self.index, strict=True)):
            for n, x in [(_extent(s), s.ix) for _, s in cuts[j][1]] if j in cuts else [(extent, part)]:
                shape.append(n)
                index.append(x)
        self._apply(f"[{listed(parts)}]", shape, index)

    def _separate(self, j: int, offset: Ix, steps: list[tuple[Ix, Symbol]]) -> None:
        """Give the position with the largest step in dimension `j` a dimension of its own."""
        (step, s), part = steps[0], self.index[j]
        rows = exact_quotient(self.shape[j], step)
        if rows is not None and step != 1 and _moving(row := part // step) == [s] and not _divisions(row):
            self.shape[j : j + 1], self.index[j : j + 1] = [rows, step], [row, part - row * step]
            return
        rest = part - offset - step * s.ix
        window: Ix = 1 + sum((n * t.highs[0] for n, t in steps[1:]), 0)
        span = step * s.highs[0] + window
        spell = self.scopes.spell
        if span != self.shape[j]:
            shape = [*self.shape[:j], span, *self.shape[j + 1 :]]
            self._apply(f".narrow({j}, {spell(offset)}, {spell(span)})", shape, self.index)
        if window == step:
            self.shape[j : j + 1], self.index[j : j + 1] = [_extent(s), step], [s.ix, rest]
        else:
            shape = [*self.shape[:j], _extent(s), *self.shape[j + 1 :], window]
            index = [*self.index[:j], s.ix, *self.index[j + 1 :], rest]
            self._apply(f".unfold({j}, {spell(window)}, {spell(step)})", shape, index)

    def finish(self, wanted: Sequence[Symbol], shape: Sequence[Ix]) -> None:
        """Order the dimensions as `wanted`, repeat along those that are missing, and merge them into `shape`."""
        digits = list(wanted)
        for s, halves in self.splits.items():
            at = digits.index(s)
            digits[at : at + 1] = halves
        order = [self.index.index(s.ix) for s in digits if s.ix in self.index]
        # A split whose parts stay together was not needed.
        firsts = sorted(j for k, j in enumerate(order) if not k or order[k - 1] != j - 1)
        merged = [product(self.shape[a:b]) for a, b in itertools.pairwise([*firsts, len(order)])]
        if len(order) == len(digits) and merged == self.written:
            self.shape, self.index = merged, [self.index[j] for j in firsts]
            order, digits = [firsts.index(j) for j in order if j in firsts], []
        self._permute(order)
        if len(self.index) < len(digits):
            sizes = [_extent(s) for s in digits]
            self.shape = [n if s.ix in self.index else 1 for s, n in zip(digits, sizes, strict=True)]
            self.expand(sizes)
        self.shape = list(shape)

    def expand(self, shape: Sequence[Ix]) -> None:
        self._apply(f".expand({listed(map(self.scopes.spell, shape))})", shape, ())
