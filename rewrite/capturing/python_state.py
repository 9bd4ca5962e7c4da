"""State that a model keeps outside its tensors: in attributes, containers, closures, globals, caches and generators.

A graph describes one call and holds none of it. So what a trace changes is reported, and put back.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from rewrite.capturing.private import BOOKKEEPING, is_fake, tree_leaves

_Cache: Any = type(functools.cache(len))
_NOT_THE_MODELS = sys.stdlib_module_names | {"torch", "triton", "numpy", "hypergraph", "rules", "_pytest", "sympy"}
"""The packages whose code and objects are not looked into."""
_MAX_ARRAY_ENTRIES = 1 << 16
_ABSENT = object()


@dataclass(frozen=True)
class _Saved:
    """`changes` gives the names of what differs from the saved state."""

    changes: Callable[[], list[str]]
    restore: Callable[[], object]
    is_random: bool = False


class PythonState:
    """The state that can be reached from a model, as it is now."""

    def __init__(self, model: object) -> None:
        self._saved = [_generator(random, "random"), _generator(np.random, "numpy.random")]
        self._caches: list[Any] = []
        self._named = {"forward", "__call__", "__getitem__", "__getattr__"}
        """The names in the code that has been reached. No other member of a class can run."""
        self._unnamed: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        seen: dict[int, object] = {}
        pending = collections.deque([("", model)])
        while pending:
            name, thing = pending.popleft()
            if id(thing) not in seen and not isinstance(thing, Tensor | str | int | float | None):
                seen[id(thing)] = thing
                pending += self._save(name, thing)

    def changed(self) -> list[str]:
        return [name for saved in self._saved if not saved.is_random for name in saved.changes()]

    def drawn_from(self) -> list[str]:
        """The random generators, other than torch's, that have been used."""
        return [name for saved in self._saved if saved.is_random for name in saved.changes()]

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()
        for cache in self._caches:
            if any(map(is_fake, tree_leaves(gc.get_referents(cache)))):
                cache.cache_clear()

    def _save(self, name: str, thing: Any) -> list[tuple[str, Any]]:
        """Save what `thing` itself holds, and return what it leads to."""
        match thing:
            case dict():
                self._saved.append(_entries(thing, lambda key: name))
                return [(f"{name}[{key!r}]" if isinstance(key, str) else name, x) for key, x in dict.items(thing)]
            case list() | set() | collections.deque():
                self._saved.append(_items(thing, name))
                return [(name, x) for x in thing]
            case tuple():
                return [(name, x) for x in thing]
            case np.ndarray() if thing.size <= _MAX_ARRAY_ENTRIES and thing.flags.writeable:
                self._saved.append(_array(thing, name))
            case random.Random() | np.random.RandomState() | np.random.Generator():
                self._saved.append(_generator(thing, name))
            case CellType():
                self._saved.append(_cell(thing, name))
                return [(name, _contents(thing))]
            case MethodType():
                return [(name, thing.__self__), (name, thing.__func__)]
            case functools.partial():
                return [(name, (thing.func, *thing.args, *thing.keywords.values()))]
            case staticmethod() | classmethod():
                return [(name, thing.__func__)]
            case property():
                return [(name, thing.fget)]
            case FunctionType():
                return self._function(thing)
            case _ if isinstance(thing, _Cache):
                self._caches.append(thing)
                return [(name, thing.__wrapped__)]
            case type() if _is_the_models(thing.__module__):
                self._saved.append(_class(thing))
                for key, member in vars(thing).items():
                    self._unnamed[key].append((f"{thing.__name__}.{key}", member))
                return [*self._members(vars(thing).keys() & self._named), (name, thing.__bases__)]
            case _ if isinstance(thing, nn.Module | SimpleNamespace) or _is_the_models(type(thing).__module__):
                return self._attributes(name, thing)
        return []

    def _members(self, names: Iterable[str]) -> list[tuple[str, Any]]:
        return [member for name in sorted(names) for member in self._unnamed.pop(name, ())]

    def _attributes(self, name: str, owner: object) -> list[tuple[str, Any]]:
        attributes = getattr(owner, "__dict__", {})
        self._saved.append(_entries(attributes, lambda key: None if key in BOOKKEEPING else _dotted(name, key)))
        children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        # The children come first, so that they are known by their paths.
        reached = {**children, **{key: x for key, x in attributes.items() if key not in BOOKKEEPING}}
        return [*((_dotted(name, key), x) for key, x in reached.items()), (name, type(owner))]

    def _function(self, function: FunctionType) -> list[tuple[str, Any]]:
        if not _is_the_models(function.__globals__.get("__name__")):
            # A decorator such as `torch.no_grad` leads on to the model's own function.
            return [("", getattr(function, "__wrapped__", None))]
        code = function.__code__
        reached: list[tuple[str, Any]] = [*zip(code.co_freevars, function.__closure__ or (), strict=True)]
        reached.append((f"the default arguments of {function.__name__}", function.__defaults__))
        names = _names(code)
        reached += self._members(names - self._named)
        self._named |= names
        spaces = [function.__globals__]
        for name in names & function.__globals__.keys():
            if isinstance(module := function.__globals__[name], ModuleType) and _is_the_models(module.__name__):
                spaces.append(vars(module))
        for space in spaces:
            self._saved.append(_globals(space, names & space.keys()))
            reached += [(name, space[name]) for name in sorted(names & space.keys())]
        return [*reached, *((f"{function.__name__}.{key}", x) for key, x in vars(function).items())]


def _is_the_models(module: object) -> bool:
    name = str(module)
    is_ours = name.startswith("rewrite.") and not name.startswith("rewrite.zoo")
    return name.partition(".")[0] not in _NOT_THE_MODELS and not is_ours


@functools.lru_cache(1 << 12)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    # A string may be given to `getattr`.
    return frozenset(code.co_names).union(*inner, (x for x in code.co_consts if isinstance(x, str)))


def _dotted(owner: str, name: str) -> str:
    return f"{owner}.{name}" if owner else name


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


def _differing(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    return [key for key in {**old, **new} if not _same(old.get(key, _ABSENT), new.get(key, _ABSENT))]


def _entries(entries: dict[Any, Any], name_of: Callable[[Any], str | None]) -> _Saved:
    before = dict(dict.items(entries))

    def keys() -> list[Any]:
        is_untouched = len(before) == len(entries) and all(
            dict.get(entries, k, _ABSENT) is x for k, x in before.items()
        )
        return [] if is_untouched else _differing(before, dict(dict.items(entries)))

    def restore() -> None:
        for key in keys():
            if key in before:
                entries[key] = before[key]
            else:
                del entries[key]

    return _Saved(lambda: [name for key in keys() if (name := name_of(key)) is not None], restore)


def _value(read: Callable[[], Any], write: Callable[[Any], object], same: Any, name: str, **kind: bool) -> _Saved:
    before = read()

    def changes() -> list[str]:
        return [] if same(before, read()) else [name]

    return _Saved(changes, lambda: changes() and write(before), **kind)


def _items(container: Any, name: str) -> _Saved:
    def write(items: list[Any]) -> None:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)

    return _value(lambda: list(container), write, lambda a, b: len(a) == len(b) and all(map(_same, a, b)), name)


def _array(array: np.ndarray[Any, Any], name: str) -> _Saved:
    return _value(array.copy, functools.partial(np.copyto, array), lambda a, b: a.tobytes() == b.tobytes(), name)


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # It has not been assigned yet.
        return cell.cell_contents
    return None


def _cell(cell: CellType, name: str) -> _Saved:
    return _value(lambda: _contents(cell), functools.partial(setattr, cell, "cell_contents"), _same, name)


def _globals(space: dict[str, Any], names: frozenset[str]) -> _Saved:
    before = {name: space[name] for name in names}

    def changes() -> list[str]:
        return sorted(name for name in names if not _same(before[name], space.get(name, _ABSENT)))

    return _Saved(changes, lambda: space.update({name: before[name] for name in changes()}))


def _class(cls: type) -> _Saved:
    before = {key: x for key, x in vars(cls).items() if not isinstance(x, FunctionType | staticmethod)}

    def keys() -> Iterator[str]:
        return (key for key in before if not _same(before[key], vars(cls).get(key, _ABSENT)))

    def restore() -> None:
        for key in list(keys()):
            setattr(cls, key, before[key])

    return _Saved(lambda: [f"{cls.__name__}.{key}" for key in keys()], restore)


def _generator(generator: Any, name: str) -> _Saved:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        read, write = (lambda: bits.state), functools.partial(setattr, bits, "state")
    elif hasattr(generator, "get_state"):
        read, write = generator.get_state, generator.set_state
    elif isinstance(generator, random.SystemRandom):
        return _Saved(list, list)
    else:
        read, write = generator.getstate, generator.setstate
    return _value(read, write, lambda a, b: pickle.dumps(a) == pickle.dumps(b), name, is_random=True)
