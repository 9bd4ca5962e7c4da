"""Running a copy of the user's model, so that the model, its inputs and the random state stay as they were."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hypergraph.errors import RewriteError
from rewrite.capturing import state_of
from rewrite.capturing.kernels import interpreting
from rewrite.capturing.lock import seeded
from rewrite.capturing.python_state import PythonState
from rewrite.capturing.signature import take_apart


class CannotRun(RewriteError):
    """A model could not be run. The message says why."""


@dataclass(frozen=True)
class Outcome:
    """The tensors that a call leaves behind."""

    outputs: list[Tensor]
    """Those that it returns, and then the new ones that it stores in its arguments."""
    inputs: list[Tensor]
    state: dict[str, Tensor]
    """The parameters and all the buffers."""


def run_copy(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    state: Mapping[str, Tensor],
    convert: Callable[[Tensor], Tensor],
) -> Outcome:
    """Call a copy of a model that has the weights in `state`. `convert` makes the copy of each tensor."""
    if type(model).__module__.startswith("hypergraph."):
        raise CannotRun("it is a graph, and not torch code")
    inputs: list[Tensor] = []
    take_apart([*args, *kwargs.values()], inputs)
    try:
        model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        given = {id(own): state[name] for name, own in reversed(state_of(model).items()) if name in state}
        copies: dict[int, Any] = {}
        for own in (*inputs, *_tensors_of(getattr(model, "__self__", model))):
            value = given.get(id(own), own)
            if value.is_meta:
                raise CannotRun("its tensors are on the meta device")
            if id(own) not in copies:
                tensor = convert(value.detach().to(own.device))
                copies[id(own)] = nn.Parameter(tensor, own.requires_grad) if isinstance(own, nn.Parameter) else tensor
        with restoring(model), seeded(), interpreting(), warnings.catch_warnings(action="ignore"):
            model, args, kwargs = copy.deepcopy((model, args, dict(kwargs)), copies)
            outputs: list[Tensor] = []
            held: list[Tensor] = []
            take_apart(model(*args, **kwargs), outputs)
            take_apart([*args, *kwargs.values()], held)
    except CannotRun:
        raise
    except (Exception, SystemExit) as error:  # A model may refuse a datatype, a value or being copied in any way.
        raise CannotRun(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}") from error
    inputs = [copies[id(x)] for x in inputs]
    known = set(map(id, [*inputs, *outputs]))
    outputs += {id(x): x for x in held if id(x) not in known}.values()
    owner = getattr(model, "__self__", model)
    buffers = dict(owner.named_buffers(remove_duplicate=False)) if isinstance(owner, nn.Module) else {}
    return Outcome(outputs, inputs, buffers | state_of(model))


@contextlib.contextmanager
def restoring(code: object) -> Iterator[None]:
    """Put back the lists, attributes and globals that some code can reach. A copy of a function shares its closure."""
    state = PythonState(code)
    try:
        yield
    finally:
        state.restore()


def widened(tensor: Tensor) -> Tensor:
    """A copy, in float64 if it holds floats."""
    wide = torch.float64 if tensor.is_floating_point() else torch.complex128 if tensor.is_complex() else tensor.dtype
    return tensor.detach().to(wide, copy=True)


def _tensors_of(model: Any) -> Iterator[Tensor]:
    if isinstance(model, nn.Module):
        yield from model.parameters()
        yield from model.buffers()
        yield from (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
