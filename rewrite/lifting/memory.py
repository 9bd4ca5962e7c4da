"""What a launch leaves in memory, from the accesses of one program. Every breach of the rules is found on the way.

An access that leaves its tensor, or that races with another program, gives a "garbage" term. So whether a breach
reaches a result is a question about the result's formula.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rewrite.lifting import loops
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unreadable, Unroll
from rewrite.lifting.inverting import Inverse, invert
from rewrite.lifting.layouts import Access, Buffer
from rewrite.lifting.simplifying import facts, find, given, simplify, value_at
from rewrite.lifting.terms import FALSE, TRUE, Term

_FAR = 1 << 40
_VALID = "the indices into {} that the kernel loads ({}) are valid"


@dataclass(frozen=True)
class Breach:
    source: str
    text: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.source)}: {self.text}"


@dataclass(frozen=True, eq=False)
class Writer:
    """One instance of a store for each address, which is the symbol `target`. `shared` if several programs make it."""

    access: Access
    inverse: Inverse
    target: Ix
    hit: Term
    shared: bool

    def at(self, term: Term, address: Ix) -> Term:
        return t.substitute(term, dict.fromkeys(ix.symbols_of(self.target), address))

    def owner(self, variable: Ix, address: Ix) -> Ix:
        return self.at(self.inverse.carry(t.integer(variable)), address).ix


class Memory:
    def __init__(self, accesses: Sequence[Access], notes: dict[str, None]) -> None:
        self.accesses, self.notes = accesses, notes
        self.breaches: dict[Breach, None] = {}
        self.resolve = t.rewriter(self._defined, ("load", "carry", "finite"))
        """Puts the values of loads and carries in the place of their stand-ins."""
        self._open: set[Access | loops.Carry] = set()
        """Those that are being worked out, to catch one that depends on itself."""
        for name in ("placed", "outside", "_writers", "_value", "_races", "_closed"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def check(self) -> None:
        """Look for breaches in every access, even one whose value is never used."""
        for access in self.accesses:
            writes = self.writes(access.buffer)
            if any(x.kind != access.kind for x in writes if x.kind != "store" or access.kind not in ("load", "store")):
                raise Unreadable(f"{access.source}: it mixes atomic and other accesses to {access.buffer.name}")
            if t.is_static(self.placed(access).address):
                self.outside(access)
                self._races(access)
            elif writes and access.kind in ("load", "store"):
                raise Unreadable(
                    f"{access.source}: it writes to {access.buffer.name} and addresses it by loaded values, "
                    "so programs may collide"
                )

    def writes(self, buffer: Buffer) -> list[Access]:
        return [x for x in self.accesses if x.buffer is buffer and x.kind != "load"]

    def placed(self, access: Access) -> Access:
        """The access, with no stand-ins in its address and mask."""
        if access in self._open:
            raise Unreadable(f"{access.source}: where it writes depends on what it wrote")
        self._open.add(access)
        address, mask = self.resolve(t.integer(access.address)).ix, simplify(self.resolve(access.mask))
        self._open.remove(access)
        return dataclasses.replace(access, address=address, mask=mask)

    def breach(self, access: Access, position: dict[Symbol, int], remark: str) -> Breach:
        verb = {"load": "reads", "store": "writes"}.get(access.kind, "updates")
        address = self.placed(access).address
        entry = value_at(address, position) if t.is_static(address) else "a loaded index"
        program = tuple(value_at(x, position) for x in access.programs)
        return Breach(access.source, f"program {program} {verb} {access.buffer.name}[{entry}], {remark}")

    def _noted(self, access: Access, position: dict[Symbol, int], remark: str) -> Breach:
        self.breaches[breach := self.breach(access, position, remark)] = None
        return breach

    def outside(self, access: Access) -> Breach | None:
        placed, buffer = self.placed(access), access.buffer
        strays = t.every([placed.mask, t.negation(buffer.position(placed.address)[1])])
        beyond = (t.holds(-1 - placed.address), t.holds(placed.address - buffer.span))
        cases = [t.every([placed.mask, x]) for x in beyond] + ([] if buffer.dense else [strays])
        if (position := next((found for x in cases if (found := find(x)) is not None), None)) is None:
            return None
        # Only an offset that has wrapped round is this far below its tensor.
        wrapped = value_at(placed.address, position) < -(2**30)
        cause = "since its offset overflows int32 and lands " if wrapped else "which is "
        breach = self._noted(access, position, f"{cause}outside that tensor of shape {list(buffer.shape)}")
        nearby = t.every([strays, t.within(placed.address + buffer.start, buffer.room)])
        if access.kind != "load" and buffer.room > buffer.size and find(nearby) is not None:
            raise Unreadable(f"{breach.source}: {breach.text}, and so changes the tensor that it is a view of")
        return breach

    # Stores.

    def _writers(self, access: Access) -> list[Writer]:
        buffer = access.buffer
        if any(n > 1 and not stride for n, stride in zip(buffer.shape, buffer.strides, strict=True)):
            raise Unreadable(f"{access.source}: it writes to {buffer.name}, which is an expanded tensor")
        target, writers = t.variable("address", buffer.span), []
        if not t.is_static(self.placed(access).address):
            return [self._scattering(access, target)]
        try:
            inverses = invert(self._inside(access), target) if buffer.span else []
        except Unreadable as error:
            raise Unreadable(f"{access.source}: {error}") from None
        for inverse in inverses:
            for counter in access.counters if access.kind == "store" else ():
                loose = inverse.carry(t.integer(counter.symbol.ix)).symbols.intersection(inverse.variables)
                if len(inverses) > 1 or loose - {counter.symbol} or loose & inverse.mask.symbols:
                    raise Unroll(counter.source, f"several of its steps write to one entry of {buffer.name}")
                inverse = inverse.substituted({v: t.extent(v) - 1 for v in loose})
            owners = frozenset[Symbol]().union(*(inverse.carry(t.integer(x)).symbols for x in access.programs))
            hit = t.reduce("max", inverse.variables, inverse.mask)
            writers.append(Writer(access, inverse, target, hit, not owners.isdisjoint(inverse.variables)))
        return writers

    def _inside(self, access: Access) -> Access:
        """Without the instances that miss the tensor, among them those whose offsets have wrapped round."""
        placed = self.placed(access)
        wraps = any(monomial and c % 2**32 == 0 for monomial, c in ix.terms_of(placed.address))
        inside = t.within(placed.address, access.buffer.span) if wraps else TRUE
        return dataclasses.replace(placed, mask=t.every([placed.mask, inside]))

    def _scattering(self, access: Access, target: Ix) -> Writer:
        """An atomic through a loaded index. Every instance counts towards an entry, if it lands there."""
        placed, buffer = self.placed(access), access.buffer
        view, position, inside = buffer.gathering(placed.address)
        if access.kind == "store" or find(t.every([placed.mask, t.negation(inside)])) is not None:
            raise Unreadable(
                f"{access.source}: it writes through a loaded index, and may collide or leave {buffer.name}"
            )
        self.notes[_VALID.format(buffer.name, access.source)] = None
        lands = t.every([placed.mask, *map(t.equal, position, view.position(buffer.position(target)[0]))])
        return Writer(access, Inverse(access.variables, 0, lands, lambda term: term), target, TRUE, shared=True)

    def _value(self, writer: Writer) -> Term:
        access, inverse = writer.access, writer.inverse
        assert access.value is not None
        value = inverse.carry(self.resolve(access.value))

        def over(op: str) -> Term:
            return t.reduce(
                op, inverse.variables, t.where(inverse.mask, value, t.identity(op, value.kind)), access.source
            )

        if access.kind != "store":
            return over(access.kind)
        if not value.symbols.isdisjoint(inverse.variables):
            value = simplify(value, given(frozenset(), inverse.mask))
        if value.symbols.isdisjoint(inverse.variables):
            return value
        placed = self.placed(access)
        there = TRUE if inverse.crowded is None else t.equal(placed.address, inverse.crowded)
        position = find(t.every([placed.mask, there])) or {}
        breach = self._noted(access, position, "where other lanes or programs may write other values")
        return t.where(t.compare("eq", over("max"), over("min")), over("max"), _garbage(breach, value, writer.target))

    def _races(self, access: Access) -> list[tuple[Writer, Breach | None]]:
        """The stores that touch what an access does, each with the breach if they are another program's."""
        placed = self.placed(access)
        found: list[tuple[Writer, Breach | None]] = []
        stores = [x for x in self.writes(access.buffer) if x.kind == "store" and x is not access]
        for writer in (w for x in stores for w in self._writers(x)):
            inside = t.within(placed.address, access.buffer.span)
            meets = t.every([placed.mask, inside, writer.at(writer.hit, placed.address)])
            if find(meets) is None:
                continue
            if writer.shared and access.kind == "load":
                raise Unreadable(f"{access.source}: it reads entries of {access.buffer.name} that every program writes")
            for counter in (c for c in access.counters if c in writer.access.counters):
                if self._witness(meets, [counter.symbol.ix], writer, placed.address) is not None:
                    raise Unroll(counter.source, f"a step uses entries of {access.buffer.name} that another writes")
            position = self._witness(meets, access.programs, writer, placed.address)
            if position is None:
                found.append((writer, None))
                continue
            other = tuple(value_at(writer.owner(x, placed.address), position) for x in access.programs)
            remark = f"which program {other} writes at line {writer.access.source.rpartition(':')[2]}"
            found.append((writer, self._noted(access, position, remark)))
        return found

    def _witness(self, meets: Term, variables: Sequence[Ix], writer: Writer, address: Ix) -> dict[Symbol, int] | None:
        """A position at which the writer of an address has other values of some variables."""
        cases = (t.every([meets, x]) for x in _differences(variables, [writer.owner(x, address) for x in variables]))
        return next((position for x in cases if (position := find(x)) is not None), None)

    def written(self, buffer: Buffer, address: Ix) -> Term:
        return t.some(w.at(w.hit, address) for x in self.writes(buffer) for w in self._writers(x))

    def contents(self, buffer: Buffer, position: Sequence[Ix], address: Ix, before: Access | None = None) -> Term:
        """An entry at the end of the launch, or as a load finds it."""
        value = t.node("read", buffer.kind, index=position, attribute=buffer)
        if before is None:
            writers = [w for x in self.writes(buffer) for w in self._writers(x)]
        else:
            writers = [w for w, _ in self._races(before) if w.access.number < before.number]
        for k, writer in enumerate(writers):
            access = writer.access
            new, hit = writer.at(self._value(writer), address), writer.at(writer.hit, address)
            if access.kind != "store":
                value = t.combine(access.kind, value, new, access.source)
                continue
            for earlier in writers[:k]:
                if (breach := self._clash(earlier, writer)) is not None:
                    owners = ([w.owner(x, address) for x in access.programs] for w in (earlier, writer))
                    apart = (
                        TRUE
                        if earlier.access is access or earlier.shared or writer.shared
                        else t.some(_differences(*owners))
                    )
                    differs = t.negation(t.compare("eq", earlier.at(self._value(earlier), address), new))
                    clashes = t.every([earlier.at(earlier.hit, address), apart, differs])
                    new = t.where(clashes, _garbage(breach, new, address), new)
            value = t.where(hit, new, value, access.source)
        return value

    def _clash(self, earlier: Writer, later: Writer) -> Breach | None:
        """The breach, if two stores write one entry in no set order."""
        if earlier.access is not later.access:
            pairs = ((later.access, earlier), (earlier.access, later))
            return next((b for access, other in pairs for w, b in self._races(access) if w is other and b), None)
        if (found := find(t.every([earlier.hit, later.hit]))) is None:
            return None
        address = value_at(later.target, found)
        position = {v: value_at(later.owner(v.ix, address), {}) for v in later.access.variables}
        other = tuple(value_at(earlier.owner(x, address), {}) for x in later.access.programs)
        return self._noted(later.access, position, f"and so does another lane, of program {other}")

    # Loads and carries.

    def _defined(self, term: Term) -> Term:
        if term.op == "finite":
            return loops.finiteness(term)
        if term.op == "carry":
            carry: loops.Carry = term.attribute
            return carry.at(term, self._closed(carry))
        access: Access = term.attribute
        (address, *scope), buffer = term.index, access.buffer
        if not t.is_static(address):
            return self._gathered(access, address)
        position, inside = buffer.position(address)
        value = self.contents(buffer, position, address, access)
        programs = [ix.substitute(x, dict(zip(access.scope, scope, strict=True))) for x in access.programs]
        for writer, breach in self._races(access):
            if breach is not None:
                apart = t.some(_differences(programs, [writer.owner(x, address) for x in access.programs]))
                value = t.where(
                    t.every([writer.at(writer.hit, address), apart]), _garbage(breach, value, address), value
                )
        stray = self.outside(access)
        return value if stray is None else t.where(inside, value, _garbage(stray, value, address))

    def _closed(self, carry: loops.Carry) -> Term:
        if carry in self._open:
            raise Unroll(carry.loop, "it passes a value to itself through memory")
        self._open.add(carry)
        return self.resolve(carry.closed)

    def _gathered(self, access: Access, address: Ix) -> Term:
        """A load through a loaded index, which is taken to be valid."""
        buffer, placed = access.buffer, self.placed(access)
        view, position, inside = buffer.gathering(address)
        known = facts(given(frozenset(), placed.mask))
        for k, (p, n) in enumerate(zip(buffer.gathering(placed.address)[1], view.shape, strict=True)):
            if not t.is_static(p):
                # A mask or a clamp that bounds the index is meant to keep it inside, and is held to that.
                low, high = ix.nonnegative(p + _FAR, known), ix.nonnegative(_FAR - p, known)
                limits = [
                    t.holds(position[k]) if low and high else TRUE,
                    t.holds(n - 1 - position[k]) if high else TRUE,
                ]
                inside = t.every([inside, *limits])
                if not (ix.nonnegative(p, known) and ix.nonnegative(n - 1 - p, known)):
                    self.notes[_VALID.format(buffer.name, access.source)] = None
        value = t.node("gather", buffer.kind, [TRUE], position, view)
        if inside is TRUE:
            return value
        breach = Breach(access.source, f"it reads {buffer.name} through a loaded index, outside that tensor")
        return t.where(inside, value, _garbage(breach, value, 0))


def _garbage(breach: Breach, like: Term, address: Ix) -> Term:
    return t.node("garbage", like.kind, index=[address], attribute=breach)


def _differences(ours: Sequence[Ix], theirs: Sequence[Ix]) -> Iterator[Term]:
    """Conditions of which one holds wherever two positions differ."""
    tests = (t.holds(gap - 1) for a, b in zip(ours, theirs, strict=True) for gap in (a - b, b - a))
    return (x for x in tests if x is not FALSE)
