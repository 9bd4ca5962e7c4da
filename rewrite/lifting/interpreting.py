"""Running launches in Triton's interpreter, with no GPU and no environment variable.

The kernel's own source runs, on Triton's own operations. Added to those are libdevice's common functions, the
compiler's types for counters and float arguments, a guard that keeps a wrong kernel inside its tensors, and wider
floats where the interpreter has none (bfloat16) or the arguments ask for them (float64).
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import math
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import JITFunction, interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from hypergraph.errors import RewriteError
from rewrite.lifting import sources
from rewrite.lifting.intercepting import Variant, intercepting

MOST_WORK = 2000
"""A load or a store counts as one, with the work around it, and as one more for each 512 entries."""

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log1p sqrt sin cos tanh floor ceil rint".split()},
    **{f"fast_{name}f": getattr(np, name) for name in "exp log log2 sin cos tanh".split()},
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
}


@contextlib.contextmanager
def interpreting(most_work: float = MOST_WORK) -> Iterator[None]:
    """Launches by this thread run in the interpreter, in their first configuration. A longer one raises an error."""
    with intercepting(lambda variants: _Run(variants[0], most_work).run()):
        yield


class _Run:
    def __init__(self, variant: Variant, most_work: float) -> None:
        self.variant, self.most_work, self.work = variant, most_work, 0
        self.originals = list(_tensors(list(variant.arguments.values())))
        wide = any(x.dtype == torch.float64 for x in self.originals)
        narrow = ("bfloat16", "float16", "float32") if wide else ("bfloat16",)
        self.dtypes = {getattr(tl, name): tl.float64 if wide else tl.float32 for name in narrow}
        self.copies = {id(x): _widened(x) for x in self.originals}
        self._thread = threading.get_ident()
        self._interpreted = functools.cache(self._rewritten)

    def run(self) -> None:
        variant, builder = self.variant, interpreter.interpreter_builder
        if variant.hook:
            variant.hook(variant.arguments)
        parameters = inspect.signature(variant.kernel.fn).parameters
        arguments = {k: self._argument(x, sources.is_constant(parameters[k])) for k, x in variant.arguments.items()}
        with contextlib.ExitStack() as patches, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            for kind in sources.JIT:
                patches.enter_context(mock.patch.object(kind, "__call__", self._calling(kind.__call__)))
            for name, member in list(vars(tl.tensor).items()):
                if isinstance(member, JITFunction):
                    patches.enter_context(mock.patch.object(tl.tensor, name, functools.partialmethod(member)))
            for name, position in (("create_masked_load", 0), ("create_masked_store", 0), ("create_atomic_rmw", 1)):
                patches.enter_context(mock.patch.object(builder, name, self._guarded(getattr(builder, name), position)))
            function = self._interpreted(variant.kernel.fn)
            interpreter.GridExecutor(function, list(arguments), variant.grid)(**arguments)
        for x in self.originals:
            if self.copies[id(x)] is not x and not torch.equal(self.copies[id(x)], x.float()):
                x.detach().copy_(self.copies[id(x)])

    def _argument(self, x: Any, constant: bool) -> Any:
        if isinstance(x, tuple):
            return tuple(self._argument(part, constant) for part in x)
        if isinstance(x, float) and not constant:
            return interpreter.interpreter_semantic.scalar_constant(x, self.dtypes.get(tl.float32, tl.float32))
        if isinstance(x, Tensor):
            return self.copies[id(x)]
        return self.dtypes.get(x, x) if isinstance(x, tl.dtype) else x

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def device_call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return call(kernel, *args, **kwargs)
            return self._interpreted(kernel.fn)(*args, **kwargs)

        return device_call

    def _rewritten(self, function: Any) -> Any:
        """The interpreter writes into a function's globals, so it gets a copy. It patches the modules among them."""
        own = not sources.is_library(function)
        scope = {name: self._global(x) if own else x for name, x in sources.surroundings(function).items()}
        scope = {**(_AS_COMPILED if own else {}), **scope, "_language": tl, "_core": tl.core}
        copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        copy.__annotations__ = function.__annotations__
        return interpreter.FunctionRewriter(copy).rewrite_ast()

    def _global(self, x: Any) -> Any:
        if inspect.ismodule(x) and x.__name__.partition(".")[0] == "triton":
            return _Module(x, self._global)
        if isinstance(x, tl.dtype):
            return self.dtypes.get(x, x)
        if inspect.isfunction(x) and sources.is_library(x):
            if "libdevice" in x.__module__:
                return functools.partial(_elementwise, x.__name__)
            if tl.core.is_builtin(x) and hasattr(tl, x.__name__):
                return lambda *args, **kwargs: getattr(tl, x.__name__)(*args, **kwargs)
        return x

    def _guarded(self, access: Callable[..., Any], position: int) -> Callable[..., Any]:
        """Outside the arguments' memory, a load gives NaN or zero and a store does nothing."""
        storages = [x.untyped_storage() for x in self.copies.values()]
        ranges = {(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages}
        loads = access.__name__ == "create_masked_load"
        mask_at = position + (1 if loads else 2)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return access(*args, **kwargs)
            self._count(args[position].data.size)
            pointers, mask = args[position].data, args[mask_at]
            inside = np.any([(low <= pointers) & (pointers < high) for low, high in ranges], axis=0)
            kept = interpreter.TensorHandle(np.asarray(mask.data & inside), tl.int1)
            result = access(*args[:mask_at], kept, *args[mask_at + 1 :], **kwargs)
            if loads and result.data.dtype.kind == "f":
                result.data[np.broadcast_to(mask.data & ~inside, result.data.shape)] = np.nan
            return result

        return guarded

    def _count(self, entries: int) -> None:
        builder = interpreter.interpreter_builder
        self.work += 1 + entries // 512
        begun = int(np.ravel_multi_index(builder.grid_idx, builder.grid_dim)) + 1
        if self.work / begun * math.prod(builder.grid_dim) > self.most_work:
            raise RewriteError(f"{self.variant.kernel.fn.__name__} would take Triton's interpreter too long")


class _Module:
    """One of Triton's modules, with each of its members passed through `change`."""

    def __init__(self, module: types.ModuleType, change: Callable[[Any], Any]) -> None:
        self._module, self._change = module, change

    def __getattr__(self, name: str) -> Any:
        return _steps if name == "range" else self._change(getattr(self._module, name))


def _steps(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """The interpreter counts with Python's integers, which have no `to` and do not divide as in C."""
    return map(interpreter.interpreter_semantic.to_tensor, tl.range(*bounds, **hints))


def _extreme(name: str, *operands: Any) -> Any:
    if any(isinstance(x, tl.tensor) for x in operands):
        return functools.reduce(getattr(tl, f"{name}imum"), operands)
    return getattr(builtins, name)(*operands)


_AS_COMPILED = {"range": _steps, "min": functools.partial(_extreme, "min"), "max": functools.partial(_extreme, "max")}


def _elementwise(name: str, *operands: Any) -> Any:
    if name not in _LIBDEVICE:
        raise RewriteError(f"Triton's interpreter has no libdevice.{name}")
    blocks = [interpreter.interpreter_semantic.to_tensor(x) for x in operands]
    like = max(blocks, key=lambda x: len(x.shape))
    values = _LIBDEVICE[name](*(x.handle.data for x in blocks)).astype(like.handle.data.dtype)
    return tl.tensor(interpreter.TensorHandle(values, like.dtype), like.type)


def _tensors(values: Sequence[Any] | Mapping[str, Any]) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, tuple):
            yield from _tensors(x)
        elif isinstance(x, Tensor | TensorDescriptor):
            tensor = x if isinstance(x, Tensor) else x.base
            if tensor.device.type != "cpu":
                raise RewriteError("kernels are run only on tensors that are on the CPU")
            yield tensor


def _widened(x: Tensor) -> Tensor:
    if x.dtype != torch.bfloat16:
        return x
    whole = x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return whole.float().as_strided(x.shape, x.stride(), x.storage_offset())
