"""Catching the launches that one thread makes, and taking off their autotuners and heuristics."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any
from unittest import mock

from torch import Tensor
from triton.runtime import Autotuner, Heuristics, KernelInterface

from rewrite.lifting.errors import Unreadable
from rewrite.lifting.sources import JIT, is_library, surroundings


@dataclass(frozen=True)
class Variant:
    """A launch in one configuration. `settings` is what an autotuner chose, and `hook` what it calls beforehand."""

    kernel: Any
    grid: tuple[Any, ...]
    arguments: Mapping[str, Any]
    settings: str = ""
    hook: Callable[[Mapping[str, Any]], Any] | None = None

    @property
    def source(self) -> str:
        return f"{self.kernel.fn.__code__.co_filename}:{self.kernel.fn.__code__.co_firstlineno}"


@contextlib.contextmanager
def intercepting(launch: Callable[[Sequence[Variant]], None]) -> Iterator[list[str]]:
    """Have `launch` called in the place of each launch. Gives the lines at which a wrapper was told `is_cuda`."""
    thread, asked = threading.get_ident(), []
    active = True

    def catching(run: Callable[..., Any]) -> Callable[..., Any]:
        def caught(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if not active or threading.get_ident() != thread:
                return run(kernel, *args, **kwargs)
            if not kwargs.pop("warmup", False):
                launch(list(_variants(kernel, kwargs.pop("grid"), args, kwargs)))
            return None

        return caught

    def is_cuda(x: Tensor) -> bool:
        caller = sys._getframe(1)
        if x.device.type != "cuda" and threading.get_ident() == thread and _is_wrapper(caller):
            asked.append(f"{caller.f_code.co_filename}:{caller.f_lineno}")
            return True
        return x.device.type == "cuda"

    with contextlib.ExitStack() as patches:
        for kind in (*JIT, Autotuner, *_subclasses(Autotuner)):
            patches.enter_context(mock.patch.object(kind, "run", catching(kind.run)))
        patches.enter_context(mock.patch.object(Tensor, "is_cuda", property(is_cuda)))
        try:
            yield asked
        finally:
            active = False


def _subclasses(base: type) -> list[Any]:
    children: list[type] = base.__subclasses__()
    return [found for child in children for found in (child, *_subclasses(child))]


def _variants(
    kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], settings: str = "", hook: Any = None
) -> Iterator[Variant]:
    named = dict(zip(getattr(kernel, "arg_names", ()), args, strict=False))
    if isinstance(kernel, Autotuner):
        with mock.patch.object(kernel, "nargs", named, create=True):
            configs = (
                kernel.prune_configs({**kwargs, "grid": grid, "warmup": False})
                if kernel.configs[1:]
                else kernel.configs
            )
        for config in configs:
            chosen = ", ".join(f"{name}={value}" for name, value in config.kwargs.items())
            yield from _variants(kernel.fn, grid, args, {**kwargs, **config.all_kwargs()}, chosen, config.pre_hook)
    elif isinstance(kernel, Heuristics):
        kwargs = dict(kwargs)
        for name, heuristic in kernel.values.items():
            kwargs[name] = heuristic(named | kwargs)
        yield from _variants(kernel.fn, grid, args, kwargs, settings, hook)
    elif isinstance(kernel, JIT):
        signature = inspect.signature(kernel.fn)
        # The other keywords, such as `num_warps`, are for the compiler.
        bound = signature.bind(*args, **{name: x for name, x in kwargs.items() if name in signature.parameters})
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        yield Variant(kernel, tuple(grid(arguments) if callable(grid) else grid), arguments, settings, hook)
    else:
        raise Unreadable(f"a kernel is wrapped in a {type(kernel).__name__}, which is not read")


def _is_wrapper(frame: FrameType) -> bool:
    """Whether code stands in a file with kernels, or leads to one."""
    return any(map(_is_kernel, list(frame.f_globals.values()))) or _reaches(frame.f_code, frame.f_globals)


def _is_kernel(x: object) -> bool:
    return issubclass(type(x), KernelInterface) and not is_library(x)


def launches_a_kernel(function: Any) -> bool:
    """Whether a function names a kernel, or names a function that does."""
    return inspect.isfunction(function) and _reaches(function.__code__, surroundings(function))


def _reaches(code: CodeType, scope: Mapping[str, Any], depth: int = 3) -> bool:
    if str(scope.get("__name__")).startswith("torch.") and not code.co_freevars:
        return False
    names = (*code.co_names, *code.co_freevars)
    found = [scope[name] for name in names if name in scope]
    found += [vars(x).get(name) for x in found if inspect.ismodule(x) and x.__name__ != "torch" for name in names]
    if any(map(_is_kernel, found)):
        return True
    return depth > 0 and any(inspect.isfunction(x) and _reaches(x.__code__, surroundings(x), depth - 1) for x in found)
