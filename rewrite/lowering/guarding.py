"""Code that holds for finite inputs only, behind a test, with an exact path for the others."""

from __future__ import annotations

import dataclasses

from rewrite.lowering.lowered import Lowered
from rewrite.lowering.merging import merged

_GUARD = '''\
def forward(weights, *inputs):
    """A result is constant for all finite inputs. The exact path keeps its NaNs, and its gradient of zero."""
    floats = [x for x in (*inputs, *weights.values()) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in floats)
    if needs_gradient or any(x.is_meta or not x.sum(dtype=torch.float32).isfinite() for x in floats):
        return forward_exact(weights, *inputs)
    return forward_finite(weights, *inputs)'''


def for_finite_inputs(fast: Lowered, exact: Lowered) -> Lowered:
    source = merged([exact.source, fast.source], ["forward_exact", "forward_finite"], _GUARD)
    weights = tuple(dict.fromkeys((*exact.program.weights, *fast.program.weights)))
    note = "work that a constant result makes dead is left out, unless an input is not finite or needs a gradient"
    program = dataclasses.replace(fast.program, source=source, weights=weights, folds=False, notes=(*fast.notes, note))
    return exact.running(program)
