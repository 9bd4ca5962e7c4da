"""`x.data = value`, which points a tensor at other memory. It is traced as a write to the tensor's own.

The two differ only for a tensor that shared the old memory, or shares the new. So none of those may be used again.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hypergraph.errors import RewriteError
from rewrite.capturing import private


class Assignment:
    def __init__(self, target: Tensor, value: Tensor, source: str) -> None:
        self._target, self._value, self._source = target, value, source
        self._later = {id(target): target}
        """The target, and the views of it that were made afterwards."""
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            raise self._refusal("it changes the tensor's shape or datatype. Assign to the attribute instead")
        target.detach().copy_(value.detach())

    def check(self, used: Any, made: Any = ()) -> None:
        for x in private.tree_leaves(used):
            if isinstance(x, Tensor) and id(x) not in self._later and self._is_affected(x):
                raise self._refusal("the tensor's old or new memory is used under another name. Clone that tensor")
        self._later |= {id(x): x for x in private.tree_leaves(made) if isinstance(x, Tensor) and self._is_affected(x)}

    def _is_affected(self, x: Tensor) -> bool:
        return private.share_storage(x, self._target) or private.share_storage(x, self._value)

    def _refusal(self, reason: str) -> RewriteError:
        return RewriteError(f"cannot capture the assignment to .data at {self._source}: {reason}.")


def changes_nothing(target: Tensor, value: Tensor) -> bool:
    """Whether `value` is the target's own data, as it is at the end of `x.data += y`."""
    layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (target, value)]
    return private.share_storage(target, value) and layouts[0] == layouts[1]
