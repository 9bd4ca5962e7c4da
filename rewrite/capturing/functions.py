"""Custom `autograd.Function`s. A trace holds only their forward, so each backward is tried on random inputs.

Most are the derivative of their forward. One that multiplies the gradient entry by entry, as a straight-through
estimator or a gradient reversal does, is spelled with `detach` in a second trace. Any other cannot be kept.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from rewrite.capturing.gradients import with_backward
from rewrite.capturing.private import example_size, tree_leaves, tree_map, tree_map_only

_MAX_TRIAL_ENTRIES = 1 << 20
_SCALES = (0.1, 1.0, 30.0)

Backward = Literal["derivative", "entrywise", "other"]


@dataclass(frozen=True)
class Application:
    """One call of `function.apply`."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    source: str

    @property
    def identity(self) -> Hashable:
        """The same in every trace, even for a class that the model defines anew at each call."""
        return self.function.__module__, self.function.__qualname__

    def backward(self) -> Backward:
        """Which kind of backward the function has, as far as random inputs show."""
        kinds: dict[Backward, Callable[..., Any]] = {"derivative": _run_forward, "entrywise": _run_entrywise}
        for kind, spelling in kinds.items():
            # A forward that fails on the samples, or that autograd cannot follow, is not of this kind.
            with contextlib.suppress(Exception):
                if all(self._same_gradients(spelling, scale) for scale in _SCALES):
                    return kind
        return "other"

    def _same_gradients(self, spelling: Callable[..., Any], scale: float) -> bool:
        samples = _samples((self.args, self.kwargs), scale)
        expected = _gradients(self.function.apply, samples)
        found = _gradients(functools.partial(spelling, self.function, self.function.forward), samples)
        pairs = zip(found, expected, strict=True)
        return all(torch.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True) for a, b in pairs)


@contextlib.contextmanager
def intercepting(
    entrywise: Collection[Hashable], place: Callable[[FrameType], str | None], tracks: Callable[[], bool] | None = None
) -> Iterator[dict[Hashable, Application]]:
    """Gives the distinct applications that this thread makes. Those among `entrywise` get their backward's gradient.

    With `tracks`, which says whether the trace tracks gradients, each is marked with its own backward.
    `place` gives the source line of a frame, or None inside an operator, whose own functions are part of it.
    `apply` may be bound before the trace and is not Python code in every torch, so `forward` is what is wrapped.
    """
    applications: dict[Hashable, Application] = {}
    thread = threading.get_ident()
    running: list[Application] = []

    def wrap(function: Any, forward: Callable[..., Any]) -> None:
        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            has_context = _takes_context(function)
            # `forward` may also be called as a plain function.
            applied = bool(args) and isinstance(args[0], FunctionCtx) if has_context else not torch.is_grad_enabled()
            source = place(sys._getframe(1)) if applied and not running and threading.get_ident() == thread else None
            if source is None:
                return forward(*args, **kwargs)
            call = Application(function, args[1:] if has_context else args, kwargs, source)
            applications.setdefault((function, repr(tree_map(_describe, (call.args, kwargs)))), call)
            run: Callable[..., Any] = _run_entrywise if call.identity in entrywise else _run_forward
            if tracks is not None:
                run = functools.partial(_run_marked, tracks())
            running.append(call)
            try:
                return run(function, forward, *call.args, **kwargs)
            finally:
                running.pop()

        patches.enter_context(mock.patch.object(function, "forward", staticmethod(wrapper)))

    with contextlib.ExitStack() as patches:
        for function, forward in {function: function.forward for function in _subclasses(Function)}.items():
            wrap(function, forward)
        on_definition = classmethod(lambda function: wrap(function, function.forward))
        patches.enter_context(mock.patch.object(Function, "__init_subclass__", on_definition))
        yield applications


def _subclasses(base: Any) -> list[Any]:
    return [found for child in base.__subclasses__() for found in (child, *_subclasses(child))]


def _takes_context(function: Any) -> bool:
    return function.setup_context is Function.setup_context


def _describe(x: Any) -> Any:
    return (x.shape, x.dtype) if isinstance(x, Tensor) else x if isinstance(x, int | float | str) else id(x)


class _Context:
    """Stands in for the `ctx` of an autograd function, so that its forward and backward run as plain code."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.is_floating_point() for x in args)
        self.saved_tensors: Sequence[Any] = ()
        self.dirty: Sequence[Tensor] = ()
        self.non_differentiable: Sequence[Tensor] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Only forward-mode derivatives read these."""

    def set_materialize_grads(self, value: bool) -> None:
        """Here the backward is always given tensors."""


def _with_context(function: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, _Context]:
    context = _Context(args)
    if _takes_context(function):
        return forward(context, *args, **kwargs), context
    result = forward(*args, **kwargs)
    function.setup_context(context, (*args, *kwargs.values()), result)
    return result, context


def _run_forward(function: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function's result, with the gradient of its forward."""
    result, context = _with_context(function, forward, *args, **kwargs)
    if not context.non_differentiable:
        return result
    return tree_map_only(Tensor, lambda y: y.detach() if _among(y, context.non_differentiable) else y, result)


def _run_entrywise(function: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """The function's one result, plus zeros whose slopes are what the backward makes of a gradient of ones."""
    inputs = {k: x.clone() for k, x in enumerate(args) if isinstance(x, Tensor) and x.is_floating_point()}
    output, context = _with_context(function, forward, *args, **kwargs)
    slopes = function.backward(context, torch.ones_like(output))
    result: Tensor = output.detach()
    for k, slope in enumerate(slopes if isinstance(slopes, tuple) else (slopes,)):
        if slope is not None and k in inputs:
            zero = (inputs[k] - inputs[k].detach()) * slope.detach()
            # It is NaN where the input or the slope is infinite.
            result = result + torch.where(zero == 0, zero, 0).to(output.dtype).expand_as(output)
    return output.copy_(result) if _among(output, context.dirty) else result


def _run_marked(tracks: bool, function: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function's result, with a mark that holds its traced backward."""
    inputs = [x.clone() if isinstance(x, Tensor) else x for x in args]
    result, context = _with_context(function, forward, *args, **kwargs)
    # The backward is traced early, so it must not write to what the forward pass goes on with.
    context.saved_tensors = [x.clone() if isinstance(x, Tensor) else x for x in context.saved_tensors]

    def backward(*cotangents: Tensor) -> Any:
        found = function.backward(context, *cotangents)
        # The trace does not see that `apply` turns gradients off, and would take a `no_grad` inside as lasting.
        torch.set_grad_enabled(tracks)
        return found

    marked = with_backward(result, inputs, backward, context.non_differentiable)
    if not context.dirty:
        return marked
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (result, marked)), strict=True)
    written = [old.copy_(new) if _among(old, context.dirty) else new for old, new in pairs]
    return tuple(written) if isinstance(result, tuple) else written[0]


def _among(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(x is other for other in tensors)


def _samples(arguments: Any, scale: float) -> Any:
    generator = torch.Generator().manual_seed(0)
    shapes = {id(x): [example_size(n) for n in x.shape] for x in _tensors(arguments)}
    large = any(torch.Size(shape).numel() > _MAX_TRIAL_ENTRIES for shape in shapes.values())

    def sample(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return example_size(x) if isinstance(x, torch.SymInt) else x
        shape = [min(n, 8) if large else n for n in shapes[id(x)]]
        if not x.is_floating_point():
            return torch.randint(2, shape, generator=generator, device="cpu").to(x.dtype)
        return (scale * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")).requires_grad_()

    return tree_map(sample, arguments)


def _gradients(run: Callable[..., Any], samples: Any) -> Sequence[Tensor]:
    inputs = [x for x in _tensors(samples) if x.requires_grad]
    if not inputs:
        return ()
    generator = torch.Generator().manual_seed(1)
    # A forward may work in place, so it is given copies, and autograd saves copies.
    saving_copies = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
    with torch.enable_grad(), torch.random.fork_rng([]):
        args, kwargs = tree_map_only(Tensor, Tensor.clone, samples)
        with saving_copies:
            outputs = [y for y in _tensors(run(*args, **kwargs)) if y.is_floating_point()]
        total = 0 * inputs[0].sum()
        for y in outputs:
            # The scale shows up a backward that clips the gradient.
            direction = 100 * torch.randn(y.shape, generator=generator, dtype=torch.float64, device="cpu")
            total = total + (y * direction).sum()
        return [gradient / 100 for gradient in torch.autograd.grad(total, inputs, materialize_grads=True)]


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]
