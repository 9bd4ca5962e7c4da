"""The Python source of `jit` functions, whether Triton made them for its compiler or for its interpreter."""

from __future__ import annotations

import ast
import collections
import contextlib
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from hypergraph.ops import POINTWISE
from rewrite.lifting.errors import Unreadable

JIT = (JITFunction, InterpretedFunction)


def is_library(value: Any) -> bool:
    """Whether a module or function is part of Triton's language."""
    inner = value.fn if isinstance(value, JIT) else value
    module = inner.__name__ if inspect.ismodule(inner) else getattr(inner, "__module__", None)
    return isinstance(module, str) and module.startswith("triton.language")


def definition(kernel: Any) -> ast.FunctionDef:
    """The function's tree, with the line numbers of its file."""
    try:
        lines, first = inspect.getsourcelines(kernel.fn)
    except OSError:
        raise Unreadable(f"the source of {kernel.fn.__name__} cannot be found") from None
    decorators = next(k for k, line in enumerate(lines) if line.lstrip().startswith("def "))
    # The compiler reads `src`, which some libraries edit.
    (tree,) = ast.parse(getattr(kernel, "src", None) or textwrap.dedent("".join(lines[decorators:]))).body
    assert isinstance(tree, ast.FunctionDef)
    return ast.increment_lineno(tree, first + decorators - 1)


def series(call: ast.Call) -> tuple[str, ast.expr] | None:
    """A function and its operand, if a call is the optimiser's own spelling of it, which cannot cancel near zero."""
    match call.args:
        case [ast.Compare(left=ast.Call(args=[operand])), _, _]:
            for name in ("tanh", "expm1", "log1p"):
                spelling = ast.parse(str(POINTWISE[name].triton).format(f"({ast.unparse(operand)})"), mode="eval")
                if ast.dump(spelling.body) == ast.dump(call):
                    return name, operand
    return None


def surroundings(function: Any) -> Mapping[str, Any]:
    """The globals of a function, and what it closes over."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closed = {}
    for name, cell in cells:
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            closed[name] = cell.cell_contents
    return collections.ChainMap(closed, function.__globals__)


def is_constant(parameter: inspect.Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)
