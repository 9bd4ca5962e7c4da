"""Which uses of the laws are worth trying. Leaving a use out can cost speed, and never correctness."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from hypergraph import ops
from hypergraph.index import product
from hypergraph.passes.axes import axes_of, inlined, used
from hypergraph.wire import Array
from rules.declare import Derived, Match, Rule
from rules.laws import RULES, algebra, associativity, bifunctoriality, library, sliding, upsampling
from rules.laws.associativity import Grouping

_LONG = 128
"""Along a shorter concatenation, such as a rotary embedding's, two calls cost more than the copy that they save."""
_REWRITES: dict[Rule, Callable[[Match], Iterable[Array | Derived]]] = {}


def _only_if(rule: Rule) -> Callable[[Callable[[Match], bool]], None]:
    def register(is_worth: Callable[[Match], bool]) -> None:
        _REWRITES[rule] = lambda m: rule.rewrite(m) if is_worth(m) else ()

    return register


def _cheapest(m: Match, groupings: list[Grouping]) -> Iterator[Grouping]:
    """Moving a factor about is tried only if it saves work. Reordering sums may also open the way to more."""
    context = m.context

    def is_frozen(grouping: Grouping) -> bool:
        return context.freeze and all(context.is_fixed(x.wire) for x in grouping.first)

    def work(grouping: Grouping) -> int:
        first, rest, summed = grouping
        shape = first[0].shape
        early = 0 if is_frozen(grouping) else context.count(shape[k] for k in used(*first)) * max(1, len(first) - 1)
        return early + context.count(n for k, n in enumerate(shape) if k not in summed) * max(1, len(rest))

    before = sum(context.count(w.operands[0].shape) * max(1, len(w.operands) - 1) for w in (m.root, m.read.wire))
    both_sum = bool(m.root.targets and m.read.wire.targets)
    for grouping in sorted(groupings, key=work)[:2]:
        opens_the_way = both_sum or any(isinstance(x.wire.op, ops.Scatter) for x in grouping.rest)
        if work(grouping) < (1.5 if opens_the_way else 1) * before or is_frozen(grouping):
            yield grouping


_REWRITES[associativity.contraction_order] = lambda m: associativity.regrouped(m, _cheapest)


@_only_if(associativity.regroup_sum)
def _pairs_small_terms_or_sums(m: Match) -> bool:
    assert m.found is not None
    inner, last = (m.root.operands[slot] for slot in m.slots)
    pair = [inlined(inner)[m.found.operands[0].slots[1]], last]
    are_sums = all(x.wire.op == ops.Contract() and x.wire.targets for x in pair)
    return are_sums or len(used(*pair)) < len(used(inner, last))


@_only_if(algebra.distribute)
def _opens_the_way(m: Match) -> bool:
    """A square gains nothing, nor does a bias that would be added to a far larger array, such as attention's scores."""
    context, addition = m.context, m.read.wire
    if addition in [x.wire for x in m.others]:
        return False
    entries = context.count(addition.shape)
    has_bias = any(context.count(x.wire.shape) < entries for x in addition.operands)
    is_frozen = context.freeze and all(context.is_fixed(x.wire) for x in m.others)
    return is_frozen or not has_bias or context.count(m.root.shape) <= 2 * entries


@_only_if(algebra.scale_shift)
def _can_be_done_ahead(m: Match) -> bool:
    return m.context.freeze and not m.context.is_fixed(m.root)


@_only_if(bifunctoriality.split_parallel)
def _splits_activations(m: Match) -> bool:
    return not m.context.is_fixed(m.read.wire)


@_only_if(bifunctoriality.split_pointwise)
def _splits_a_few_long_parts(m: Match) -> bool:
    whole = m.read.wire
    return len(whole.operands) <= 3 and m.context.value(whole.shape[-1]) > _LONG and not m.context.is_fixed(whole)


@_only_if(sliding.slide_slice)
def _reads_fewer_positions(m: Match) -> bool:
    x, rank = m.read, m.read.wire.batch_rank
    return m.context.count(x.shape[k] for k in axes_of(x.index[:rank], x.shape)) < m.context.count(x.wire.shape[:rank])


@_only_if(sliding.slide_window)
def _reads_entries_again(m: Match) -> bool:
    (x,) = m.root.operands
    return m.context.count(x.shape) > m.context.count(x.wire.shape)


@_only_if(sliding.slide_gather)
def _picks_few(m: Match) -> bool:
    return m.context.count(m.root.shape) < m.context.count(m.read.wire.shape)


@_only_if(sliding.gather_late)
def _picks_more_rows_than_there_are(m: Match) -> bool:
    source, *indices = inlined(m.read)
    return m.context.count(source.shape[k] for k in used(*indices)) > m.context.value(source.shape[-1])


@_only_if(upsampling.split_channels)
def _has_an_upsampled_part(m: Match) -> bool:
    return any(upsampling.repeats(part, part.rank - 1) > 1 for part in upsampling.channel_parts(m))


@_only_if(library.spell_out)
def _needs_no_library(m: Match) -> bool:
    """Of the convolutions, only one with a window of one is as fast written out."""
    return m.root.op.label != "convolution" or product(m.root.operands[1].shape[m.root.batch_rank + 2 :]) == 1


TACTICS: tuple[Rule, ...] = tuple(
    dataclasses.replace(rule, rewrite=_REWRITES.get(rule, rule.rewrite)) for rule in RULES
)
"""The laws, each limited to where it may pay."""
