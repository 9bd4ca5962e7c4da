import math

import pytest
import torch

import hypergraph as h
from hypergraph import AxisError, RewriteError
from rewrite import zoo
from rewrite.loading import build
from rewrite.zoo import deepseek_v3, llama, parallel_block

PUBLISHED = {
    "attention": 0,
    "transformer": 116_534_784,
    "convolution": 23_296,
    "llama": 8_030_261_248,
    "standard_block": 8_632_143_872,
    "parallel_block": 8_632_012_800,
    "mixture_of_experts": 46_702_792_704,
    "deepseek_v3": 671_026_404_352,
}


@pytest.mark.parametrize("name", zoo.NAMES)
def test_published_sizes(name):
    graph = zoo.get(name, "published").graph()
    assert sum(math.prod(wire.shape) for wire in graph.parameters.values()) == PUBLISHED[name]


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name != "attention"])
def test_a_step_of_training_lowers_the_loss(name):
    torch.manual_seed(0)
    term = zoo.get(name)
    module, (kind,) = build(term), term.dom
    shape = [axis.size for axis in kind.axes]
    x = torch.randint(kind.bound, shape) if kind.bound else torch.randn(shape)
    before = (module(x) - 1).square().mean()
    before.backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in module.parameters())
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert (module(x) - 1).square().mean() < before
    assert h.term_from(term.graph()).graph().digest == term.graph().digest


def test_dropout_follows_the_mode_and_lengths_may_stay_free():
    module = build("tokens" >> h.dropout(0.5) @ h.typed("m"), m=100)
    assert set(module(torch.ones(3, 100)).unique().tolist()) == {0, 2}
    assert torch.equal(module.eval()(torch.ones(7, 100)), torch.ones(7, 100))
    with pytest.raises(AxisError, match="settings width"):
        build(h.linear("width", 2))


def test_unknown_names_are_refused():
    with pytest.raises(RewriteError, match="it has: attention"):
        zoo.get("alpaca")
    with pytest.raises(RewriteError, match="small, published"):
        zoo.get("llama:huge")


def randomised(model):
    torch.manual_seed(0)
    for value in model.state_dict().values():
        value.normal_(0, 0.3)
    return model.eval()


def test_llama_loads_the_state_dict_of_transformers():
    transformers, s = pytest.importorskip("transformers"), llama.SMALL
    config = transformers.LlamaConfig(
        vocab_size=s["vocabulary"],
        hidden_size=s["width"],
        intermediate_size=s["hidden"],
        num_hidden_layers=s["layers"],
        num_attention_heads=s["heads"],
        num_key_value_heads=s["kv_heads"],
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    )
    theirs, ours = randomised(transformers.LlamaForCausalLM(config)), build(zoo.get("llama"))
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.randint(s["vocabulary"], (s["batch"], s["tokens"]))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("activation", "stretch"), [("silu", 40), ("gelu", 1)])
def test_deepseek_v3_matches_transformers(activation, stretch):
    transformers, s = pytest.importorskip("transformers"), deepseek_v3.SMALL
    yarn = {
        "rope_type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    config = transformers.DeepseekV3Config(
        vocab_size=s["vocabulary"],
        hidden_size=s["width"],
        intermediate_size=s["hidden"],
        num_hidden_layers=s["layers"],
        moe_intermediate_size=s["expert_hidden"],
        num_attention_heads=s["heads"],
        num_key_value_heads=s["heads"],
        n_routed_experts=s["experts"],
        num_experts_per_tok=s["active"],
        n_group=s["groups"],
        topk_group=s["active_groups"],
        kv_lora_rank=s["latent_rank"],
        q_lora_rank=s["query_rank"],
        qk_rope_head_dim=s["rotary_width"],
        qk_nope_head_dim=s["plain_width"],
        v_head_dim=s["value_width"],
        first_k_dense_replace=s["dense_layers"],
        hidden_act=activation,
        max_position_embeddings=4096 * stretch,
        rope_parameters={"rope_theta": 10000.0, **(yarn if stretch > 1 else {"rope_type": "default"})},
    )
    theirs, ours = (
        randomised(transformers.DeepseekV3ForCausalLM(config)),
        build(deepseek_v3.model(activation, stretch), **s),
    )
    state = theirs.state_dict()
    for name in [name for name in state if name.endswith("experts.gate_up_proj")]:
        path = name.removesuffix("gate_up_proj")
        state[path + "gate_proj.weight"], state[path + "up_proj.weight"] = state.pop(name).chunk(2, 1)
        state[path + "down_proj.weight"] = state.pop(path + "down_proj")
    ours.load_state_dict(state)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()
    tokens = torch.randint(s["vocabulary"], (s["batch"], s["tokens"]))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


def cached_pair(**changes):
    sizes = {name: size for name, size in parallel_block.SMALL.items() if name != "tokens"} | {"past": 5} | changes
    return parallel_block.last_row().sized(**sizes), parallel_block.decoded().sized(**sizes)


def test_cached_decoding_gives_the_last_row():
    full, step = (randomised(build(term)) for term in cached_pair())
    step.load_state_dict(full.state_dict())
    tokens = torch.randint(96, (2, 6))
    torch.testing.assert_close(step(tokens), full(tokens))
