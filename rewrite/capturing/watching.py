"""What `torch.export` does not record: the user's line, the module whose hook runs, tests on sizes and on tracing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from hypergraph.errors import RewriteError
from rewrite import lifting
from rewrite.capturing import gradients, kernels, private
from rewrite.capturing.assignments import Assignment, changes_nothing
from rewrite.capturing.experts import ExpertLoops
from rewrite.capturing.loops.replay import Replay
from rewrite.capturing.stand_ins import for_tracing

_LIBRARY = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__, lifting.__file__))
_PICKS_ONE = (torch.max, Tensor.max, torch.min, Tensor.min)
_SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_NUMBER_TESTS = (torch.SymInt.__bool__.__code__, torch.SymFloat.__bool__.__code__)

MAX_CALLS = 100_000
"""The most operator calls that a captured model may make."""
LOOP_ALLOWANCE = 10
"""This many calls in a loop count as one, since they are replayed and rolled."""


def check_size(calls: float) -> None:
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
        self.root, self.calls = root, 0.0
        self.tracer: Any = None
        self.replay: Replay | None = None
        self.conditions: list[Any] = []
        self.assignments: list[Assignment] = []
        self.experts = ExpertLoops()
        self.asked_at: str | None = None
        """The first line at which the model asked whether it is being compiled or exported."""
        self.reads_gradient_mode_at: str | None = None
        self._thread, self._seed = threading.get_ident(), torch.initial_seed()
        self._in_operator = False
        self.marks_gradients = False
        """Whether the graph will be differentiated, so that it has to say all that autograd would do."""
        self.differentiates = False
        """Whether the model has asked for a gradient."""
        self.tracks_gradients = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._assign(args[0], args[1], self._place(sys._getframe(1)))
        if func is Tensor.__deepcopy__:
            func, args = _copied, args[:1]
        if func is torch.autograd.grad:
            func, self.differentiates = gradients.traced_grad, True
        if getattr(func, "__name__", "") == "_set_grad_enabled":
            self.tracks_gradients = args[0]
        if func is Tensor.register_hook:
            source = self._place(sys._getframe(1))["source"]
            raise RewriteError(f"cannot capture the gradient hook at {source}. Write its effect with detach().")
        if func is Tensor.data_ptr and private.is_fake(args[0]) and self.asked_at:
            raise RuntimeError("a traced tensor has no memory, whose address native code could be given")
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            self._note_gradient_mode(sys._getframe(1))
        if getattr(func, "__name__", "") in ("__get__", "size", "dim") and args and not _is_view_property(func):
            return func(*args, **kwargs)
        place = self._place(sys._getframe(1))
        follows_tensors = self.marks_gradients and self.differentiates
        is_marked = follows_tensors or func is gradients.traced_grad or (self.marks_gradients and func in _PICKS_ONE)
        if follows_tensors and func in _SETS_REQUIRES_GRAD and not args[0].requires_grad:
            gradients.start_tracking(self.tracer, args[0])
        is_frozen = not self.tracks_gradients or torch.is_inference_mode_enabled()
        names = gradients.keeping_names(self.tracer, (args, kwargs) if follows_tensors or is_frozen else ())
        replay = None if self.experts.step or is_marked else self.replay
        replay = replay if replay and replay.is_in_loop(tuple(place.values()), func, args) else None
        self.calls += 1 / LOOP_ALLOWANCE if replay else 1
        check_size(self.calls)
        if torch.initial_seed() != self._seed:
            raise _seed_refusal(f"before {place['source']}")
        self._in_operator = True
        try:
            with annotate(place), preserve_node_meta(), names:
                if func in (torch.tensor, torch.as_tensor) and args and _goes_to_meta(args[0], kwargs):
                    # A literal that is made on the meta device would lose its value.
                    return func(*args, **kwargs | {"device": "cpu"}).to("meta")
                if not self.marks_gradients and (body := kernels.opened(func)):
                    return body(*args, **kwargs)
                func = for_tracing(func, args)
                result = replay.call(func, args, kwargs) if replay else func(*args, **kwargs)
                if self.marks_gradients and func in _PICKS_ONE and isinstance(result, tuple) and args[0].dim():
                    result = gradients.with_first_of_ties(result, args[0], args[1] if args[1:] else kwargs["dim"])
        finally:
            self._in_operator = False
        if func in (torch.nonzero, Tensor.nonzero):
            self.experts.saw_nonzero(args[0], result)
        for assignment in self.assignments:
            assignment.check((args, kwargs), result)
        return result

    def _assign(self, target: Tensor, value: Tensor, place: dict[str, str]) -> None:
        for earlier in self.assignments:
            earlier.check((target, value))
        if not changes_nothing(target, value):
            with annotate(place), preserve_node_meta():
                self.assignments.append(Assignment(target, value, place["source"]))

    def source(self, frame: FrameType) -> str | None:
        """The user's line that led to a frame, unless that is inside an operator."""
        return None if self._in_operator else self._place(frame)["source"]

    @contextlib.contextmanager
    def branches(self) -> Iterator[None]:
        """Note each test on sizes. torch records none that it can settle by taking sizes to be at least 2."""

        def noting(decide: Any) -> Callable[[torch.SymBool], Any]:
            def noted(condition: torch.SymBool) -> Any:
                outcome, frame = decide(condition), sys._getframe(1)
                # `if n % 8:` gets here through the method of a symbolic number.
                while frame.f_code in _NUMBER_TESTS and frame.f_back:
                    frame = frame.f_back
                if self._is_the_models(frame):
                    test = private.expression(condition)
                    self.conditions.append((private.shape_environment(condition), test if outcome else ~test))
                return outcome

            return noted

        tests: dict[str, Any] = {name: noting(getattr(torch.SymBool, name)) for name in ("__bool__", "__int__")}
        with mock.patch.multiple(torch.SymBool, **tests):
            yield

    @contextlib.contextmanager
    def seeds(self) -> Iterator[None]:
        """A graph takes its draws to be independent, which a seed that is set inside the model would undo."""

        def guarded(setter: Callable[..., Any]) -> Callable[..., Any]:
            def guard(*args: Any, **kwargs: Any) -> Any:
                frame = sys._getframe(1)
                while frame.f_back and os.path.basename(frame.f_code.co_filename) in ("random.py", "contextlib.py"):
                    frame = frame.f_back
                if watching and self._is_the_models(frame):
                    raise _seed_refusal(f"at {self._place(frame)['source']}")
                return setter(*args, **kwargs)

            return guard

        setters: dict[str, Any] = {name: guarded(getattr(torch, name)) for name in ("manual_seed", "set_rng_state")}
        # A module that is first imported during the trace may hold on to a guard.
        watching = True
        try:
            with mock.patch.multiple(torch, **setters), mock.patch.multiple(torch.random, **setters):
                yield
        finally:
            watching = False

    def gradient_mode(self) -> contextlib.AbstractContextManager[Any]:
        """A trace has gradients on and inputs that need none, while a graph stands for calls of every kind."""
        ask = torch.is_grad_enabled

        def noted() -> bool:
            self._note_gradient_mode(sys._getframe(1))
            return ask()

        return mock.patch.object(torch, "is_grad_enabled", noted)

    def _note_gradient_mode(self, frame: FrameType) -> None:
        # A form's own code asks, and is the same function either way.
        is_form = frame.f_globals.get("__name__", "").startswith(("rewrite.lowering", "rewrite_generated"))
        if self._is_the_models(frame) and not is_form:
            self.reads_gradient_mode_at = self.reads_gradient_mode_at or _line(frame)

    def as_if_eager(self) -> contextlib.AbstractContextManager[None]:
        """Tell the model that it is not being compiled or exported, so that it takes the path on which it runs."""
        watcher = self

        class Answer(int):
            """False, except when torch's own code tests it in the tracing thread."""

            def __bool__(self) -> bool:
                frame = sys._getframe(1)
                if watcher._is_the_models(frame):
                    watcher.asked_at = watcher.asked_at or _line(frame)
                    return False
                return threading.get_ident() == watcher._thread

        return private.tracing_flags(Answer(0))

    def _is_the_models(self, frame: FrameType) -> bool:
        return threading.get_ident() == self._thread and is_users(frame.f_code.co_filename)

    def _place(self, frame: FrameType | None) -> dict[str, str]:
        place: dict[str, str] = {}
        while frame is not None and frame.f_code is not self.root:
            code = frame.f_code
            if code is private.MODULE_CALL:
                if "module" not in place and id(frame.f_locals["self"]) in self.paths:
                    place["module"] = self.paths[id(frame.f_locals["self"])]
            elif "source" not in place and is_users(code.co_filename):
                place["source"] = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return {"module": "", "source": "", "mode": "inference" if torch.is_inference_mode_enabled() else ""} | place


def _line(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _copied(x: Tensor) -> Tensor:
    return x.detach().clone()


def _seed_refusal(where: str) -> RewriteError:
    return RewriteError(f"cannot capture the model: it sets the random seed {where}. Set it outside.")


def _is_view_property(func: Any) -> bool:
    return getattr(getattr(func, "__self__", None), "__name__", "") in ("T", "mT", "H", "mH", "real", "imag")


def _goes_to_meta(data: Any, kwargs: dict[str, Any]) -> bool:
    return not isinstance(data, Tensor) and str(kwargs.get("device") or torch.get_default_device()) == "meta"
