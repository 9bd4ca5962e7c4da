"""Example inputs as the command line spells them: `f32[batch,128,64]`, or `mask=bool[2,128]` for a keyword."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hypergraph import ops
from hypergraph.errors import RewriteError
from rules.proof import Fact

DTYPES = {
    **{f"f{n}": f"float{n}" for n in (16, 32, 64)},
    "bf16": "bfloat16",
    **{f"i{n}": f"int{n}" for n in (8, 16, 32, 64)},
    "u8": "uint8",
    "bool": "bool",
}
_SPELLING = re.compile(r"(?:(\w+)=)?(\w+)\[(.*)\]")
_FIRST_EXAMPLE_SIZE = 7
"""Free sizes are traced at different values from here up, so that torch takes no two of them for one."""


@dataclass(frozen=True)
class Input:
    keyword: str | None
    dtype: str
    shape: tuple[int | str, ...]

    @staticmethod
    def parse(text: str) -> Input:
        match = _SPELLING.fullmatch("".join(text.split()))
        if match is None:
            raise RewriteError(f"cannot read --input {text!r}. Write a datatype and a shape, as in 'f32[2,128,64]'.")
        dtype = DTYPES.get(match[2].lower(), match[2].lower())
        if dtype not in DTYPES.values():
            raise RewriteError(f"--input {text!r} has the datatype {match[2]!r}. Use one of {', '.join(DTYPES)}.")
        sizes = match[3].removesuffix(",").split(",") if match[3] else []
        for size in sizes:
            if not re.fullmatch(r"[1-9][0-9]{0,17}|[A-Za-z_][A-Za-z_0-9]*", size):
                raise RewriteError(f"--input {text!r} has the size {size!r}. Use a positive whole number or a name.")
        return Input(match[1], dtype, tuple(int(size) if size.isdigit() else size for size in sizes))

    def sized(self, sizes: Mapping[str, int]) -> Input:
        return Input(self.keyword, self.dtype, tuple(sizes.get(n, n) if isinstance(n, str) else n for n in self.shape))


@dataclass(frozen=True)
class Example:
    """What `capture` takes beside the model."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None

    @property
    def options(self) -> dict[str, Any]:
        return {"kwargs": self.kwargs, "dynamic_shapes": self.dynamic_shapes}

    def respecting(self, facts: Iterable[Fact]) -> Example:
        """The example with its random values given the signs that `--assume` states. A proof may use no other."""
        tensors = [*self.args, *self.kwargs.values()]
        for fact in facts:
            if isinstance(fact.wire.op, ops.Input):
                number = int(fact.wire.op.name)
                size = tensors[number].masked_fill(tensors[number] == 0, 1)
                size = size.abs() if size.is_floating_point() else size
                tensors[number] = -size if fact.sign in ("negative", "nonpositive") else size
        args, rest = tensors[: len(self.args)], tensors[len(self.args) :]
        return Example(tuple(args), dict(zip(self.kwargs, rest, strict=True)), self.dynamic_shapes)


def example_of(inputs: Sequence[Input], device: str) -> Example:
    """Floats are normal, and integers are 0 or 1, which are valid as indices. A named size stays free."""
    import torch

    inputs = sorted(inputs, key=lambda x: x.keyword is not None)
    keywords = [x.keyword for x in inputs if x.keyword]
    if len(set(keywords)) < len(keywords):
        raise RewriteError("two --input options have the same keyword")
    names = list(dict.fromkeys(n for x in inputs for n in x.shape if isinstance(n, str)))
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for x in inputs:
        shape = [n if isinstance(n, int) else _FIRST_EXAMPLE_SIZE + 2 * names.index(n) for n in x.shape]
        try:
            tensor = torch.empty(shape, dtype=getattr(torch, x.dtype), device="meta" if device == "meta" else "cpu")
            if tensor.is_floating_point():
                tensors.append(tensor.normal_(generator=generator).to(device))
            else:
                tensors.append(tensor.random_(2, generator=generator).to(device))
        except RuntimeError:
            raise RewriteError(
                f"there is no room for an input of {x.dtype}{shape}. Make it smaller, or pass --device meta."
            ) from None
    dims = {name: torch.export.Dim(name, min=1) for name in names}
    shapes = tuple({k: dims[n] for k, n in enumerate(x.shape) if isinstance(n, str)} for x in inputs)
    count = len(inputs) - len(keywords)
    return Example(tuple(tensors[:count]), dict(zip(keywords, tensors[count:], strict=True)), shapes if names else None)


def settings_of(texts: Sequence[str], option: str) -> dict[str, str]:
    """`NAME=VALUE` options. Several may share one, with commas between them."""
    pairs = [part.partition("=") for text in texts for part in text.split(",")]
    for name, sign, value in pairs:
        if not (name.strip() and value.strip()):
            raise RewriteError(
                f"cannot read {option} {name + sign + value!r}. Write a name and a value, as in width=64."
            )
    return {name.strip(): value.strip() for name, _, value in pairs}


def sizes_of(texts: Sequence[str]) -> dict[str, int]:
    settings = settings_of(texts, "--size")
    for name, value in settings.items():
        if not re.fullmatch(r"[0-9][0-9_]{0,17}(?<!_)", value) or "__" in value:
            raise RewriteError(f"--size {name}={value} needs a whole number that is not negative")
    return {name: int(value) for name, value in settings.items()}
