"""The model that a form came from, for the calls that the form was not made for."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from rewrite.capturing.private import tensor_at


def owner_of(model: object) -> object:
    """A method stands for its module."""
    return getattr(model, "__self__", model)


class _Call(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        # In a tuple, the model is not a second submodule beside its owner.
        self.owner, self.held = owner_of(model), (model,)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.held[0](*args, **kwargs)


class Original:
    """A copy of a form shares its original. A pickle has none, as the model's code may not be there to load."""

    def __init__(self, model: Any) -> None:
        is_torch = callable(model) and not isinstance(model, torch.export.ExportedProgram) and not _is_term(model)
        self._model: Any = model if is_torch else None
        owner = owner_of(model)
        modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
        self._paths = [name.split(".") for name in _tensor_names(owner)] if modules else []
        self._fused = [m for m in modules if isinstance(m, nn.MultiheadAttention) and m.batch_first]
        self._evaluating = [m for m in modules if not m.training]

    @property
    def can_run(self) -> bool:
        return self._model is not None

    @property
    def has_fast_path(self) -> bool:
        """Whether, without gradients, torch may run attention layers by fused calls that it hides from a trace."""
        return any(not m.training for m in self._fused) and not any(m.training for m in self._evaluating)

    def __deepcopy__(self, memo: object) -> Original:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": None, "_fused": [], "_evaluating": []}

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model with the weights that `module` has now."""
        owner, replaced = owner_of(self._model), {}
        if isinstance(owner, nn.Module):
            for path in self._paths:
                if (own := tensor_at(module, path)) is not None and own is not tensor_at(owner, path):
                    replaced[".".join(["owner", *path])] = own
        if replaced:
            return torch.func.functional_call(_Call(self._model), replaced, args, kwargs)
        return self._model(*args, **kwargs)


def _tensor_names(module: Any) -> list[str]:
    held = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return [name for name, _ in held]


def _is_term(model: object) -> bool:
    return type(model).__module__.startswith("hypergraph.")
