"""The functions of `triton.language` and libdevice, on symbolic blocks.

Those that Triton itself writes as `jit` functions, such as `tl.softmax`, need no entry: their source is read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import triton.language as tl

from hypergraph.exact import Irrational
from hypergraph.wire import unflatten
from rewrite.lifting import terms as t
from rewrite.lifting.blocks import Block, common_shape, lanes, static
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.program import Program

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Each takes the program, and then Triton's own arguments."""

_LN2 = t.number(Irrational(Fraction(1), ln2=1))


def defines(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass(frozen=True)
class Range:
    start: Any
    stop: Any
    step: Any
    written_out: bool = False


@defines("range")
def loop_range(p: Program, arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Range:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return Range(start, stop, 1 if step is None else step)


@defines("static_range")
def _static_range(p: Program, arg1: Any, arg2: Any = None, step: Any = None) -> Range:
    steps = loop_range(p, *static((arg1, arg2, step)))
    return Range(steps.start, steps.stop, steps.step, written_out=True)


@defines("program_id")
def _program_id(p: Program, axis: Any) -> Block:
    return Block(t.integer(p.ids[static(axis)]), (), tl.int32)


@defines("num_programs")
def _num_programs(p: Program, axis: Any) -> Block:
    return p.block(p.grid[static(axis)])


def _shape(sizes: Sequence[Any]) -> tuple[int, ...]:
    shape: tuple[int, ...] = static(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple) else sizes)
    if any(n < 1 or n & (n - 1) for n in shape):
        raise Unreadable(f"Triton needs the sizes of a block to be powers of two, not {list(shape)}")
    return shape


@defines("arange")
def _arange(p: Program, start: Any, end: Any) -> Block:
    shape = _shape([static(end) - static(start)])
    return Block(t.integer(static(start) + lanes(shape)[0]), shape, tl.int32)


@defines("full")
def _full(p: Program, shape: Any, value: Any, dtype: Any) -> Block:
    if math.prod((x := p.cast(value, dtype)).shape) != 1:
        raise Unreadable("it fills a block with more than one number")
    return x.holding(x.term, _shape(shape))


@defines("constexpr multiple_of max_contiguous max_constancy")
def _hint(p: Program, input: Any, values: Any = None) -> Any:
    return input


@defines("static_print device_print print debug_barrier gdc_wait gdc_launch_dependents")
def _nothing(p: Program, *args: Any, **kwargs: Any) -> None:
    return None


@defines("static_assert")
def _static_assert(p: Program, cond: Any, msg: str = "") -> None:
    if not static(cond):
        raise Unreadable(f"its static assertion fails: {msg}")


@defines("assume device_assert")
def _assume(p: Program, cond: Any, msg: str = "", mask: Any = None) -> None:
    if p.cast(cond, tl.int1).term is not t.TRUE:
        p.notes[f"what the kernel asserts at {p.source} is true"] = None


@defines("to_tensor")
def _to_tensor(p: Program, x: Any) -> Block:
    return p.block(x)


@defines("cast to")
def _cast(p: Program, input: Any, dtype: Any, fp_downcast_rounding: Any = None, bitcast: bool = False) -> Block:
    if bitcast and p.block(input).dtype != dtype:
        raise Unreadable("it reads the bits of a number as another type")
    return p.cast(input, dtype)


@defines("_promote_bfloat16_to_float32")
def _promoted(p: Program, t: Block) -> Block:
    """Some versions of Triton call this in their own scans."""
    return _cast(p, t, tl.float32) if t.dtype == tl.bfloat16 else t


@defines("load atomic_load load_tensor_descriptor")
def _load(p: Program, pointer: Any, mask: Any = None, other: Any = None, **hints: Any) -> Block:
    if isinstance(pointer, Descriptor):
        return p.load(*pointer.window(p, hints.get("offsets", mask)), pointer.padding)
    return p.load(pointer, mask, other)


def _write(kind: str, p: Program, pointer: Any, value: Any = None, mask: Any = None, *_: Any, **hints: Any) -> Block:
    if isinstance(pointer, Descriptor):
        offsets, value = (hints["offsets"], value) if "offsets" in hints else (value, mask)
        pointer, mask = pointer.window(p, offsets)
    return p.store(kind, pointer, hints["val"] if value is None else value, mask)


for _names, _kind in (
    ("store store_tensor_descriptor", "store"),
    ("atomic_add", "sum"),
    ("atomic_max", "max"),
    ("atomic_min", "min"),
):
    defines(_names)(functools.partial(_write, _kind))


@dataclass(frozen=True)
class Descriptor:
    base: Block
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    block_shape: tuple[int, ...]
    padding: float

    @property
    def dtype(self) -> Any:
        return self.base.dtype.element_ty

    def window(self, p: Program, offsets: Sequence[Any]) -> tuple[Block, Block]:
        """The pointers of one block, and which of them lie inside the described shape."""
        address, inside = self.base.term.ix, []
        for lane, *numbers in zip(lanes(self.block_shape), offsets, self.shape, self.strides, strict=True):
            offset, size, stride = (p.block(x).scalar for x in numbers)
            address += (offset + lane) * stride
            inside += [t.holds(offset + lane), t.holds(size - 1 - offset - lane)]
        return self.base.holding(t.integer(address), self.block_shape), Block(
            t.every(inside), self.block_shape, tl.int1
        )


@defines("make_tensor_descriptor")
def describe(p: Program, base: Any, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero") -> Any:
    if base.shape:
        raise Unreadable("a descriptor needs one pointer, and was given a block of them")
    padding = 0 if padding_option == "zero" else math.nan
    return Descriptor(base, tuple(shape), tuple(strides), _shape(block_shape), padding)


# Pointwise functions.


def _binary(op: str, p: Program, x: Any, y: Any, *_: Any, **hints: Any) -> Block:
    return p.binary(op, x, y)


def _function(name: str, p: Program, x: Any) -> Block:
    return p.function(name, x)


for _names, _op in (
    ("add add_rn", "add"),
    ("sub sub_rn", "sub"),
    ("mul mul_rn", "mul"),
    ("fdiv div_rn fast_dividef", "truediv"),
    ("maximum fmax", "maximum"),
    ("minimum fmin", "minimum"),
    ("logical_and", "and_"),
    ("logical_or", "or_"),
):
    defines(_names)(functools.partial(_binary, _op))
for _name in "exp expm1 log log1p sqrt rsqrt sin cos erf tanh sigmoid floor".split():
    defines(f"{_name} fast_{_name}f {_name}_rn")(functools.partial(_function, _name))


@defines("exp2")
def _exp2(p: Program, x: Any) -> Block:
    return p.function("exp", p.binary("mul", Block(_LN2, (), p.real(x).dtype), x))


@defines("log2 fast_log2f")
def _log2(p: Program, x: Any) -> Block:
    return p.binary("truediv", p.function("log", x), Block(_LN2, (), p.real(x).dtype))


@defines("ceil")
def _ceil(p: Program, x: Any) -> Block:
    return p.unary("neg", p.function("floor", p.unary("neg", x)))


@defines("rint nearbyint")
def _rint(p: Program, x: Any) -> Block:
    return p.function("round", x)


@defines("pow fast_powf")
def _pow(p: Program, x: Any, y: Any) -> Block:
    return p.function("pow", x, y)


@defines("abs")
def _abs(p: Program, x: Any) -> Block:
    x = p.block(x)
    return p.function("abs", x) if x.term.kind == "float" else p.binary("maximum", x, p.unary("neg", x))


@defines("fma fma_rn")
def _fma(p: Program, x: Any, y: Any, z: Any) -> Block:
    return p.binary("add", p.binary("mul", x, y), z)


@defines("clamp")
def _clamp(p: Program, x: Any, min: Any, max: Any, propagate_nan: Any = None) -> Block:
    return p.binary("minimum", p.binary("maximum", x, min), max)


@defines("where")
def _where(p: Program, condition: Any, x: Any, y: Any) -> Block:
    return p.where(condition, x, y)


# Shapes.


def axis_of(x: Block, axis: Any) -> int:
    if not -len(x.shape) <= static(axis) < len(x.shape):
        raise Unreadable(f"a block of shape {list(x.shape)} has no axis {static(axis)}")
    return int(static(axis) % len(x.shape))


def put(items: Sequence[Any], k: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:k], *new, *items[k + 1 :])


@defines("expand_dims unsqueeze")
def expand_dims(p: Program, input: Any, axis: Any) -> Block:
    x, listed = p.block(input), static(axis if isinstance(axis, tuple) else (axis,))
    rank = len(x.shape) + len(listed)
    new, sizes = {k % rank for k in listed}, iter(x.shape)
    shape = [1 if k in new else next(sizes) for k in range(rank)]
    return x.reindex(shape, lambda *point: [i for k, i in enumerate(point) if k not in new])


@defines("broadcast_to")
def _broadcast_to(p: Program, input: Any, *sizes: Any, shape: Any = None) -> Block:
    x = p.block(input)
    return x.holding(x.term, common_shape(x, x.holding(x.term, _shape(shape or sizes))))


@defines("broadcast")
def _broadcast(p: Program, input: Any, other: Any) -> tuple[Block, ...]:
    blocks = p.block(input), p.block(other)
    return tuple(x.holding(x.term, common_shape(*blocks)) for x in blocks)


@defines("reshape")
def _reshape(p: Program, input: Block, *sizes: Any, shape: Any = None, can_reorder: bool = False) -> Block:
    new = _shape(shape or sizes)
    if can_reorder or math.prod(new) != math.prod(input.shape):
        raise Unreadable("its reshape changes the number of entries, or leaves their order to the compiler")
    flat = sum((lane * math.prod(new[k + 1 :]) for k, lane in enumerate(lanes(new))), 0)
    return input.holding(input.at(unflatten(flat, input.shape)), new)


@defines("trans permute")
def permute(p: Program, input: Block, *dims: Any) -> Block:
    rank = len(input.shape)
    listed = static(dims[0] if len(dims) == 1 and isinstance(dims[0], tuple) else dims)
    order = [k % rank for k in listed] or [*range(rank - 2), rank - 1, rank - 2]
    return input.reindex([input.shape[k] for k in order], lambda *point: [point[order.index(k)] for k in range(rank)])


@defines("flip")
def _flip(p: Program, x: Block, dim: Any = None) -> Block:
    k = axis_of(x, -1 if dim is None else dim)
    return x.reindex(x.shape, lambda *point: put(point, k, x.shape[k] - 1 - point[k]))


@defines("split")
def _split(p: Program, a: Block) -> tuple[Block, ...]:
    if a.shape[-1] != 2:
        raise Unreadable("split needs a last axis of size 2")
    return tuple(a.holding(a.at([*lanes(a.shape[:-1]), k]), a.shape[:-1]) for k in (0, 1))


@defines("join")
def _join(p: Program, a: Any, b: Any) -> Block:
    return p.where(p.binary("eq", _arange(p, 0, 2), 0), expand_dims(p, a, -1), expand_dims(p, b, -1))


@defines("gather")
def _gather(p: Program, src: Block, index: Block, axis: Any) -> Block:
    k, position = axis_of(src, axis), index.exact.ix
    if t.within(position, src.shape[k]) is not t.TRUE:
        raise Unreadable("it gathers from a block at positions that are not known to lie inside it")
    return src.reindex(index.shape, lambda *point: put(point, k, position))
