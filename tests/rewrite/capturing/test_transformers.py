"""Capturing tiny transformers models."""

import pytest
import real_models
import torch
from captured import assert_agrees, captured_whole
from real_models import CONFIGS, DENSE
from torch.export import Dim

from hypergraph import build as b
from hypergraph import ops
from rewrite.capturing import Signature, capture
from rewrite.lowering import lower

TOKENS = torch.randint(32, (2, 7), generator=torch.Generator().manual_seed(0))
# These models work in float32 in places, whatever their weights' datatype.
TOLERANCE = 2e-5


def build(*args, **options):
    return real_models.build(*args, **options).double()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_is_captured_whole(name):
    captured_whole(build(name), TOKENS, tolerance=TOLERANCE)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_mask_is_a_predicate_at_every_length(attention):
    model = build("MistralModel", attention)
    graph = capture(model, (TOKENS,), dynamic_shapes=({0: Dim("batch"), 1: Dim("length", max=99)},))
    assert_agrees(graph, model, (TOKENS.repeat(2, 3),), tolerance=TOLERANCE)
    assert_agrees(graph, model, (TOKENS[:1, :1],), tolerance=TOLERANCE)
    assert [size.least for size in graph.sizes] == [1, 1]
    masks = [wire.op for wire in graph.wires if wire.dtype == "bool" and wire.shape and len(wire.shape) > 1]
    assert b.HOLDS in graph.wires
    assert {op for op in masks if op != ops.Map("eq")} == {ops.Map("and")}
    assert not any(isinstance(wire.op, ops.Defined) and wire.op.name == "cumsum" for wire in graph.wires)


def test_left_padding_and_a_loss():
    model = build("LlamaForCausalLM", "sdpa", DENSE, tie_word_embeddings=True)
    mask = torch.arange(7) >= torch.tensor([[0], [3]])
    kwargs = {"input_ids": TOKENS, "attention_mask": mask.long(), "labels": TOKENS.where(mask, -100)}
    graph = captured_whole(model, kwargs=kwargs, tolerance=TOLERANCE)
    assert graph.meta["aliases"] == {"lm_head.weight": "model.embed_tokens.weight"}
    assert Signature.of(graph).unflatten([TOKENS[0], TOKENS]).logits is TOKENS


def test_a_key_value_cache_goes_in_and_comes_out():
    model = build("LlamaModel", use_cache=True)
    with torch.no_grad():
        cache = model(TOKENS).past_key_values
    graph = captured_whole(model, TOKENS[:, :1], kwargs={"past_key_values": cache}, tolerance=TOLERANCE)
    assert cache.get_seq_length() == 7
    assert [x.shape[2] for x in graph.outputs[1:]] == [8, 8]


def test_the_meta_device_needs_no_memory():
    with torch.device("meta"):
        model, tokens = build("LlamaModel", hidden_size=1 << 16).bfloat16(), torch.zeros(1, 1 << 17).long()
    graph = capture(model, (tokens,))
    assert graph.opaque == ()
    assert b.HOLDS in graph.wires
    assert any("inv_freq" in line and "matched by name" in line for line in graph.assumptions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_in_their_default_implementation(dtype):
    model = real_models.build("MixtralModel", experts_implementation="grouped_mm").to(dtype)
    graph = capture(model, (TOKENS,))
    assert graph.opaque == ()
    got, tolerance = lower(graph, original=model).module(TOKENS)[0], 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(got, model(TOKENS)[0], rtol=tolerance, atol=tolerance)


def test_experts_in_a_loop():
    captured_whole(
        build("MixtralModel", experts_implementation="eager", num_hidden_layers=1), TOKENS, tolerance=TOLERANCE
    )


def test_work_grows_linearly_with_depth():
    def counts(layers):
        with torch.device("meta"):
            graph = capture(build("LlamaModel", num_hidden_layers=layers), (torch.zeros(1, 64).long(),))
        return len(graph.wires), len(graph.assumptions)

    (one, notes), (two, _), (six, more) = counts(1), counts(2), counts(6)
    assert (six - one, more) == (5 * (two - one), notes)
