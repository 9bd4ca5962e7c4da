"""What a trace does not record is kept, listed as an assumption, or refused. Nothing is left behind."""

import functools
import pathlib
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captured import Holder, assert_agrees, captured_whole
from torch import nn
from torch.autograd import Function
from torch.compiler import is_compiling
from torch.export import Dim

import rewrite
from hypergraph.errors import RewriteError
from rewrite.capturing import capture, private
from rewrite.lowering import lower

X = torch.randn(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def function_of(forward, backward, **more):
    members = {"forward": forward, "backward": backward, **more}
    return type("Custom", (Function,), {name: staticmethod(f) for name, f in members.items()}).apply


def saving(f):
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return f(x)

    return forward


def round_in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.round_()


def running_product(ctx, x):
    h = x.clone()
    h[1].mul_(h[0])
    ctx.save_for_backward(x)
    return h


def running_product_backward(ctx, g):
    (x,) = ctx.saved_tensors
    return torch.stack([g[0] + g[1] * x[1], g[1] * x[0], g[2]])


def scaled_gradient(x, factor):
    """The class is made anew at each call."""
    return function_of(lambda ctx, x: x, lambda ctx, g: g * factor)(x)


dirty = function_of(round_in_place, lambda ctx, g: g)
FUNCTIONS = {
    "derivative": function_of(saving(lambda x: x**3), lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g),
    "in_place_inside": function_of(running_product, running_product_backward),
    "straight_through": function_of(lambda ctx, x: x.round(), lambda ctx, g: g),
    "clipped": function_of(saving(torch.sign), lambda ctx, g: g * (ctx.saved_tensors[0].abs() < 1)),
    "reversal": function_of(lambda x: x, lambda ctx, g: -g, setup_context=lambda ctx, inputs, output: None),
    "right_only_at_first": lambda x: scaled_gradient(x, 1.0) * scaled_gradient(x, 0.5),
    "marks_dirty": lambda x: (dirty(y := x * 3), y)[1],
    "infinite": lambda x: scaled_gradient(x.masked_fill(x > 1, -torch.inf), 2.0).exp(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_custom_backward_is_kept(name):
    function, x = FUNCTIONS[name], X.clone().requires_grad_()
    graph = captured_whole(lambda x: function(x), X)
    assert any("backward of Custom" in line for line in graph.assumptions)
    for module in (lower(graph).module, rewrite.optimize(graph, (X,), cache=False).module):
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x, X) for f in (module, function)))


def hooked(register):
    model = nn.Sequential(nn.Identity(), nn.Tanh())
    getattr(model[1], register)(lambda *_: None)
    return model


def drawing(generator):
    return lambda x: x.tanh() if generator.random() < 2 else x


UNKEPT = {
    "backward of Custom": function_of(lambda ctx, x: x.tanh(), lambda ctx, g: g.clamp(-5, 5)),
    "backward of Custom ": function_of(lambda ctx, x: x.tanh(), lambda ctx, g: g.flip(0)),
    "backward hooks of 1": hooked("register_full_backward_hook"),
    "backward hooks of 1 ": hooked("register_full_backward_pre_hook"),
    "from random": drawing(random),
    "from numpy.random": drawing(np.random),
    "from generator": drawing(random.Random(0)),
    "from generator ": drawing(np.random.default_rng(0)),
}


@pytest.mark.parametrize("words", UNKEPT)
def test_what_a_graph_cannot_hold_is_listed_by_prove_and_refused_by_optimize(words):
    model = Holder(lambda m, x: m.f(x), f=UNKEPT[words])
    words = words.replace("of 1", "of f.1")
    verdict = rewrite.prove(model, torch.tanh, (X,))
    assert verdict.status == "equal" and any(words in line for line in verdict.assumptions)
    state = random.getstate()
    with pytest.raises(RewriteError, match=words):
        rewrite.optimize(model, (X,))
    assert random.getstate() == state


@pytest.mark.parametrize("ask", [is_compiling, torch.compiler.is_exporting, lambda: torch.compiler.is_compiling() == 1])
def test_the_path_that_runs_is_the_one_captured(ask):
    assert captured_whole(lambda x: x * 2 if ask() else x * 3, X).assumptions == ()
    assert is_compiling() is False


def test_a_path_that_only_export_takes_is_an_assumption():
    graph = captured_whole(lambda x: x.relu() if is_compiling() or (x < 0).any() else x, X)
    assert re.search(r"being compiled or exported, which it asks at test_behaviours.py:\d+", graph.assumptions[0])


@pytest.mark.parametrize("ask", [lambda x: torch.is_grad_enabled(), lambda x: x.requires_grad])
def test_a_branch_on_gradients_is_an_assumption(ask):
    (line,) = capture(lambda x: x * 2 if ask(x) else x, (X,)).assumptions
    assert "whether or not gradients are needed" in line


CALLS = 0


def count_calls():
    global CALLS
    CALLS += 1


STATE = {
    "seen": ([], lambda m, x: m.seen.append(x)),
    "seen['last']": ({"last": []}, lambda m, x: m.seen["last"].append(x)),
    "seen.last": (types.SimpleNamespace(last=None), lambda m, x: setattr(m.seen, "last", x)),
    "seen ": (np.zeros(1), lambda m, x: np.add(m.seen, 1, out=m.seen)),
    "phase": (None, lambda m, x: setattr(m, "phase", "warm")),
    "CALLS": (None, lambda m, x: count_calls()),
}


@pytest.mark.parametrize("name", STATE)
def test_state_outside_tensors_is_listed_and_put_back(name):
    seen, change = STATE[name]
    model = Holder(lambda m, x: (change(m, x), x * 2)[1], seen=seen)
    before = repr((vars(model), CALLS))
    (line,) = capture(model, (X,)).assumptions
    assert f"attribute {name.strip()};" in line
    assert repr((vars(model), CALLS)) == before and model.seen is seen


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4)])
@pytest.mark.parametrize("fails", [False, True])
def test_no_cache_keeps_a_fake_tensor(cache, fails):
    mask, sizes = cache(lambda n: torch.ones(n, 4).tril()), cache(lambda n: n)

    def model(x):
        y = x * mask(sizes(len(x)))
        return -y if fails and y.sum() > 0 else y

    with pytest.raises(RewriteError) if fails else torch.no_grad():
        capture(model, (X,))
    assert sizes.cache_info().currsize == 1
    assert type(model(X)) is torch.Tensor


def test_a_spelling_that_holds_only_at_some_sizes_is_not_used():
    def cross(a, b):
        return torch.cross(a, b)

    graph = capture(cross, (X.T[:, :3], X.T[:, :3]), dynamic_shapes=[{0: Dim("n", min=2)}] * 2)
    assert_agrees(graph, cross, (X[:, :3], X[:, 1:]))


@pytest.mark.parametrize("seed", [lambda: torch.manual_seed(1), lambda: torch.default_generator.manual_seed(12345)])
def test_a_seed_inside_the_model_is_refused(seed):
    state, setter = torch.get_rng_state(), torch.manual_seed
    with pytest.raises(RewriteError, match="sets the random seed"):
        capture(lambda x: (seed(), F.dropout(x))[1], (X,))
    assert torch.equal(torch.get_rng_state(), state) and torch.manual_seed is setter


def test_a_saved_graph_names_no_folder(tmp_path):
    graph = capture(lambda x: (torch._assert_async((x < 99).all()), x.sin())[1], (X,))
    rewrite.save(graph, tmp_path / "graph.json")
    text = (tmp_path / "graph.json").read_text()
    assert "test_behaviours.py" in text and str(pathlib.Path(__file__).parent) not in text


def test_a_private_interface_that_has_changed_is_refused_with_the_version(monkeypatch):
    monkeypatch.delattr(torch.nn.Module, "_get_backward_hooks")
    with pytest.raises(RewriteError, match=f"torch {re.escape(torch.__version__)}.*_get_backward_hooks"):
        capture(nn.Tanh(), (X,))
    with pytest.raises(RewriteError, match="_schema"):
        private.schema(object())


def test_only_one_module_names_torchs_private_interfaces():
    modules = "modules|parameters|buffers|forward_hooks|forward_pre_hooks|non_persistent_buffers_set"
    pattern = re.compile(rf"torch(\.\w+)*\._[a-zA-Z]|\._(schema|version|{modules})\b|\.node\.(expr|shape_env|hint)")
    package = pathlib.Path(rewrite.__file__).parent
    users = {str(path.relative_to(package)) for path in package.rglob("*.py") if pattern.search(path.read_text())}
    generate_files = {"capturing/opaque.py", "lowering/runtime.py", "proving/script.py"}
    assert users - generate_files == {"capturing/private.py"}
