"""Replaying a proof, and binding it to the models that it is said to be about."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire
from rewrite.capturing import LOCK
from rewrite.proving.backward import COMPARED, with_gradients
from rewrite.proving.results import aligned, conflict, nesting
from rewrite.proving.sides import Call
from rules import checker, proof_file
from rules.conventions import sizes_covered
from rules.proof import Proof, ProofError


def check(
    proof: Proof | str | os.PathLike[str],
    left: Any = None,
    right: Any = None,
    args: tuple[Any, ...] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> tuple[str, ...]:
    """Replay a proof with no search, and return all that it rests on. A file may state facts and axioms of its own.

    Raises `ProofError` if the proof is wrong, or is about other models than these.
    """
    if isinstance(proof, str | os.PathLike):
        proof = proof_file.load(proof)
    if not isinstance(proof, Proof):
        hint = ' Only an "equal" verdict has one, as .proof' if proof is None or hasattr(proof, "proof") else ""
        raise RewriteError(f"check needs a Proof or the path of one, not {type(proof).__name__}.{hint}")
    call = Call(args, kwargs, dynamic_shapes, compares_writes(proof))
    with LOCK:
        if COMPARED in proof.notes and (left, right) != (None, None):
            if left is None or right is None:
                raise RewriteError("a proof about gradients is checked against both its models, or against neither")
            graphs = call.capture(left), call.capture(right)
            (left, right), call = with_gradients((left, right), proof, call, graphs)
        require_about(
            proof, *(None if model is None else call.capture(model, proof.conventions) for model in (left, right))
        )
        return resting_on(proof, checker.check(proof))


def compares_writes(proof: Proof) -> bool:
    return all(graph.meta.get("writes", True) for graph in (proof.left, proof.right))


def resting_on(proof: Proof, assumptions: Iterable[str]) -> tuple[str, ...]:
    """The checker's assumptions, with what the graphs' inputs and results add to them."""
    return (sizes_covered(proof.left, proof.right), *assumptions, *nesting(proof.left, proof.right))


def _over_the_reals(graph: Hypergraph) -> Hypergraph:
    """Without the marks that only tell generated code how to round and where NaN sorts. Older proofs have none."""

    def unmarked(wire: Wire, operands: list[Array]) -> Array | None:
        if isinstance(wire.op, ops.Divisor):
            return Wire(ops.Constant(wire.op.type, wire.op.value)).array
        if isinstance(wire.op, ops.TopK):
            return Wire(ops.TopK(wire.op.k, wire.op.stable), operands, wire.batch_rank).array
        return None

    return graph.rebuild(unmarked)


def require_about(proof: Proof, left: Hypergraph | None = None, right: Hypergraph | None = None) -> None:
    """Raise `ProofError` unless these are the proof's two sides, with their results under the same keys."""
    for side, given, graph in (("left", left, proof.left), ("right", right, proof.right)):
        if given is None:
            continue
        given = aligned(graph, given)
        if given.digest != graph.digest and _over_the_reals(given).digest != graph.digest:
            raise ProofError(
                f"the proof is about another {side} side: it has {graph!r} with digest {graph.digest[:12]}, "
                f"and this model is {given!r} with digest {given.digest[:12]}"
            )
        if reason := conflict(graph, given):
            raise ProofError(f"the proof is about another {side} side. With this model on the right, {reason}")
    if left and right and (reason := conflict(proof.left, proof.right)):
        raise ProofError(reason)
