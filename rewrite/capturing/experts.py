"""`for expert in hit.nonzero():`, the loop over the experts that some token chose.

How often it runs depends on the data, so it is traced as a loop over every position. That is right if a step for an
expert with no tokens changes nothing. What can be seen of this is checked: a step is skipped only where a count is
zero, nothing numbers the steps, and all that a step leaves behind is written at positions that a mask selects. The rest
is an assumption.
"""

from __future__ import annotations

import contextlib
import dis
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.traceback import annotate

from hypergraph.errors import RewriteError
from rewrite.capturing import private
from rewrite.capturing.operators.registry import operator_name, written_arguments

MAX_EXPERTS = 512
_WRITES_AT = {"index_add": 2, "index_copy": 2, "scatter_add": 2, "index_put": 1}
"""The operators that write at some positions, each with the number of the argument that holds those."""
_COUNTS = {"sum", "any", "amax", "count_nonzero", "bincount", "histc"}
_KEEPS_ZEROS = {"to", "_to_copy", "detach", "clone", "view", "reshape", "flatten", "squeeze"}
_IS_NOT_ZERO = {"gt": 0, "greater": 0, "ne": 0, "not_equal": 0, "ge": 1, "greater_equal": 1}
"""The comparisons that ask whether a count is not zero, each with the number that it compares with."""


class ExpertLoops:
    def __init__(self) -> None:
        self.sources: dict[str, None] = {}
        """The line of each such loop."""
        self.step = ""
        """Names the step that is running, if one is."""
        self._hits: dict[int, tuple[Tensor, int, Node | None]] = {}
        """Each result of nonzero, with the length of its mask and the node of that."""
        self._steps = 0

    def saw_nonzero(self, mask: Tensor, result: Any) -> None:
        if mask.dim() == 1 and isinstance(count := mask.shape[0], int) and count <= MAX_EXPERTS:
            self._hits[id(result)] = result, count, private.node_of(private.current_tracer(), mask)

    @contextlib.contextmanager
    def unrolling(self, place: Callable[[FrameType], str | None]) -> Iterator[None]:
        """`place` gives the user's line for a frame."""
        plain: Any = Tensor.__iter__

        def iterate(x: Tensor) -> Any:
            if id(x) not in self._hits or self.step:
                return plain(x)
            frame, (_, count, mask) = sys._getframe(1), self._hits[id(x)]
            source = place(frame) or ""
            if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "GET_ITER":
                raise _refusal(source, "it goes through a call, such as enumerate or zip, that may count its steps")
            if mask is None or not _is_a_count(mask):
                raise _refusal(source, "it may skip a position for another reason than that a count is zero")
            return self._every_position(count, source, frame)

        with mock.patch.object(Tensor, "__iter__", iterate):
            yield
        if self.step:
            raise _refusal(_source_of(self.step), "it ends early")

    def _every_position(self, count: int, source: str, frame: FrameType) -> Iterator[Tensor]:
        self.sources[os.path.basename(source)] = None
        numbers = {name: x for name, x in frame.f_locals.items() if type(x) in (int, float, bool)}
        for k in range(count):
            self._steps += 1
            self.step = f"{source} {self._steps}"
            with annotate({"step": self.step}):
                yield torch.tensor([k], device="cpu")
            now = frame.f_locals
            for name, x in numbers.items():
                if type(now.get(name)) is not type(x) or now[name] != x:
                    raise _refusal(source, f"the variable {name} depends on which steps it makes")
        self.step = ""

    def require_idle_steps(self, module: GraphModule) -> None:
        for node in module.graph.nodes if self.sources else ():
            if (step := _step_of(node)) and _outlives(node, step) and not _writes_a_selection(node):
                reason = f"the result of {operator_name(node.target)} depends on which steps it makes"
                raise _refusal(_source_of(step), reason)


def _is_a_count(node: Node) -> bool:
    """Whether a mask holds just where some count is not zero."""
    name = operator_name(node.target) if node.op == "call_function" else ""
    if name in _KEEPS_ZEROS or (name in _IS_NOT_ZERO and node.args[1] == _IS_NOT_ZERO[name]):
        return _is_a_count(node.all_input_nodes[0])
    return name in _COUNTS


def _source_of(step: str) -> str:
    return step.rpartition(" ")[0]


def _step_of(node: Node) -> str | None:
    return (node.meta.get("custom") or {}).get("step")


def _outlives(node: Node, step: str) -> bool:
    """Whether a value is read after its step, or is written to a tensor from before it."""
    if not isinstance(node.meta.get("val"), Tensor):
        return False
    if isinstance(node.target, private.OpOverload) and written_arguments(node.target):
        memory = node.all_input_nodes[0]
        while _step_of(memory) == step and memory.all_input_nodes and _is_view(memory):
            memory = memory.all_input_nodes[0]
        if _step_of(memory) != step:
            return True
    return any(_step_of(user) != step and isinstance(user.meta.get("val", node), Tensor | Node) for user in node.users)


def _is_view(node: Node) -> bool:
    source, value = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    return not isinstance(source, Tensor) or (isinstance(value, Tensor) and private.share_storage(source, value))


def _writes_a_selection(node: Node) -> bool:
    argument = _WRITES_AT.get(operator_name(node.target).removesuffix("_"))
    positions = [x.meta["val"] for x in private.tree_leaves(node.args[argument]) if x] if argument else []
    return any(x.dtype == torch.bool or private.depends_on_data(x.numel()) for x in positions)


def _refusal(source: str, reason: str) -> RewriteError:
    return RewriteError(
        f"cannot capture the loop over the result of nonzero at {source}: {reason}. "
        "Loop over all positions, and choose with torch.where."
    )
