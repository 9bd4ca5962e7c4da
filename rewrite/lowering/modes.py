"""Whether a model may behave differently in train and eval mode."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

from rewrite.capturing import private


def reads_mode(model: nn.Module) -> bool:
    """Whether `training` is named in any code that the model's classes and attributes lead to."""
    pending: list[object] = []
    for module in model.modules():
        if not (isinstance(module, nn.Dropout) and module.p == 0):
            pending += [type(module), *vars(module).values()]
            pending += [*private.forward_hooks(module).values(), *private.forward_pre_hooks(module).values()]
    seen: dict[int, object] = {}
    while pending:
        thing = pending.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, FunctionType):
            names = set(_names(thing.__code__))
            if "training" in names:
                return True
            pending += _reached(thing, names)
        elif isinstance(thing, type) and issubclass(thing, nn.Module):
            bases = [base for base in thing.__mro__ if base not in nn.Module.__mro__]
            pending += [value for base in bases for value in vars(base).values()]
            if any("train" in vars(base) for base in bases):
                return True
        elif isinstance(thing, MethodType | staticmethod | classmethod):
            pending.append(thing.__func__)
        elif isinstance(thing, functools.partial):
            pending += [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, property):
            pending.append(thing.fget)
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif constant == "training":
            yield constant


def _reached(function: FunctionType, names: set[str]) -> list[object]:
    """What a function may call. Torch's own functions are told the mode by their callers."""
    try:
        found = list(inspect.getclosurevars(function).nonlocals.values())
    except ValueError:  # A closure that is not yet filled.
        found = []
    found += [function.__globals__[name] for name in names & function.__globals__.keys()]
    found += [vars(x)[name] for x in found if isinstance(x, ModuleType) for name in names & vars(x).keys()]
    functions = [x for x in found if isinstance(x, FunctionType | functools.partial)]
    return [x for x in functions if (getattr(x, "__module__", None) or "").split(".")[0] != "torch"]
