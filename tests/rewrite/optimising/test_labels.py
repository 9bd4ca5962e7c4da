import pytest
import torch
from torch import nn

import rewrite
from rules.calculation import entries


class Latent(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_up = nn.Linear(32, 128, bias=False)

    def forward(self, query, cache):
        return query @ self.k_up(cache).T


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.head = nn.Linear(16, 64), nn.Linear(64, 256)

    def forward(self, x):
        return self.head(self.up(x).relu())[-1]


@pytest.mark.parametrize(
    ("kind", "shapes", "words"),
    [
        (Latent, [(1, 128), (4096, 32)], ["k_up is folded into query", "the output of k_up is never computed whole"]),
        (Head, [(512, 16)], ["up is applied to 512× fewer rows", "the output of head is never computed whole"]),
    ],
)
def test_a_form_speaks_in_the_models_terms_and_no_step_repeats_itself(kind, shapes, words):
    with torch.device("meta"):
        form = rewrite.optimize(kind(), tuple(map(torch.empty, shapes)))
    assert all(part in form.label for part in words), form.label
    steps = entries(form.proof)
    sides = [[line.partition(" = ")[2] for line in step.lines[1:]] for step in steps]
    assert steps and all(len(set(pair)) == len(pair) for pair in sides)


def test_a_layer_after_a_loop_is_not_said_to_have_moved():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, use_cache=False, attn_implementation="eager")
    with torch.device("meta"):
        model, tokens = transformers.LlamaModel(config).eval(), torch.zeros(1, 4096).long()
    label = rewrite.optimize(model, (tokens,), kwargs={"attention_mask": tokens}, target="h100").label
    assert "tiled" in label and "folded" not in label
