"""Models that are Python code: `file.py:Name` and `package.module:Name`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hypergraph import RewriteError, Term

_folders: set[Path] = set()
"""Where the files that have run lie."""


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """A failure in the user's code is bad input, and is reported with its last line."""
    try:
        yield
    except RewriteError:
        raise
    except (Exception, SystemExit) as error:
        ours = os.path.dirname(__file__)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(("<", ours))]
        own = [f for f in frames if not f.filename.startswith((sys.prefix, sys.base_prefix))]
        where = f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
        raise RewriteError(f"{doing} failed: {type(error).__name__}: {str(error).strip()[:600]}{where}") from error


def find(spec: str) -> Any:
    """The object that `file.py:Name` or `package.module:Name` names."""
    place, _, path = spec.rpartition(":")
    if not place or not path:
        raise RewriteError(f"{spec!r} names nothing in the file. Write it as {spec.strip(':')}:Name.")
    found = module = _file(Path(place).resolve(), place) if place.lower().endswith(".py") else _module(place)
    for part in path.split("."):
        if not hasattr(found, part):
            own = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
            raise RewriteError(f"{place} has no {path!r}" + (f". It defines: {', '.join(own[:20])}" if own else ""))
        found = getattr(found, part)
    return found


def rules_of(spec: str) -> list[Any]:
    """The rules that a file defines at its top level, alone or in lists, or those that `file.py:Name` names."""
    from rewrite.proving.user_rules import Rule
    from rules.equations import Equation

    whole = spec.lower().endswith(".py")
    values = vars(_file(Path(spec).resolve(), spec)).values() if whole else [find(spec)]
    members = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    found = list(dict.fromkeys(x for x in members if isinstance(x, Rule | Equation)))
    wrapped = [rule.sides for rule in found if isinstance(rule, Rule)]
    if not found:
        raise RewriteError(f"{spec} has no rule. Define one as rewrite.Rule(function, example) or with @equation.")
    return [rule for rule in found if rule not in wrapped]


def instantiate(spec: str, sizes: Mapping[str, int]) -> tuple[Any, set[str]]:
    """The model that an object is or makes, and the sizes that went to its parameters."""
    import torch

    torch.manual_seed(0)
    found = find(spec)
    if isinstance(found, torch.nn.Module | Term) or not callable(found):
        return found, set()
    try:
        parameters = list(inspect.signature(found).parameters.values())
    except (TypeError, ValueError):
        return found, set()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    given = {p.name: sizes[p.name] for p in named if p.name in sizes}
    missing = [p.name for p in named if p.default is p.empty and p.name not in given]
    if isinstance(found, type) and missing:
        raise RewriteError(
            f"{spec} needs the arguments {', '.join(missing)}. Give numbers with --size {missing[0]}=N, "
            "or name an instance, or a function that returns one."
        )
    if not isinstance(found, type) and (missing or any(p.kind is p.VAR_POSITIONAL for p in parameters)):
        return functools.partial(found, **given) if given else found, set(given)
    with users_code(f"making {spec}"):
        return found(**given), set(given)


@functools.cache
def _file(path: Path, place: str) -> ModuleType:
    if not path.is_file():
        raise RewriteError(f"there is no file {place}. Check the path.")
    _forget_neighbours(path.parent)
    name = path.stem
    while name in sys.modules or not name.isidentifier():
        name = f"{name}_" if name.isidentifier() else "model"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise RewriteError(f"{place} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    with users_code(f"running {place}"):
        spec.loader.exec_module(module)
    return module


def _forget_neighbours(folder: Path) -> None:
    """Two versions of a model may each import a `layers.py` from beside them, and must not share the first."""
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        origin = Path(getattr(getattr(module, "__spec__", None), "origin", None) or "")
        homes = [home for home in _folders if home != folder]
        if any(origin == home / f"{top}.py" or origin.is_relative_to(home / top) for home in homes) and (
            (folder / f"{top}.py").is_file() or (folder / top).is_dir()
        ):
            del sys.modules[name]
    _folders.add(folder)


def _module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise RewriteError(f"{name!r} is neither a .py file nor the name of a module")
    sys.path.append(os.getcwd())
    with users_code(f"importing {name}"):
        return importlib.import_module(name)
