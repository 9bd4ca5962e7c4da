"""Forward hooks on the activations that a form keeps."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.capturing import nest_activation, private


class Part(nn.Module):
    """Stands where a submodule of the original was, and holds its weights. It is never called."""

    kept = False

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        if not self.kept:
            warnings.warn("this hook will not fire: pass its submodule's path in keep= to optimize", stacklevel=2)
        return super().register_forward_hook(*args, **kwargs)


def part(root: nn.Module, path: str) -> Any:
    """The tables are filled directly, as a name may be any text, and may hide a method."""
    for name in path.split(".") if path else ():
        held = private.submodules(root)
        if held.get(name) is None:
            held[name] = Part()
        root = held[name]
    return root


class Hooks:
    """Calls the hooks of the original's submodules, and those of the form's own, once the whole form has run."""

    def __init__(self, graph: Hypergraph, keep: Sequence[str], original: object) -> None:
        self.counts = {name: len(graph.activations[name]) for name in keep}
        self._trees = Hypergraph((), (), meta={"activation_trees": graph.meta.get("activation_trees", {})})
        self._original = original if isinstance(original, nn.Module) and keep else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_original": None}

    def fire(self, module: nn.Module, results: list[Tensor]) -> list[Tensor]:
        """The results end with the activations. Returns those before them."""
        count = len(results) - sum(self.counts.values())
        values = iter(results[count:])
        for name, length in self.counts.items():
            tensors, path = list(itertools.islice(values, length)), name.partition("@")[0]
            output, versions = nest_activation(self._trees, name, tensors), _versions(tensors)
            originals = [] if self._original is None else [self._original.get_submodule(path)]
            for owner in (*originals, part(module, path)):
                for key, hook in list(private.forward_hooks(owner).items()):
                    takes_keywords = key in private.forward_hooks_with_kwargs(owner)
                    answer = hook(owner, (), {}, output) if takes_keywords else hook(owner, (), output)
                    if (answer is not None and answer is not output) or _versions(tensors) != versions:
                        raise RewriteError(
                            f"a hook changed the result of {path}, which a form can only show. Register the hook "
                            "on the model and optimise without keep=, so that the change becomes part of the form."
                        )
        return results[:count]


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [private.version(x) for x in tensors if not x.is_inference()]
