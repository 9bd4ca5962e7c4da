"""The model that a form came from, for the calls that the form was not made for."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from rewrite.lowering.weights import fetch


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
        self._model = model if is_torch else None

    @property
    def can_run(self) -> bool:
        return self._model is not None

    def __deepcopy__(self, memo: object) -> Original:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": None}

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model with the weights that `module` has now."""
        owner, replaced = owner_of(self._model), {}
        if isinstance(owner, nn.Module):
            held = [*owner.named_parameters(remove_duplicate=False), *owner.named_buffers(remove_duplicate=False)]
            ours = ((name, value, fetch(module, name.split("."))) for name, value in held)
            replaced = {f"owner.{name}": new for name, old, new in ours if new is not None and new is not old}
        call = _Call(self._model)
        return torch.func.functional_call(call, replaced, args, kwargs) if replaced else call(*args, **kwargs)


def _is_term(model: object) -> bool:
    return type(model).__module__.startswith("hypergraph.")
