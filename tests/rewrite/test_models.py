"""Whole models through `rewrite.optimize`: the module stands in for the model in every way that it is used."""

import collections
import copy
import dataclasses
import functools
import pickle

import pytest
import torch
import transformers
from captured import Holder, tensors_of
from real_models import CONFIGS, DENSE, TEXT, build, tokens
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import rewrite
from rewrite import RewriteError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
optimize = functools.partial(rewrite.optimize, timeout=600)  # So that a busy machine finds the same forms.


def left_padded(length, pads):
    return (torch.arange(length) >= torch.tensor(pads)[:, None]).long()


def effects_of(module, args, kwargs, gradients):
    """All that one seeded call gives, and all that it leaves behind."""
    module, args, kwargs = copy.deepcopy((module, args, kwargs))
    torch.manual_seed(1)
    with torch.set_grad_enabled(gradients):
        result = module(*args, **kwargs)
    outputs = tensors_of(result)
    if gradients:
        sum((x * torch.randn(x.shape)).sum() for x in outputs if x.requires_grad).backward()
    grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in module.named_parameters()}
    flat = torch.cat([grads[name].flatten() for name in sorted(grads)])
    return type(result), (outputs, flat / flat.norm().clamp_min(1), module.state_dict(), tensors_of((args, kwargs)))


def assert_drop_in(module, model, *args, gradients=True, tolerance=1e-4, **kwargs):
    (kind, got), (wanted_kind, wanted) = (effects_of(m, args, kwargs, gradients) for m in (module, model))
    assert kind is wanted_kind
    assert_close(got, wanted, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def gpt2():
    """With tied weights, keyword inputs and a loss."""
    model, x = build("GPT2LMHeadModel", config=TEXT), tokens(3, 256)
    kwargs = {"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x}
    return model, kwargs, optimize(model, kwargs=kwargs)


def test_keywords_a_dataclass_result_and_tied_weights(gpt2):
    model, kwargs, form = gpt2
    assert form.cost.peak_bytes < form.original_cost.peak_bytes / 2
    rewrite.check(form.proof)
    assert_drop_in(form.module, model, **kwargs)
    state = form.module.state_dict(keep_vars=True)
    assert list(state) == list(model.state_dict())
    assert state["lm_head.weight"] is state["transformer.wte.weight"] is model.lm_head.weight


@pytest.mark.parametrize("gradients", [False, True])
def test_rows_that_left_padding_masks_entirely(gpt2, gradients):
    model, kwargs, form = gpt2
    padded = kwargs | {"attention_mask": left_padded(256, [0, 100, 256])}
    assert_drop_in(form.module, model, gradients=gradients, **padded)


@pytest.mark.parametrize(("name", "attention"), [("BloomModel", "eager"), ("GPT2Model", "sdpa")])
def test_padding_under_other_masks(name, attention):
    model, x = build(name, attention), tokens(3, 128)
    form = optimize(model, (x,), kwargs={"attention_mask": torch.ones_like(x)})
    assert_drop_in(form.module, model, x, attention_mask=left_padded(128, [0, 50, 128]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model, x = build("GPT2Model", initializer_range=0.5).to(dtype), tokens(2, 32)
    kwargs = {"attention_mask": left_padded(32, [0, 9])}
    form = optimize(model, (x,), kwargs=kwargs, target="h100", backend="torch")
    assert "library attention" in form.label
    assert_drop_in(form.module, model, x, gradients=False, tolerance=16 * torch.finfo(dtype).eps, **kwargs)


def test_a_copy_a_pickle_a_conversion_and_an_export(gpt2):
    model, kwargs, form = gpt2
    assert_drop_in(pickle.loads(pickle.dumps(form.module)), model, **kwargs)
    assert_close(*(copy.deepcopy(m).to(torch.float64)(**kwargs).logits for m in (form.module, model)))
    assert copy.deepcopy(form.module).to("meta")(**{k: x.to("meta") for k, x in kwargs.items()}).logits.is_meta
    padded = kwargs | {"attention_mask": left_padded(256, [0, 100, 256])}
    for strict in (False, True):
        exported = torch.export.export(form.module, (), kwargs, strict=strict).module()
        assert_close(exported(**padded).logits, model(**padded).logits)


def test_training_with_dropout_follows_the_seed():
    model, x = build("GPT2LMHeadModel", config=TEXT).train(), tokens(2, 1024)
    kwargs = {"input_ids": x, "labels": x.masked_fill(x < 9, -100)}
    form = optimize(model, kwargs=kwargs)
    assert "tiled" in form.label
    assert_drop_in(form.module, model, **kwargs)
    with pytest.raises(RewriteError, match="made with the model in train mode"):
        form.module.eval()(**kwargs)


def test_batch_norm_updates_its_statistics():
    config = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    model, x = build("ResNetForImageClassification", config=config).train(), torch.randn(4, 3, 24, 24)
    assert_drop_in(optimize(model, (x,)).module, model, x)


def test_one_form_decodes_with_a_growing_cache():
    model, x = build("LlamaForCausalLM", config=DENSE, use_cache=True), tokens(2, 10)
    with torch.no_grad():
        cache, expected = model(x[:, :7]).past_key_values, model(x).logits
    shapes, past = torch.export.ShapesCollection(), Dim("past", max=8)
    for layer in cache.layers:
        shapes[layer.keys] = shapes[layer.values] = {2: past}
    step = optimize(model, (x[:, :1],), kwargs={"past_key_values": cache}, dynamic_shapes=shapes).module
    assert cache.get_seq_length() == 7
    assert_drop_in(step, model, x[:, :1], past_key_values=cache)
    with torch.no_grad():
        for k in (7, 8):
            assert_close(step(x[:, k : k + 1], past_key_values=cache).logits[:, 0], expected[:, k])
        with pytest.raises(RewriteError, match=r"past is 9, but this form covers sizes from \d to 8"):
            step(x[:, 9:], past_key_values=cache)


def test_a_static_cache_is_written_in_place():
    model, x = build("LlamaForCausalLM", config=DENSE, use_cache=True), tokens(2, 7)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    with torch.no_grad():
        model(x, past_key_values=cache)
    form = optimize(model, (x[:, :1],), kwargs={"past_key_values": cache})
    assert_drop_in(form.module, model, x[:, 1:2], gradients=False, past_key_values=cache)


@dataclasses.dataclass
class Log:
    seen: list
    totals: dict
    steps: int = 0


def test_what_the_model_stores_in_its_arguments():
    pair = collections.namedtuple("Pair", "value rest")

    def forward(module, x, log):
        x.mul_(2)
        log.seen.append(module.layer(x))
        log.totals["sum"] = log.totals.pop("old") + x.sum()
        log.steps += 1
        return pair(x + 1, {"none": None, "list": [2 * log.seen[-1]]})

    model, x, log = Holder(forward, layer=nn.Linear(3, 2)), torch.ones(3), Log([torch.ones(2)], {"old": torch.ones(())})
    module = optimize(model, (x, log)).module
    assert_drop_in(module, model, x, log)
    seen = log.seen
    assert module(x, log).rest["none"] is None
    assert (log.seen is seen, len(seen), log.totals, log.steps) == (True, 2, {"sum": 7}, 1)
    with pytest.raises(RewriteError, match="argument 1 is not as it was"):
        module(x, log)


def test_one_form_serves_every_batch_and_length():
    model, x = build("MistralModel"), tokens(2, 1000)
    form = optimize(model, (x,), dynamic_shapes=({0: Dim("batch", max=4), 1: Dim("length", max=1024)},))
    assert "tiled" in form.label
    for shape in ((1, 1), (4, 3), (3, 333), (1, 1024)):
        assert_drop_in(form.module, model, tokens(*shape))
    with pytest.raises(RewriteError, match="length is 1025, but this form covers sizes from 1 to 1024"):
        form.module(tokens(1, 1025))
    with pytest.raises(RewriteError, match=r"should be torch\.int64"):
        form.module(x.int())


@pytest.mark.parametrize(
    ("name", "attention", "padded", "keys"),
    [
        ("GPT2Model", "eager", True, "range(0, 4096,"),
        ("MistralModel", "sdpa", False, "range(max(0, tile3 - 512), tile3 + tile3_len,"),
    ],
)
def test_kernels_skip_the_tiles_that_the_models_mask_hides(name, attention, padded, keys):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "max_position_embeddings": 4096, "sliding_window": 512}
    with torch.device("meta"):
        model, x = build(name, attention, CONFIGS[name] | sizes).bfloat16(), torch.zeros(2, 4096).long()
    form = optimize(model, (x,), kwargs={"attention_mask": x} if padded else {}, target="h100", backend="triton")
    (reduction,) = [loop for loop in form.to_json()["loops"] if "carrying 3" in loop]
    assert keys in reduction
    assert form.cost.seconds < form.original_cost.seconds


@pytest.mark.parametrize("training", [False, True])
def test_torch_compile(training):
    torch.compiler.reset()
    model, x = build("GPT2LMHeadModel", config=TEXT).train(training), tokens(2, 12)
    twin = copy.deepcopy(model)
    losses = []
    for module in (model, torch.compile(twin, backend="rewrite")):
        torch.manual_seed(0)
        with torch.set_grad_enabled(training):
            losses.append(module(input_ids=x, attention_mask=left_padded(12, [0, 3]), labels=x).loss)
        if training:
            losses[-1].backward()
    assert_close(*losses)
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])


def test_names_from_the_model_stay_text():
    names = ['a"); raise SystemExit #', "b'\nraise SystemExit\\", "torch", "é\u2028{0}", '"""']
    layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
    model = Holder(lambda m, **xs: {key: m.layers[key](x).softmax(-1) for key, x in xs.items()}, layers=layers)
    kwargs = {name: torch.randn(3, 4) for name in names}
    form = optimize(model, kwargs=kwargs, dynamic_shapes={name: {0: Dim("torch")} for name in names})
    assert form.source.isascii()
    assert_drop_in(form.module, model, **kwargs)
