"""The table of operators, and what the function for one of them is given."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch

from hypergraph import build as b
from hypergraph.dtypes import is_float
from hypergraph.exact import Exact
from hypergraph.graph import Origin
from hypergraph.index import Index, Shape
from hypergraph.ops import Type
from hypergraph.wire import Array
from rewrite.capturing import private
from rewrite.capturing.positional import convert
from rewrite.capturing.private import OpOverload
from rewrite.capturing.sizes import Sizes

Function = TypeVar("Function", bound=Callable[..., Any])
Extension = Literal["linear", "bilinear", "native"]
"""How an operator extends from real arrays to complex ones. A "native" handler takes and gives both."""

_PLACEMENT = frozenset(
    "dtype layout device pin_memory memory_format non_blocking copy implicit cudnn_enable cudnn_enabled".split()
)
"""Arguments of any operator that affect no value, beyond the datatype of the result."""


class Unsupported(Exception):
    """These arguments are not understood, so the call is decomposed or stays opaque."""


class Context(Protocol):
    sizes: Sizes

    def exact(self, value: float, single: bool = False) -> Exact: ...
    def note(self, assumption: str) -> None: ...
    def draw(self, kind: Type, name: str, **params: Any) -> Array: ...
    def empty(self, kind: Type) -> Array: ...
    def attribute(self, value: Any, origin: Origin) -> None: ...
    def detach(self, x: Array) -> Array: ...
    def selected(self, mask: Array) -> Array: ...


@dataclass(frozen=True)
class Call:
    """`types` are those of the results, as torch found them. `examples` has a fake tensor for each array argument."""

    context: Context
    op: OpOverload
    types: Sequence[Type]
    examples: Mapping[str, Any]
    write: Callable[[str, Array], None]
    """Gives the named argument a new value."""

    @property
    def name(self) -> str:
        name = functional(self.op) or operator_name(self.op)
        return name.removesuffix("_copy") if torch.Tag.view_copy in self.op.tags else name

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    @property
    def dtype(self) -> str:
        return self.types[0].dtype

    def array(self, x: Any, dtype: str | None = None) -> Array:
        """A tensor or a number, in `dtype` or else in that of the result."""
        dtype = dtype or self.dtype
        if isinstance(x, Index):
            x = b.position((), x)
        if isinstance(x, Array):
            return convert(x, dtype)
        require(isinstance(x, int | float))
        if is_float(dtype):
            return b.constant(self.exact(x), dtype)
        if dtype == "bool":
            return b.constant(int(bool(x)), dtype)
        limits = torch.iinfo(getattr(torch, dtype))
        require(limits.min <= x <= limits.max)
        return b.constant(int(x), dtype)

    def exact(self, x: Any) -> Any:
        require(isinstance(x, int | float))
        return self.context.exact(float(x))


class Handler:
    """A function of a `Call` and of an operator's arguments. No argument can go unnoticed.

    The function must read each of its parameters, and a call with an argument that it neither takes nor `ignores` is
    not understood. A keyword-only parameter takes the argument of its name, and the others take the rest in order.
    """

    def __init__(self, function: Callable[..., Any], complex: Extension | None = None, ignores: str = "") -> None:
        self.function, self.complex = function, complex
        self._ignored = _PLACEMENT | set(ignores.split())
        self._signature = inspect.signature(function)
        _, *parameters = self._signature.parameters.values()
        self._named = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}
        for p in parameters:
            if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or not _reads(function, p.name):
                raise TypeError(f"{function.__name__} must name and read each parameter, and does not read {p}")

    def __call__(self, call: Call, values: Mapping[str, Any]) -> Any:
        args, kwargs = [], {}
        for a in private.schema(call.op).arguments:
            if a.name in self._ignored:
                continue
            if not a.kwarg_only and a.name not in self._named:
                args.append(values[a.name])
            elif values[a.name] is not None:
                kwargs[a.name] = values[a.name]
        try:
            self._signature.bind(call, *args, **kwargs)
        except TypeError:
            raise Unsupported from None
        return self.function(call, *args, **kwargs)


def _reads(function: Callable[..., Any], name: str) -> bool:
    loads = (step.argval for step in dis.get_instructions(function) if "LOAD_FAST" in step.opname)
    # From Python 3.13, one instruction may load two names.
    is_loaded = any(name in (names if isinstance(names, tuple) else (names,)) for names in loads)
    return is_loaded or name in function.__code__.co_cellvars


HANDLERS: dict[str, Handler] = {}


def handles(names: str, complex: Extension | None = None, *, ignores: str = "") -> Callable[[Function], Function]:
    """Register a `Handler`, for all overloads of a name or for a "name.overload".

    An operator outside aten is "namespace::name". `ignores` has the arguments, as the schemas name them, that say
    nothing which the types of the results do not.
    """

    def register(function: Function) -> Function:
        HANDLERS.update(dict.fromkeys(names.split(), Handler(function, complex, ignores)))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


@functools.lru_cache(1 << 12)
def operator_name(target: Any) -> str:
    return str(private.operator_name(target) if isinstance(target, OpOverload) else getattr(target, "__name__", target))


def written_arguments(op: OpOverload) -> list[str]:
    return [a.name for a in private.schema(op).arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def functional(op: OpOverload) -> str | None:
    """For an operator that only overwrites its first argument, the name of the one that returns the value."""
    name = operator_name(op)
    if written_arguments(op) != [a.name for a in private.schema(op).arguments[:1]]:
        return None
    if name.startswith("__i"):
        return f"__{name[3:]}"
    return name.removesuffix("_") if name.endswith("_") else None


def handler_of(call: Call) -> Handler:
    names = (
        f"{operator_name(call.op)}.{private.overload_name(call.op)}",
        f"{call.name}.{private.overload_name(call.op)}",
        call.name,
    )
    space = "" if call.op.namespace == "aten" else f"{call.op.namespace}::"
    found = next((HANDLERS[space + name] for name in names if space + name in HANDLERS), None)
    if found is None:
        raise Unsupported
    return found


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, in order and by name."""
    bound = {}
    for k, a in enumerate(private.schema(op).arguments):
        value = args[k] if k < len(args) else kwargs.get(a.name, a.default_value)
        bound[a.name] = list(value) if isinstance(value, list | tuple) else value
    return bound


def unbind(op: OpOverload, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    schema = private.schema(op).arguments
    args = [values[a.name] for a in schema if not a.kwarg_only]
    return args, {a.name: values[a.name] for a in schema if a.kwarg_only}


def axes_of(x: Array, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction's `dim` names: all of them, if it names none."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(k % x.rank for k in listed) if x.rank else []


def widened(x: Array) -> Array:
    """torch's fused operators work on 16-bit floats in float32."""
    return convert(x, "float32") if x.dtype in ("float16", "bfloat16") else x
