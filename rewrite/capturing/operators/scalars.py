"""Python numbers that the graph computes: sizes, functions of sizes, and the results of `Tensor.item`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from hypergraph import build as b
from hypergraph.errors import RewriteError
from hypergraph.index import Index
from hypergraph.wire import Array
from rewrite.capturing.operators.elementwise import power
from rewrite.capturing.operators.registry import Context
from rewrite.capturing.positional import convert
from rewrite.capturing.sizes import SizeError


def scalar_call(context: Context, name: str, args: Sequence[Any], example: Any) -> Any:
    """A size as an index expression, and any other number as an array with no axes."""
    if isinstance(example, int | float) and name not in ("item", "_local_scalar_dense"):
        return example
    if isinstance(example, torch.SymBool) and name not in ("item", "_local_scalar_dense"):
        # export refuses to branch on one of these, so only its assertions read it.
        return None
    if isinstance(example, torch.SymInt):
        try:
            return context.sizes.of(example)
        except SizeError:
            if not any(isinstance(x, Array) for x in args) or name.startswith("sym_"):
                raise
    dtype = "float64" if isinstance(example, torch.SymFloat | float) else "int64"
    if name in ("item", "_local_scalar_dense"):
        return convert(context.detach(args[0]).reshape(()), dtype)

    def array(x: Any) -> Array:
        if isinstance(x, Array | Index):
            return convert(x if isinstance(x, Array) else b.position((), x), dtype)
        return b.constant(context.exact(x) if isinstance(x, float) else x, dtype)

    functions: dict[str, Any] = {"add": b.add, "sub": b.sub, "mul": b.mul, "neg": b.neg, "truediv": b.divide}
    functions["sym_float"] = lambda x: x
    if dtype == "float64":
        functions |= {f"_sym_{f}": lambda x, f=f: b.pointwise(f, x) for f in ("sqrt", "sin", "cos", "tanh")}
        functions |= {"sym_sqrt": functions["_sym_sqrt"], "pow": power}
    with contextlib.suppress(KeyError):
        return functions[name](*map(array, args))
    raise RewriteError(f"{name} of a Python number that varies is not understood. Keep the number in a tensor.")
