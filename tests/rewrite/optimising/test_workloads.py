import programs
import pytest
import torch
from workloads import WORKLOADS

import rewrite
from hypergraph import ops

LESS_WORK = {"mla_decode": 20, "linear_attention": 20, "lora_linear": 1.9, "last_token_logits": 100, "dense_moe": 6}
LESS_WORK |= {"outer_product_mean": 5, "pooled_projection": 100, "softcap_window_attention": 4, "document_attention": 6}
LESS_WORK |= {"causal_linear_attention": 20, "one_hot_moe": 6, "edge_messages": 20}
STREAMED = """causal_attention softcap_window_attention lm_head_loss gaussian_kernel_sum alibi_attention sink_attention
differential_attention additive_attention graph_attention contrastive_loss distillation_loss late_interaction
nearest_code chamfer_distance gravity z_loss""".split()


def on_meta(name, **sizes):
    with torch.device("meta"):
        return WORKLOADS[name](**sizes)


@pytest.mark.parametrize("name", dict.fromkeys([*LESS_WORK, *STREAMED]))
def test_the_known_gain_is_found_at_full_size(name):
    workload = on_meta(name)
    form = rewrite.optimize(workload.model, workload.args)
    rewrite.check(form.proof)
    assert form.cost.flops * LESS_WORK.get(name, 0) < form.original_cost.flops
    assert name not in STREAMED or 5 * form.cost.peak_bytes < form.original_cost.peak_bytes


def test_latent_attention_is_absorbed_for_one_query_and_not_for_thousands():
    for queries, absorbed in ((1, True), (4096, False)):
        workload = on_meta("mla_decode", queries=queries)
        graph = rewrite.optimize(workload.model, workload.args).graph
        readers = [w for w in graph.wires if graph.weights["up"] in w.inputs]
        assert all(graph.inputs[1] not in w.inputs for w in readers) == absorbed


SMALL = {"sink_attention": [203], "document_attention": [203], "distillation_loss": [70, 700], "z_loss": [1500, 6000]}
SMALL |= {"causal_linear_attention": [512], "one_hot_moe": [64], "edge_messages": [800], "convolution_norm": []}


@pytest.mark.parametrize("name", SMALL)
def test_a_form_has_the_values_and_gradients_of_its_workload(name):
    torch.manual_seed(0)
    workload = WORKLOADS[name](*SMALL[name])
    model, args = workload.model, tuple(x.requires_grad_(x.is_floating_point()) for x in workload.args)
    target = "cpu" if name == "z_loss" else programs.cramped()
    form = rewrite.optimize(model, args, target=target, freeze=workload.freeze)
    assert form.steps
    leaves = [x for x in (*args, *model.parameters()) if x.requires_grad]
    want, got = model(*args), form.module(*args)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(*(torch.autograd.grad(y.square().mean(), leaves) for y in (got, want)), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def test_flash_attention_is_derived_with_a_running_maximum_and_empty_tiles_skipped():
    workload = on_meta("causal_attention").to("meta", torch.bfloat16)
    form = rewrite.optimize(workload.model, workload.args, target="h100", backend="triton")
    assert "associativity: split reduction, with a running maximum" in form.steps
    assert not any(w.op.label == "attention" for w in form.graph.wires)
    (inner,) = {w.op for w in form.graph.wires if isinstance(w.op, ops.Scan) and w.op.carries}
    assert inner.carries == 3 and not isinstance(inner.highs[0], int)
    assert form.source.count("@triton.jit\ndef kernel") == 1


def test_a_long_reduction_is_shared_out_where_tiles_are_few():
    workload = on_meta("lm_head_loss", n=512).to("meta", torch.bfloat16)
    form = rewrite.optimize(workload.model, workload.args, target="h100", backend="triton")
    rewrite.check(form.proof)
    assert "associativity: share reduction" in form.steps


def test_the_backward_pass_stores_no_large_intermediate():
    workload = WORKLOADS["softcap_window_attention"](640)
    args = tuple(x.requires_grad_() for x in workload.args)
    module, saved = rewrite.optimize(workload.model, args).module, {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        module(*args)
    assert sum(saved.values()) < 4 * sum(x.nbytes for x in args) / 3 < 8 * 640 * 640 * 4 / 2
