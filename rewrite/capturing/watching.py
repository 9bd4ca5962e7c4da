"""What `torch.export` does not record: the user's line, the module whose hook runs, custom autograd functions."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from hypergraph.errors import RewriteError

_LIBRARY = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_MODULE_CALL = nn.Module._call_impl.__code__
_FUNCTION_CALL = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_NUMBER_TESTS = (torch.SymInt.__bool__.__code__, torch.SymFloat.__bool__.__code__)
_MAX_TRIAL_ENTRIES = 1 << 20

MAX_CALLS = 100_000
"""The most operator calls that a captured model may make."""


def check_size(calls: int) -> None:
    if calls > MAX_CALLS:
        raise RewriteError(
            f"the model makes more calls than the limit of {MAX_CALLS:,}. Capture one block of it at a time."
        )


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARY) and not filename.endswith(os.sep + "contextlib.py")


class Watcher(TorchFunctionMode):
    """Notes on each node where it came from. `root` is the code that calls the model."""

    def __init__(self, model: object, root: CodeType) -> None:
        super().__init__()
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self.paths = {id(module): path for path, module in modules}
        # Tracing as far as the limit takes minutes, so each module counts as a call beforehand.
        check_size(len(self.paths))
        self.root, self.calls = root, 0
        self.conditions: list[Any] = []
        self.functions: dict[Any, tuple[list[Any], str]] = {}
        """Each custom autograd function that ran, with the arguments and source line of its first call."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            source = self._place(sys._getframe(1))["source"]
            raise RewriteError(f"cannot capture the assignment to .data at {source}. Write .data.copy_(value).")
        if func is Tensor.register_hook:
            source = self._place(sys._getframe(1))["source"]
            raise RewriteError(f"cannot capture the gradient hook at {source}. Write its effect with detach().")
        if getattr(func, "__name__", "") in ("__get__", "size", "dim") and args and not _is_view_property(func):
            return func(*args, **kwargs)
        self.calls += 1
        check_size(self.calls)
        with annotate(self._place(sys._getframe(1))), preserve_node_meta():
            if func in (torch.tensor, torch.as_tensor) and args and _goes_to_meta(args[0], kwargs):
                # A literal that is made on the meta device would lose its value.
                return func(*args, **kwargs | {"device": "cpu"}).to("meta")
            return func(*args, **kwargs)

    @contextlib.contextmanager
    def branches(self) -> Iterator[None]:
        """Note each test on sizes. torch records none that it can settle by taking sizes to be at least 2."""

        def noting(decide: Any) -> Callable[[torch.SymBool], Any]:
            def noted(condition: torch.SymBool) -> Any:
                outcome, frame = decide(condition), sys._getframe(1)
                # `if n % 8:` gets here through the method of a symbolic number.
                while frame.f_code in _NUMBER_TESTS and frame.f_back:
                    frame = frame.f_back
                if is_users(frame.f_code.co_filename):
                    self.conditions.append((condition.node, condition.node.expr if outcome else ~condition.node.expr))
                return outcome

            return noted

        tests: dict[str, Any] = {name: noting(getattr(torch.SymBool, name)) for name in ("__bool__", "__int__")}
        with mock.patch.multiple(torch.SymBool, **tests):
            yield

    @contextlib.contextmanager
    def seeds(self) -> Iterator[None]:
        """A graph takes its draws to be independent, which a seed that is set inside the model would undo."""

        def refuse(*_: Any) -> None:
            source = self._place(sys._getframe(1))["source"]
            raise RewriteError(f"cannot capture the model: it sets the random seed at {source}. Set it outside.")

        setters: dict[str, Any] = dict.fromkeys(("manual_seed", "set_rng_state"), refuse)
        with mock.patch.multiple(torch, **setters), mock.patch.multiple(torch.random, **setters):
            yield

    def _place(self, frame: FrameType | None) -> dict[str, str]:
        place: dict[str, str] = {}
        while frame is not None and frame.f_code is not self.root:
            code = frame.f_code
            if code is _MODULE_CALL:
                if "module" not in place and id(frame.f_locals["self"]) in self.paths:
                    place["module"] = self.paths[id(frame.f_locals["self"])]
            elif code is _FUNCTION_CALL:
                call = (list(frame.f_locals["args"]), place.get("source", ""))
                self.functions.setdefault(frame.f_locals["cls"], call)
            elif "source" not in place and is_users(code.co_filename):
                place["source"] = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return {"module": "", "source": "", "mode": "inference" * torch.is_inference_mode_enabled()} | place


def _is_view_property(func: Any) -> bool:
    return getattr(getattr(func, "__self__", None), "__name__", "") in ("T", "mT", "H", "mH", "real", "imag")


def _goes_to_meta(data: Any, kwargs: dict[str, Any]) -> bool:
    return not isinstance(data, Tensor) and str(kwargs.get("device") or torch.get_default_device()) == "meta"


class _Context:
    """Stands in for the `ctx` of an autograd function, so that its forward runs as plain code."""

    needs_input_grad = (True,) * 64

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def vet_backward(function: Any, args: list[Any], source: str) -> str:
    """Refuse a custom autograd function unless its backward behaves as its forward's derivative.

    A graph holds only the forward. That settles the values, and this trial is only about the gradients.
    """
    name = function.__qualname__
    try:
        with torch.enable_grad():
            agrees = all(_gradients_agree(function, args, scale) for scale in (0.1, 1.0, 30.0))
        reason = "its backward is not the derivative of its forward"
    except Exception as error:
        agrees, reason = False, f"its backward could not be compared with its forward ({error})"
    if not agrees:
        raise RewriteError(
            f"cannot capture the autograd function {name} ({source}): {reason}. Write it with detach(), "
            "or register it with torch.library.custom_op, which keeps it as an opaque call."
        )
    return f"the backward of {name} is the derivative of its forward (tested, not proved)"


def _gradients_agree(function: Any, args: list[Any], scale: float) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = {id(x): [getattr(getattr(n, "node", None), "hint", n) for n in x.shape] for x in _tensors(args)}
    large = any(torch.Size(shape).numel() > _MAX_TRIAL_ENTRIES for shape in shapes.values())

    def sample(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        shape = [min(n, 8) if large else n for n in shapes[id(x)]]
        if not x.is_floating_point():
            return torch.randint(2, shape, generator=generator, device="cpu").to(x.dtype)
        return (scale * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")).requires_grad_()

    args = tree_map(sample, args)
    plain = function.forward
    if function.setup_context is torch.autograd.Function.setup_context:
        plain = functools.partial(plain, _Context())
    inputs = [x for x in _tensors(args) if x.requires_grad]
    gradients = []
    for run in (function.apply, plain) if inputs else ():
        generator.manual_seed(1)
        outputs = [y for y in _tensors(run(*args)) if y.is_floating_point()]
        directions = (torch.randn(y.shape, generator=generator, dtype=y.dtype, device="cpu") for y in outputs)
        total = sum(((y * d).sum() for y, d in zip(outputs, directions, strict=True)), 0 * inputs[0].sum())
        gradients.append(torch.autograd.grad(total, inputs, materialize_grads=True))
    return all(torch.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True) for a, b in zip(*gradients, strict=True))


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]
