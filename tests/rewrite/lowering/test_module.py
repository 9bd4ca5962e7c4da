import copy
import pickle
import re
import subprocess
import sys

import lowering_cases as cases
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from hypergraph import build as b
from hypergraph.errors import RewriteError
from hypergraph.graph import Origin
from rewrite.capturing import capture
from rewrite.lowering import lower
from rewrite.lowering.module import load


def lowered(model, *args, dynamic_shapes=None, **options):
    return lower(capture(model, args, dynamic_shapes=dynamic_shapes), original=model, **options).module


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(2, 2)
        self.register_buffer("gain", torch.rand(4))
        self.register_buffer("offset", torch.rand(4), persistent=False)

    def forward(self, tokens):
        return {"logits": self.head(self.norm(self.embed(tokens)) * self.gain + self.offset)}


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.a, self.b = (nn.Parameter(torch.randn(shape)) for shape in [(6, 6), (2, 6), (6, 2)])

    def forward(self, x):
        merged = self.base + self.b @ self.a
        return F.linear(x, merged), merged


TOKENS = torch.tensor([[1, 5, 2], [0, 6, 6]])


def test_it_shares_the_state_of_the_original():
    model = Tied()
    module = lowered(model, TOKENS)
    ours, theirs = (m.state_dict(keep_vars=True) for m in (module, model))
    assert list(ours) == list(theirs) and all(ours[key] is theirs[key] for key in ours)
    module.load_state_dict(Tied().state_dict())
    assert_close(module(TOKENS), model(TOKENS))
    assert_close(*(torch.autograd.grad(m(TOKENS)["logits"].sum(), model.embed.weight) for m in (module, model)))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: torch.export.export(m, (TOKENS,)).module()],
)
def test_it_survives(change, freeze):
    module = lowered(Tied(), TOKENS, freeze=freeze)
    with torch.no_grad():
        assert_close(module(TOKENS), change(module)(TOKENS))
        assert_close(change(module)(TOKENS), module(TOKENS))


def test_a_tiled_form_can_be_exported():
    module, args = lower(cases.flash_attention(2, 20, 4)).module, tuple(torch.randn(3, 2, 20, 4))
    assert_close(torch.export.export(module, args).module()(*args), module(*args))


def test_an_exported_program_is_an_original():
    program = torch.export.export(model := Tied(), (TOKENS,))
    module = lower(capture(program), original=program).module
    assert module.state_dict().keys() == model.state_dict().keys()
    assert_close(module(TOKENS), model(TOKENS))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_follows_a_conversion(dtype):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)), torch.randn(3, 4)
    module = copy.deepcopy(lowered(model, x)).to(dtype)
    assert_close(module(x.to(dtype)), model.to(dtype)(x.to(dtype)))
    assert module.to("meta")(x.to("meta", dtype)).is_meta


def test_it_refuses_a_conversion_that_would_lose_an_upcast():
    x = torch.randn(3, 4)
    module = lowered(lambda x: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True)).to(x.dtype), x)
    with pytest.raises(RewriteError, match=r"made for torch\.float32"):
        module(x.half())


def test_it_guards_shapes_datatypes_and_ranges():
    length = torch.export.Dim("length", min=2, max=9)
    module = lowered(model := Tied(), TOKENS, dynamic_shapes=({1: length},))
    assert_close(module(TOKENS.repeat(1, 3)), model(TOKENS.repeat(1, 3)))
    for bad, message in [(TOKENS.repeat(1, 4), "2 to 9"), (TOKENS[:1], r"\[2, 3\]"), (TOKENS.int(), "int64")]:
        with pytest.raises(RewriteError, match=message):
            module(bad)
    with pytest.raises(RewriteError, match="dimension"):
        module(TOKENS[0])


def test_it_guards_the_mode_only_where_that_matters():
    x = torch.randn(3, 4)
    lowered(nn.Linear(4, 4), x).eval()(x)
    with pytest.raises(RewriteError, match="eval mode"):
        lowered(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), x).train()(x)


def test_it_guards_a_buffer_that_was_taken_as_a_mask():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril())

        def forward(self, x):
            return x.masked_fill(self.mask, 0)

    module = lowered(Masked(), x := torch.randn(4, 4))
    module(x)
    module.load_state_dict({"mask": torch.eye(4, dtype=torch.bool)})
    with pytest.raises(RewriteError, match="buffer mask"):
        module(x)


def test_updates_are_written_back():
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.gain = nn.BatchNorm1d(4), nn.Parameter(torch.rand(4))

        def forward(self, x):
            return self.norm(x.mul_(self.gain)).sin()

    model, x = Writes(), torch.randn(5, 4)
    module, found = lowered(copy.deepcopy(model), x.clone()), []
    for m in (module, model):
        m(given := x.clone()).sum().backward()
        found.append((given, m.gain.grad, m.state_dict()))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_large_intermediates_are_overwritten_only_without_autograd():
    def model(x):
        y = x.exp()
        return (y.sin() * y).tanh() + y.T.cos()

    x = torch.randn(256, 256, requires_grad=True)
    module = lowered(model, x)
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (module, model)), atol=1e-3, rtol=1e-3)
    with torch.no_grad(), torch.profiler.profile() as profile:
        assert_close(module(x), model(x))
    assert "aten::tanh_" in {event.name for event in profile.events()}


def test_an_opaque_call_runs():
    x = torch.randn(3, 3)
    model = lambda x: torch.linalg.qr(x.sin())[1] + torch.linalg.matrix_exp(x)  # noqa: E731
    assert capture(model, (x,)).opaque
    assert_close(lowered(model, x)(x), model(x))


def test_frozen_work_is_done_once_for_each_state():
    model, x = Lora(), torch.randn(3, 6)
    module = lowered(model, x, freeze=True)
    with torch.no_grad():
        module(x)[1].zero_()
        with torch.profiler.profile() as profile:
            module(x)
        assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == 1
        for change in (lambda: None, lambda: module.load_state_dict(Lora().state_dict()), lambda: model.a.mul_(2)):
            change()
            assert_close(module(x), model(x))
        assert_close(module.double()(x.double()), model(x.double()))
    assert_close(*(torch.autograd.grad(m(x.double())[0].sum(), model.a) for m in (module, model)))


def test_weights_are_created_when_there_is_no_original():
    x = b.argument(0, (2, 3))
    y = b.add(b.matmul(x, b.weight("layer.w", (3, 50))), b.weight("bias", (50,)))
    result = lower(cases.graph_of([x], y, meta={"initial": {"layer.w": ["uniform", 0.1], "bias": ["constant", 2]}}))
    weights = dict(result.module.named_parameters())
    assert 0.05 < weights["layer.w"].abs().max() <= 0.1 and weights["bias"].eq(2).all()
    assert result.module(torch.ones(2, 3)).requires_grad
    huge = cases.graph_of([x], b.matmul(x, b.weight("w", (3, 1 << 32))))
    assert lower(huge).module.w.is_meta


def test_names_stay_text():
    names = ['a"); raise SystemExit #', "b'\n\\", "torch", "for", "é\ud800", "1", "forward", "dtype", "{0}"]
    x = b.argument(0, (3,))
    y = b.add(x, *(b.weight(name, (3,)) for name in names))
    origins = {y.wire: Origin("x = 1\nraise", "m\rraise SystemExit", '"""\\')}
    tiled = cases.over(names[0], 3, 2, lambda i, n: y.narrow(0, i, n))
    result = lower(cases.graph_of([x], tiled, origins=origins, meta={"input_names": [names[1]]}))
    assert result.source.isascii()
    assert_close(result.module(torch.zeros(3)), torch.full((3,), float(len(names))))


def test_the_source_runs_alone(tmp_path):
    model = Tied()
    (tmp_path / "fast.py").write_text(lower(capture(model, (TOKENS,))).source)
    torch.save((model.state_dict(), TOKENS, model(TOKENS)["logits"]), tmp_path / "case.pt")
    script = (
        "import sys, torch, fast; state, x, y = torch.load('case.pt');"
        "torch.testing.assert_close([fast.forward(state, x), fast.Model(state)(x)], [y, y]);"
        "assert not {'rewrite', 'hypergraph'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_an_unknown_backend_is_refused():
    with pytest.raises(RewriteError, match="choose from torch"):
        lower(cases.recurrence(2, 2), backend="tvm")


def test_the_file_starts_with_the_model_in_its_own_names():
    def model(x, w):
        hidden = (x @ w.T).relu()
        return hidden.softmax(-1)

    source = lower(capture(model, (torch.ones(2, 3), torch.ones(4, 3))), own_calls="all", account=["a\nb"]).source
    assert re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE) == [
        *("forward", "expect", "dtype_of", "blank_weight", "Model")
    ]
    assert "# a\\nb\n" in source and "matmul = x @ w.T" in source and "hidden = torch.relu(matmul)" in source


def test_a_generated_model_does_not_run_on_weights_that_were_never_loaded():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    generated = load(lower(capture(model, (x,))).source).Model()
    generated.load_state_dict({"weight": model.weight}, strict=False)
    with pytest.raises(RewriteError, match="bias was never loaded"):
        generated(x)
    generated.load_state_dict(model.state_dict())
    torch.testing.assert_close(generated(x), model(x))
