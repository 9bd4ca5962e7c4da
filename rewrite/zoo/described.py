"""The decoder that a `.cyb` file describes."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from hypergraph import Axis, FormatError, Term, add, elementwise, fork, identity, layer_norm, linear, residual
from hypergraph.formats.cyb import Architecture
from hypergraph.terms.axes import Size, size_of
from hypergraph.terms.term import Configured
from rewrite.zoo import decoder
from rewrite.zoo.decoder import hidden, width

if TYPE_CHECKING:
    from hypergraph.formats.typed_graph import Measures


def model(given: Architecture, measures: Measures | None = None) -> Term:
    """`measures` supply those of D, H and L that are names. The notes say how each was rounded."""
    a, notes = _measured(given, measures) if measures else (given, [])
    groups = _groups(a) or a.H
    if isinstance(a.H, int) and isinstance(groups, int) and a.H % groups:
        raise FormatError(f"H = {a.H} heads cannot share {groups} key-value heads; make H a multiple of gqa_groups")
    if isinstance(a.D, int) and isinstance(a.H, int) and a.D % (2 * a.H):
        raise FormatError(
            f"D = {a.D} does not split into H = {a.H} heads of even width; make D a multiple of {2 * a.H}"
        )
    norm = decoder.norm(1e-6) if a.norm == "rms" else layer_norm(m=width)
    attend = decoder.attention(a.rope_theta)
    if a.ffn in ("swiglu", "geglu"):
        ffn = decoder.gated(activation="silu" if a.ffn == "swiglu" else "gelu")
    else:
        ffn = linear(width, hidden, name="up_proj") @ elementwise(a.ffn) @ linear(hidden, width, name="down_proj")
    if a.pre_norm:
        layer = (decoder.parallel if a.parallel else decoder.standard)(attend, ffn, norm)
    elif a.parallel:
        layer = residual(fork(ffn.named("mlp"), attend) @ add()) @ norm.named("post_attention_layernorm")
    else:
        first = residual(attend) @ norm.named("post_attention_layernorm")
        layer = first @ residual(ffn.named("mlp")) @ norm.named("post_feedforward_layernorm")
    body = decoder.language_model(decoder.stack(layer), norm if a.pre_norm else identity())
    d, h = Axis("D"), Axis("H")
    inner = body.sized(
        width=d, heads=h, layers="L", head_width=d // h, kv_heads=groups if _groups(a) else h, hidden=a.hidden or 4 * d
    )
    sizes: dict[str, Size] = {
        "D": a.D,
        "H": a.H,
        "L": a.L,
        "vocabulary": a.vocabulary,
        "tokens": a.tokens,
        "batch": a.batch,
    }
    return Configured(inner, tuple((name, size_of(size)) for name, size in sizes.items()), notes=tuple(notes))


def _groups(a: Architecture) -> int | str | None:
    return {"gqa": a.gqa_groups, "mqa": 1, "mha": None}[a.attention]


def _measured(a: Architecture, measures: Measures) -> tuple[Architecture, list[str]]:
    notes = []
    if isinstance(a.H, str):
        groups = _groups(a)
        step = groups if isinstance(groups, int) else 1
        a = dataclasses.replace(a, H=math.ceil(measures.types / step) * step)
        rounded = f", rounded up to a multiple of the {step} key-value heads" if measures.types != a.H else ""
        notes.append(f"H = {a.H}: the graph has {measures.types} edge types{rounded}")
    if isinstance(a.D, str):
        step = 2 * int(a.H)
        a = dataclasses.replace(a, D=max(1, round(measures.rank / step)) * step)
        notes.append(
            f"D = {a.D}: the graph's effective rank is {measures.rank:.2f}, rounded to a multiple of {step}, "
            "so that the heads have an even width"
        )
    if isinstance(a.L, str):
        # The tolerance keeps a whole ratio, such as that of 0.001 and 0.1, from rounding up.
        steps = math.ceil(math.log(a.epsilon) / math.log(a.kappa) - 1e-9)
        a = dataclasses.replace(a, L=max(1, measures.diameter * steps))
        notes.append(
            f"L = {a.L}: the graph's undirected diameter is {measures.diameter}, times {steps} steps "
            f"for epsilon = {a.epsilon} and kappa = {a.kappa}"
        )
    return a, notes
