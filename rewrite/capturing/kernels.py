"""Triton kernels in a trace. Each launch is read by `rewrite.lifting`, and leaves one call of `rewrite::launch`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph.wire import Array
from rewrite.capturing import private
from rewrite.capturing.operators.registry import Call, handles
from rewrite.lifting import Unreadable

if TYPE_CHECKING:
    from rewrite.lifting.intercepting import Variant
    from rewrite.lifting.launches import Launch

_launches: weakref.WeakValueDictionary[int, Launch] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_opened: ContextVar[list[str] | None] = ContextVar("opened", default=None)


def _has_kernels() -> bool:
    """No kernel can exist until Triton is imported, and it need not be installed."""
    return sys.modules.get("triton") is not None


@functools.cache
def _operator() -> Callable[..., list[Tensor]]:
    def launch(tensors: list[Tensor], number: int, differentiated: bool) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in (tensors[buffer.number] for buffer in _launches[number].written)]

    torch.library.define("rewrite::launch", "(Tensor[] tensors, int number, bool differentiated) -> Tensor[]")
    torch.library.register_fake("rewrite::launch", launch)
    operator: Callable[..., list[Tensor]] = torch.ops.rewrite.launch.default
    return operator


@handles("rewrite::launch")
def _launch(call: Call, tensors: Sequence[Array], number: int, differentiated: bool) -> list[Array]:
    launch = _launches[number]
    try:
        results = launch.results(tensors, call.context.note, call.context.attribute)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{launch.source}: its formula could not be made into wires: {error}") from error
    if not differentiated:
        return results
    # Autograd does not see a kernel. A tensor that one writes to keeps the gradient of what it held before.
    detach, olds = call.context.detach, [tensors[buffer.number] for buffer in launch.written]
    pairs = zip(map(detach, results), olds, strict=True)
    return [new if detach(old) == old else b.add(new, b.sub(old, detach(old))) for new, old in pairs]


class Kernels:
    """The launches of one trace. A graph can be made from the trace for as long as they are kept."""

    def __init__(self, differentiated: bool = False) -> None:
        self.differentiated = differentiated
        self.launches: list[Launch] = []
        self._asked: list[str] = []

    @property
    def notes(self) -> list[str]:
        return [f"is_cuda is true at {os.path.basename(line)}, as it is on a GPU" for line in self._asked]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if not _has_kernels():
            yield
            return
        from rewrite.lifting.intercepting import intercepting

        with intercepting(self._read) as self._asked, private.plain_triton():
            yield

    def _read(self, variants: Sequence[Variant]) -> None:
        from rewrite.lifting.launches import Launch

        if len({x.hook for x in variants}) > 1 or (variants[0].hook and len({x.settings for x in variants}) > 1):
            raise Unreadable(f"{variants[0].source}: its configurations have hooks, which may each do something else")
        if variants[0].hook:
            variants[0].hook(variants[0].arguments)
        launch = _launches[number := next(_numbers)] = Launch(variants, private.share_storage)
        self.launches.append(launch)
        tensors, launch.tensors = launch.tensors, []
        values = _operator()(tensors, number, self.differentiated) if launch.written else ()
        for buffer, value in zip(launch.written, values, strict=True):
            target = tensors[buffer.number]
            base = target if private.base(target) is None else private.base(target)
            # A kernel writes where autograd would not let a torch call, as an optimiser does to a parameter.
            with torch.no_grad() if base.is_leaf and base.requires_grad else contextlib.nullcontext():
                target.copy_(value)


@contextlib.contextmanager
def opening_operators() -> Iterator[list[str]]:
    """Trace into the custom operators that launch kernels, which otherwise stay calls. Gives their names."""
    names: list[str] = []
    token = _opened.set(names)
    try:
        yield names
    finally:
        _opened.reset(token)


def opened(function: Callable[..., Any]) -> Any:
    """The Python function to trace in the place of a custom operator, or None."""
    names = _opened.get()
    if names is None or not _has_kernels() or (body := private.custom_operator_body(function)) is None:
        return None
    from rewrite.lifting.intercepting import launches_a_kernel

    if not launches_a_kernel(body):
        return None
    names.append(str(function))
    return body


def interpreting() -> contextlib.AbstractContextManager[None]:
    """Have this thread's launches run in Triton's interpreter."""
    if not _has_kernels():
        return contextlib.nullcontext()
    from rewrite.lifting import interpreting

    return interpreting.interpreting()
