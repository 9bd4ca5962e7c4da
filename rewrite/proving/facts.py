"""What a proof may take for granted about inputs and weights: the signs that the user states, and finiteness."""

from __future__ import annotations

import difflib
import fnmatch
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.proving.sides import Call, Side
from rules.definedness import infinities_seen
from rules.proof import Fact

Sign = Literal["positive", "nonnegative", "negative", "nonpositive", "nonzero"]
_SIGNS: dict[str, Sign] = {">": "positive", ">=": "nonnegative", "<": "negative", "<=": "nonpositive", "!=": "nonzero"}
_TESTS = dict(zip(_SIGNS.values(), (torch.gt, torch.ge, torch.lt, torch.le, torch.ne), strict=True))
_UNBOUNDED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def facts_of(statements: str | Iterable[str], graphs: Sequence[Hypergraph]) -> tuple[Fact, ...]:
    """Read statements such as "gate.weight >= 0", "*.scale > 0" and "args[0] != 0"."""
    leaves: dict[str, list[Wire]] = {}
    for graph in graphs:
        names = [(f"args[{k}]", w) for k, w in enumerate(graph.inputs)]
        names += zip(graph.meta.get("input_names", ()), graph.inputs, strict=False)
        names += graph.weights.items()
        aliases = graph.meta.get("aliases", {})
        names += [(name, graph.weights[first]) for name, first in aliases.items() if first in graph.weights]
        for name, wire in names:
            leaves.setdefault(str(name), []).append(wire)
    signs: dict[Wire, Sign] = {}
    for statement in [statements] if isinstance(statements, str) else statements:
        parts = re.fullmatch(r"\s*(.+?)\s*(>=|<=|!=|>|<)\s*0(?:\.0*)?\s*", str(statement))
        if parts is None:
            raise RewriteError(
                f'cannot assume {statement!r}: write a name, one of > >= < <= != and 0, as in "scale >= 0"'
            )
        pattern, sign = parts[1], _SIGNS[parts[2]]
        matches = [pattern] if pattern in leaves else [name for name in leaves if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            close = difflib.get_close_matches(pattern, leaves, 3, 0.3) or list(leaves)[:3]
            raise RewriteError(
                f"cannot assume {statement!r}: no input or weight is called that. Try {', '.join(close)}"
            )
        for name in matches:
            for wire in leaves[name]:
                signs[wire] = _both(signs.get(wire, sign), sign, name)
    return tuple(Fact(wire, sign) for wire, sign in signs.items())


def is_broken(fact: Fact, side: Side, call: Call) -> bool:
    """Whether the example's inputs, or the present weights, contradict a fact."""
    given = side.tensors(call).get(fact.wire)
    if given is None or given.is_meta or given.is_complex():
        return False
    return not bool(_TESTS[fact.sign](given, 0).all())


def infinities_of(sides: Sequence[Side], call: Call) -> tuple[tuple[Wire, int], ...]:
    """The leaves that hold an infinity in the example, each with its sign."""
    tensors: list[tuple[Wire, Tensor]] = [pair for side in sides for pair in side.tensors(call).items()]
    floats = [(leaf, x) for leaf, x in tensors if x.dtype in _UNBOUNDED and not x.is_meta]
    return tuple(dict.fromkeys((leaf, sign) for leaf, x in floats for sign in (-1, 1) if (x == sign * math.inf).any()))


def infinities_tested(graphs: Sequence[Hypergraph]) -> tuple[tuple[Wire, int], ...]:
    """The leaves that are compared with an infinity, each with its sign."""
    return tuple(dict.fromkeys(pair for graph in graphs for wire in graph.wires for pair in infinities_seen(wire)))


def _both(a: Sign, b: Sign, name: str) -> Sign:
    strict: Sign
    for strict, weaker in (("positive", {"nonnegative", "nonzero"}), ("negative", {"nonpositive", "nonzero"})):
        if a != b and {a, b} <= {strict, *weaker}:
            return strict
    if a != b:
        raise RewriteError(f"{name} cannot be assumed both {a} and {b}")
    return a
