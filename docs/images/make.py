"""Redraw the pictures in the README and the manual: `make images`."""

import dataclasses
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaModel

import hypergraph as h
import rewrite
from rewrite import zoo

HERE = Path(__file__).parent


def attention() -> str:
    heads, queries, keys, d = h.Axis("heads", 8), h.Axis("queries", 4096), h.Axis("keys", 4096), h.Axis("d", 64)
    scores = h.einsum("q d, k d -> q k", q=queries, k=keys, d=d) @ h.scale(d, -0.5)
    term = heads >> scores @ h.causal_mask() @ h.softmax() @ h.einsum("q k, k d -> q d", d=d)
    graph = term.graph()
    graph = dataclasses.replace(graph, meta={**graph.meta, "input_names": ["q", "k", "v"]})
    form = rewrite.optimize(graph, target="h100", backend="triton")
    return h.draw({"Attention, as written": graph, "The tiled form that optimize derives and proves equal": form.graph})


def llama_layer() -> str:
    config = LlamaConfig(
        num_hidden_layers=1,
        num_key_value_heads=8,
        intermediate_size=14336,
        attn_implementation="eager",
        use_cache=False,
    )
    with torch.device("meta"):
        model, tokens = LlamaModel(config).eval(), torch.zeros(1, 2048, dtype=torch.long)
    axes = {"tokens": 2048, "width": 4096, "kv": 1024, "heads": 32, "kv_heads": 8, "group": 4, "d": 128}
    return rewrite.draw(model, (tokens,), module="layers.0", axes=axes | {"hidden": 14336})


if __name__ == "__main__":
    pictures = {
        "attention": attention(),
        "llama_layer": llama_layer(),
        "deepseek_v3": h.draw(zoo.get("deepseek_v3", "published")),
    }
    for name, text in pictures.items():
        (HERE / f"{name}.svg").write_text(text + "\n", encoding="utf-8")
