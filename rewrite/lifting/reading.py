"""Running a kernel's source once, on symbolic blocks. Both arms of a branch run, and a loop's body runs once."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from rewrite.lifting import loops, reductions, sources  # noqa: F401  (`reductions` adds to FUNCTIONS)
from rewrite.lifting import terms as t
from rewrite.lifting.blocks import Block, lanes, static
from rewrite.lifting.errors import Unreadable, Unroll
from rewrite.lifting.language import FUNCTIONS, Descriptor, Range, expand_dims, permute
from rewrite.lifting.layouts import Counter
from rewrite.lifting.program import Program
from rewrite.lifting.simplifying import find, simplify
from rewrite.lifting.terms import FALSE, TRUE, Term

MOST_STEPS = 256
"""The longest loop that is written out."""

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_",
    ast.BitXor: "xor", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Is: "is_", ast.IsNot: "is_not", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not",
}  # fmt: skip
_PURE = (isinstance, int, float, bool, tuple, list, abs)


class Located(Unreadable):
    """Its message already starts with the kernel's line."""


@dataclass
class Frame:
    """One call of a `jit` function. `returns` holds each result, with the condition under which it is given."""

    file: str | None
    surroundings: Mapping[str, Any]
    names: dict[str, Any]
    returns: list[tuple[Term, Any]] = field(default_factory=list)


class Reader:
    """`written_out` holds the lines of the loops that have no closed form."""

    def __init__(self, program: Program, written_out: Collection[str]) -> None:
        self.p, self.written_out = program, written_out
        self.frame = Frame(None, {}, {})

    def call(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(kernel.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        # What happens inside Triton's own functions is put down to the line that calls them.
        file = None if sources.is_library(kernel) else kernel.fn.__code__.co_filename
        outer, path, source = self.frame, self.p.path, self.p.source
        self.frame = Frame(file, sources.surroundings(kernel.fn), {k: plain(x) for k, x in bound.arguments.items()})
        self.run(sources.definition(kernel).body)
        returns = self.frame.returns
        self.frame, self.p.path, self.p.source = outer, path, source
        result = returns[-1][1] if returns else None
        for condition, value in reversed(returns[:-1]):
            result = self._merged(condition, value, result)
        return result

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.p.path is FALSE:
                return
            try:
                self._at(statement)
                self._statement(statement)
            except Located:
                raise
            except (Unreadable, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
                reason = str(error) if isinstance(error, Unreadable) else f"{type(error).__name__}: {error}"
                raise Located(f"{self.p.source}: {reason}") from error

    def _at(self, node: ast.stmt) -> None:
        if self.frame.file:
            self.p.source = f"{self.frame.file}:{node.lineno}"

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                result = self.value(value)
                self.frame.names[name] = result if "constexpr" in ast.unparse(annotation) else self._held(result)
            case ast.AugAssign(target=target, op=op, value=value):
                self._assign(target, self._operate(op, self.value(target), self.value(value)))
            case ast.Expr(value=value):
                self.value(value)
            case ast.Return(value=value):
                self.frame.returns.append((self.p.path, value and self.value(value)))
                self.p.path = FALSE
            case ast.If(test=test, body=body, orelse=otherwise):
                self._branch(self._truth(self.value(test)), lambda: self.run(body), lambda: self.run(otherwise))
            case ast.For(target=ast.Name(id=name), orelse=[]):
                self._for(name, node)
            case ast.While(orelse=[]):
                self._while(node)
            case ast.Assert(test=test):
                FUNCTIONS["device_assert"](self.p, self.value(test))
            case ast.Pass():
                pass
            case _:
                raise Unreadable(f"the statement `{ast.unparse(node).splitlines()[0]}` is not read")

    def _held(self, value: Any) -> Any:
        """A number that is assigned to a variable becomes a block, and from then on divides as in C."""
        return self.p.block(value) if isinstance(value, int | float) else value

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.names[target.id] = self._held(value)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, x in zip(target.elts, value, strict=True):
                self._assign(part, x)
        else:
            raise Unreadable(f"the assignment to `{ast.unparse(target)}` is not read")

    # Branches and loops.

    def _truth(self, value: Any) -> Term:
        if not isinstance(value, Block):
            return TRUE if value else FALSE
        if math.prod(value.shape) != 1:
            raise Unreadable("it branches on a whole block")
        return TRUE if value.buffer else self.p.cast(value, tl.int1).term

    def _branch(self, condition: Term, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if condition.op == "constant":
            return yes() if condition is TRUE else no()
        names, path, source = self.frame.names, self.p.path, self.p.source
        arms, returned = [], False
        for case, arm in ((condition, yes), (t.negation(condition), no)):
            self.frame.names = dict(names)
            self.p.path = entered = t.every([path, case])
            arms.append((arm(), self.frame.names, self.p.path))
            returned |= self.p.path is not entered
        (a, first, first_path), (b, second, second_path) = arms
        self.p.path, self.p.source = t.some([first_path, second_path]) if returned else path, source
        if FALSE in (first_path, second_path):
            self.frame.names = second if first_path is FALSE else first
        else:
            self.frame.names = {k: self._merged(condition, x, second[k]) for k, x in first.items() if k in second}
        return self._merged(condition, a, b)

    def _merged(self, condition: Term, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if isinstance(a, tuple) and isinstance(b, tuple):
            return tuple(self._merged(condition, x, y) for x, y in zip(a, b, strict=True))
        if (
            isinstance(a, Block)
            and isinstance(b, Block)
            and (a.shape, a.dtype, a.buffer) == (b.shape, b.dtype, b.buffer)
        ):
            for masked, bare, skipped in ((a, b, t.negation(condition)), (b, a, condition)):
                if self._masks_nothing(masked.term, bare.term, skipped):
                    return masked
        if isinstance(a, Block | int | float) and isinstance(b, Block | int | float):
            return self.p.where(Block(condition, (), tl.int1), a, b)
        if type(a) is type(b) and not isinstance(a, Descriptor) and a == b:
            return a
        raise Unreadable("the two arms of a branch give values that cannot be joined")

    def _masks_nothing(self, masked: Term, bare: Term, case: Term) -> bool:
        """Whether a mask would change nothing in some case. Kernels apply one only to the tiles that need it."""
        if masked.op != "where" or masked.args[1] is not bare or not (case.static and masked.args[0].static):
            return False
        return find(t.every([self.p.path, case, t.negation(masked.args[0])])) is None

    def _while(self, node: ast.While) -> None:
        source = self.p.source
        for _ in range(MOST_STEPS):
            condition = self._truth(self.value(node.test))
            if not condition.static:
                raise Unreadable("its while loop ends on a value that was loaded")
            if simplify(t.every([self.p.path, condition])) is FALSE:
                self.p.notes[f"the loop at {source} is unrolled at the example's sizes: it is a while loop"] = None
                return
            self._branch(condition, lambda: self.run(node.body), lambda: None)
            self._at(node)
        raise Unreadable(f"its while loop does not end in {MOST_STEPS} steps")

    def _for(self, name: str, node: ast.For) -> None:
        steps = self.value(node.iter)
        if isinstance(steps, Range) and steps.written_out:
            steps = tuple(range(steps.start, steps.stop, steps.step))
        if isinstance(steps, tuple):
            for value in steps:
                self.frame.names[name] = value
                self.run(node.body)
            return
        first, last = self.p.promoted(self.p.block(steps.start), self.p.block(steps.stop))
        start, stop, step = first.scalar, last.scalar, static(steps.step)
        most = loops.most_trips(start, stop, step)
        if most == math.inf:
            if self.p.counters and "carry" in first.exact.ops | last.exact.ops:
                raise Unroll(self.p.counters[-1].source, "it carries a bound of the loop inside it")
            raise Unreadable("its loop runs for a number of steps that was loaded")

        def taken(number: Any) -> Term:
            counter = start + step * number
            return t.holds(stop - 1 - counter if step > 0 else counter - 1 - stop)

        def body(number: Any) -> None:
            self.frame.names[name] = Block(t.integer(start + step * number), (), first.dtype)
            self.run(node.body)

        if most > 1 and self.p.source not in self.written_out:
            count = t.extreme("maximum", t.integer(loops.trips(start, stop, step)), t.integer(0)).ix
            (counter,) = t.variables_of([t.variable(self.p.name("step"), int(most))])
            self._closed_loop(node, loops.Steps(counter, count, taken), body)
        elif most > MOST_STEPS:
            raise Unreadable(f"its loop has no closed form, and its {most} steps are too many to write out")
        else:
            for number in range(int(most)):
                self._branch(taken(number), functools.partial(body, number), lambda: None)
        self.frame.names.pop(name, None)

    def _closed_loop(self, node: ast.For, steps: loops.Steps, body: Callable[[Any], None]) -> None:
        p, before = self.p, self.frame.names
        source, path, counters = p.source, p.path, p.counters
        targets = (x for part in node.body for x in ast.walk(part) if isinstance(x, ast.Name))
        changed = sorted({x.id for x in targets if isinstance(x.ctx, ast.Store)} & before.keys())
        blocks = {name: self._held(before[name]) for name in changed}
        if not all(isinstance(x, Block) for x in blocks.values()) or any(
            isinstance(x, ast.Return) for x in ast.walk(node)
        ):
            raise Unroll(source, "it returns, or carries something other than a block")
        p.counters = (*counters, Counter(steps.counter, source))
        p.path = t.every([path, steps.taken(steps.counter.ix)])
        scope = (*t.variables_of(p.ids), *(c.symbol for c in p.counters))
        carries = {
            name: loops.Carry(p.name(name), (*scope, *t.variables_of(lanes(x.shape))), x.term, source)
            for name, x in blocks.items()
        }
        self.frame.names = before | {name: x.holding(carries[name].stand_in) for name, x in blocks.items()}
        body(steps.counter.ix)
        for name, x in blocks.items():
            y = self.frame.names.get(name)
            if not isinstance(y, Block) or (y.shape, y.term.kind, y.buffer) != (x.shape, x.term.kind, x.buffer):
                raise Unroll(source, f"{name} changes its type")
            carries[name].following = y.term
        p.source, p.path, p.counters = source, path, counters
        results = loops.close(list(carries.values()), steps, source)
        self.frame.names = before | {name: x.holding(y) for (name, x), y in zip(blocks.items(), results, strict=True)}

    # Expressions.

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._lookup(name)
            case ast.Attribute(value=owner, attr=name):
                return self._attribute(self.value(owner), name)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return self._values(parts)
            case ast.Call() if (series := sources.series(node)) and self._lookup("tl") is tl:
                self.p.notes[
                    f"the series that generated code takes for {series[0]} near zero is read as {series[0]}"
                ] = None
                return self.p.function(series[0], self.value(series[1]))
            case ast.Call(func=function, args=args, keywords=keywords):
                kwargs = {k.arg: self.value(k.value) for k in keywords}
                return self._apply(self.value(function), self._values(args), kwargs)
            case ast.BinOp(left=left, op=op, right=right):
                return self._operate(op, self.value(left), self.value(right))
            case ast.UnaryOp(op=op, operand=operand):
                x, name = self.value(operand), _OPERATORS[type(op)]
                return self.p.unary(name, x) if isinstance(x, Block) else getattr(operator, f"__{name}__")(x)
            case ast.Compare(left=left, ops=ops, comparators=rest):
                xs = self._values([left, *rest])
                tests = [self._operate(op, a, b) for op, a, b in zip(ops, xs, xs[1:], strict=False)]
                return functools.reduce(lambda a, b: self._operate(ast.BitAnd(), a, b), tests)
            case ast.BoolOp():
                return self._logic(node)
            case ast.IfExp(test=test, body=yes, orelse=no):
                return self._branch(self._truth(self.value(test)), lambda: self.value(yes), lambda: self.value(no))
            case ast.Subscript(value=owner, slice=index):
                return self._subscript(self.value(owner), self.value(index))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(x and static(self.value(x)) for x in (lower, upper, step)))
            case ast.JoinedStr():
                return ast.unparse(node)
        raise Unreadable(f"the expression `{ast.unparse(node)}` is not read")

    def _values(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        groups = (self.value(x.value) if isinstance(x, ast.Starred) else [self.value(x)] for x in nodes)
        return tuple(x for group in groups for x in group)

    def _lookup(self, name: str) -> Any:
        if name in self.frame.names:
            return self.frame.names[name]
        if name in self.frame.surroundings:
            found = self.frame.surroundings[name]
            own = getattr(found.fn if isinstance(found, sources.JIT) else found, "__name__", None)
            if own in FUNCTIONS and sources.is_library(found):
                return self._library(own, getattr(found, "fn", found).__module__)
            return plain(found)
        if name in ("range", "print"):
            return self._builtin(name)
        if name in ("min", "max"):
            return Builtin(functools.partial(self._extreme, name))
        if not hasattr(builtins, name):
            raise Unreadable(f"{name} is not defined here")
        return getattr(builtins, name)

    def _extreme(self, name: str, *operands: Any) -> Any:
        if any(isinstance(x, Block) for x in operands):
            return functools.reduce(functools.partial(self.p.binary, f"{name}imum"), operands)
        return getattr(builtins, name)(*operands)

    def _library(self, name: Any, module: str) -> Builtin:
        """libdevice has a `max` and a `min` of two operands."""
        return self._builtin(f"{name}imum" if name in ("max", "min") and "libdevice" in module else name)

    def _builtin(self, name: Any, *first: Any) -> Builtin:
        return Builtin(functools.partial(FUNCTIONS[name], self.p, *first))

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Block | Descriptor) and name in FUNCTIONS:
            return self._builtin(name, owner)
        if isinstance(owner, Block):
            match name:
                case "dtype" | "shape":
                    return getattr(owner, name)
                case "type":
                    return tl.block_type(owner.dtype, list(owner.shape)) if owner.shape else owner.dtype
                case "numel":
                    return math.prod(owner.shape)
                case "T":
                    return permute(self.p, owner)
            return Builtin(lambda *args, **kwargs: self._apply(getattr(tl, name), (owner, *args), kwargs))
        if inspect.ismodule(owner) and sources.is_library(owner) and name in FUNCTIONS and hasattr(owner, name):
            return self._library(name, owner.__name__)
        if name == "value" and not hasattr(owner, name):
            return owner  # It was a `tl.constexpr`, which `plain` has taken off.
        return plain(getattr(owner, name))

    def _apply(self, function: Any, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> Any:
        if isinstance(function, sources.JIT):
            return self.call(function, *args, **kwargs)
        if isinstance(function, Builtin):
            args = [self._callable(x) for x in args]
            return function.call(*args, **{key: self._callable(x) for key, x in kwargs.items()})
        name = getattr(function, "__name__", str(function))
        of_types = isinstance(getattr(function, "__self__", None), tl.dtype)
        if function is len:
            return len(args[0])
        if function in (*_PURE, *vars(math).values()) or of_types or type(function).__name__ == "ConstexprFunction":
            return plain(function(*static(args), **{key: static(x) for key, x in kwargs.items()}))
        raise Unreadable(f"{name} is not read")

    def _callable(self, x: Any) -> Any:
        return functools.partial(self.call, x) if isinstance(x, sources.JIT) else x

    def _operate(self, op: ast.AST, a: Any, b: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            return (static(a) in static(b)) == isinstance(op, ast.In)
        name = _OPERATORS[type(op)]
        if name in ("eq", "ne") and (a is None or b is None):
            return (a is b) == (name == "eq")
        if name.startswith("is_") or not (isinstance(a, Block) or isinstance(b, Block)):
            return getattr(operator, name)(a, b)
        return self.p.binary(name, a, b)

    def _logic(self, node: ast.BoolOp) -> Any:
        """Constants cut it short, as in Python. Blocks are all worked out, and joined entry by entry."""
        conjunction, value = isinstance(node.op, ast.And), None
        blocks: list[Any] = []
        for part in node.values:
            if isinstance(value := self.value(part), Block):
                blocks.append(self.p.cast(value, tl.int1))
            elif bool(value) != conjunction:
                return value
        return functools.reduce(functools.partial(self.p.binary, "and_" if conjunction else "or_"), blocks or [value])

    def _subscript(self, owner: Any, index: Any) -> Any:
        if not isinstance(owner, Block):
            return plain(owner[static(index)])
        parts = index if isinstance(index, tuple) else (index,)
        if any(x is not None and not (isinstance(x, slice) and x == slice(None)) for x in parts):
            raise Unreadable("a block can be indexed only with `None` and `:`")
        for k, part in enumerate(parts):
            owner = expand_dims(self.p, owner, min(k, len(owner.shape))) if part is None else owner
        return owner


@dataclasses.dataclass(frozen=True)
class Builtin:
    call: Callable[..., Any]


def plain(value: Any) -> Any:
    """A constant without Triton's wrappers."""
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    return tuple(map(plain, value)) if isinstance(value, tuple | list | tl.tuple) else value
