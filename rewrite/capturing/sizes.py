"""torch's symbolic numbers, as index expressions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hypergraph import index
from hypergraph.errors import RewriteError
from hypergraph.index import Ix, nonnegative
from hypergraph.ops import Type
from rewrite.capturing import private

_TRIALS = (0, 1, 2, 3, 5, 62, 1021)


class SizeError(RewriteError):
    """A size that is not an index expression."""


class Range(NamedTuple):
    name: str
    low: int
    high: int | None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Sizes:
    """Translates the sizes of one exported program. `symbols` maps each of its sympy symbols to ours."""

    def __init__(self, symbols: Mapping[Any, Ix]) -> None:
        self.symbols: dict[Any, Ix] = dict(symbols)

    def type_of(self, tensor: torch.Tensor) -> Type:
        return Type(tuple(self.of(n) for n in tensor.shape), dtype_name(tensor.dtype))

    def of(self, size: int | torch.SymInt) -> Ix:
        return size if isinstance(size, int) else self.expression(private.expression(size))

    def expression(self, x: Any) -> Ix:
        if x.is_Integer:
            return int(x)
        if x.is_Symbol:
            if x not in self.symbols:
                raise SizeError(
                    "a size depends on the values in a tensor. Keep sizes fixed: mask the entries that do not count."
                )
            return self.symbols[x]
        kind = type(x).__name__
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt") and type(x.args[0]).__name__ == "IntTrueDiv":
            top, bottom = map(self.expression, x.args[0].args)
            if nonnegative(bottom - 1) and (kind != "TruncToInt" or nonnegative(top)):
                return (top + bottom - 1 if kind == "CeilToInt" else top) // bottom
        parts = [self.expression(part) for part in x.args] if x.is_integer else []
        match kind, parts:
            case "Add", [_, *_]:
                return sum(parts, 0)
            case "Mul", [_, *_]:
                return index.product(parts)
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return index.product([base] * power)
            case "FloorDiv" | "CleanDiv", [top, bottom] if nonnegative(bottom - 1):
                return top // bottom
            case "Mod" | "PythonMod", [top, bottom] if nonnegative(bottom - 1):
                return top % bottom
            case "Max" | "Min", _:
                sign = 1 if kind == "Max" else -1
                for part in parts:
                    if all(nonnegative(sign * (part - other)) for other in parts):
                        return part
        raise SizeError(
            f"the size {self._named(x)} is not a sum, product or quotient of sizes. "
            "Narrow the ranges in dynamic_shapes until it is one, or fix that axis."
        )

    def require(self, condition: Any, proved: bool = False) -> str | None:
        """Refuse a condition that fails at sizes in range. Unless it must be `proved`, a doubt gives an assumption."""
        if not condition.free_symbols <= self.symbols.keys() or self.certain(condition):
            return None
        free = sorted(condition.free_symbols, key=str)
        ranges = [index.interval(self.symbols[s]) for s in free]
        named = {abs(int(x)) + k for x in condition.atoms() if x.is_Integer for k in (-1, 0, 1)}
        trials = [
            sorted({int(min(max(low, n), high)) for n in (*named, *(max(low, 2) + k for k in _TRIALS))})
            for low, high in ranges
        ]
        points = (dict(zip(free, point, strict=True)) for point in itertools.islice(itertools.product(*trials), 400))
        if (fails := not all(map(condition.subs, points))) or proved:
            raise SizeError(
                f"the model was traced on condition that {self._named(condition)}, which "
                f"{'fails' if fails else 'may fail'} for some sizes in range. "
                "State it in dynamic_shapes (a range, or a multiple such as 4 * Dim('n')), or fix that axis."
            )
        return f"the sizes satisfy {self._named(condition)}"

    def _named(self, x: Any) -> str:
        return str(x.xreplace({s: type(s)(str(ours), integer=True) for s, ours in self.symbols.items()}))

    def certain(self, x: Any) -> bool:
        """Whether a sympy condition holds at all sizes in range."""
        kind = type(x).__name__
        if kind in ("And", "Or"):
            return (all if kind == "And" else any)(self.certain(part) for part in x.args)
        if not x.is_Relational:
            return kind == "BooleanTrue"
        try:
            gap = self.expression(x.lhs) - self.expression(x.rhs)
        except SizeError:
            return False
        tests = {
            ">=": [gap],
            ">": [gap - 1],
            "<=": [-gap],
            "<": [-gap - 1],
            "==": [gap, -gap],
            "!=": [gap - 1, -gap - 1],
        }
        return (any if x.rel_op == "!=" else all)(nonnegative(test) for test in tests[x.rel_op])


def read_symbols(
    inputs: list[Any], ranges: Mapping[Any, Any], names: Mapping[tuple[int, int], str]
) -> dict[Any, Range]:
    """Each free size of the inputs, named by the user or else after the first axis that has it."""
    found: dict[Any, Range] = {}
    for number, tensor in enumerate(inputs):
        for k, extent in enumerate(tensor.shape):
            free = set() if isinstance(extent, int) else private.expression(extent).free_symbols - found.keys()
            for s in sorted(free, key=str):
                known = ranges.get(s) or private.shape_environment(extent).var_to_range[s]
                name = names.get((number, k), f"n{number}_{k}")
                while any(other.name == name for other in found.values()):
                    name += "_"
                # A lower bound of 2 that the user did not ask for is only torch's habit.
                low = 1 if known.lower <= (1 if (number, k) in names else 2) else int(known.lower)
                found[s] = Range(name, low, int(known.upper) if math.isfinite(float(known.upper)) else None)
    return found
