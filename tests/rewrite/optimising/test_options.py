import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from workloads import WORKLOADS

import rewrite
from rewrite import RewriteError
from rewrite.optimising import calibration, segments, trial


@pytest.fixture
def stack():
    torch.manual_seed(0)
    layers = nn.Linear(32, 256, bias=False), nn.Linear(256, 8, bias=False), nn.Tanh()
    return nn.Sequential(*layers), (torch.randn(2000, 32),)


def test_a_form_says_which_activations_survive(stack):
    form = rewrite.optimize(*stack, backend="torch")
    assert form.activations == ("1", "2") and form.lost_activations == ("0",)
    with pytest.warns(UserWarning, match="keep="):
        form.module.get_submodule("0").register_forward_hook(print)


def test_hooks_fire_on_kept_activations(stack):
    model, args = stack
    form, seen = rewrite.optimize(model, args, keep=["0", "[2]"], backend="torch"), []
    assert not form.lost_activations
    rewrite.check(form.proof, model, form.graph, args)
    hidden, want = model[0](*args), model(*args)
    module = pickle.loads(pickle.dumps(copy.deepcopy(form.module)))
    module.get_submodule("0").register_forward_hook(lambda _, __, y: seen.append(y))
    torch.testing.assert_close(module(*args), want)
    model[2].register_forward_hook(lambda _, __, y: seen.append(y))
    form.module(*args)
    torch.testing.assert_close(seen, [hidden, want])


@pytest.mark.parametrize("hook", [lambda _, __, y: y * 2, lambda _, __, y: y.zero_()])
def test_a_hook_that_changes_an_activation_is_refused(stack, hook):
    module = rewrite.optimize(*stack, keep="0").module
    module.get_submodule("0").register_forward_hook(hook)
    with pytest.raises(RewriteError, match="changed the result of 0"):
        module(*stack[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["3"]}, "no activation '3'"),
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"backend": "xla"}, "no backend"),
        ({"timeout": 0}, "positive"),
        ({"memory_limit": 10}, "no form fits"),
        ({"measure": True, "target": "h100"}, "cannot time"),
    ],
)
def test_bad_options_are_named(stack, options, message):
    with pytest.raises(RewriteError, match=message):
        rewrite.optimize(*stack, **options)


def test_a_memory_limit_gives_a_form_that_fits():
    with torch.device("meta"):
        workload = WORKLOADS["gaussian_kernel_sum"](1024)
    free = rewrite.optimize(workload.model, workload.args, backend="torch")
    limit = free.cost.peak_bytes / 3
    bounded = rewrite.optimize(workload.model, workload.args, memory_limit=limit)
    assert bounded.cost.peak_bytes <= limit


@pytest.mark.parametrize("transposed", [False, True])
def test_a_memory_limit_counts_what_the_library_holds(transposed):
    """torch stores all the scores if the widths differ, or if the keys' rows are strided."""

    def attention(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k.mT if transposed else k, v)

    shapes = [(700, 8), (8, 700), (700, 8)] if transposed else [(700, 8), (700, 8), (700, 4)]
    args = tuple(torch.randn(1, 2, *shape) for shape in shapes)
    module = rewrite.optimize(attention, args, memory_limit=1 << 20, backend="torch").module
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        module(*args)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) <= 1 << 20


def test_fused_chains_are_in_the_proof():
    def block(x, gain):
        return nn.functional.silu(nn.functional.rms_norm(x, (24,), gain)) * x

    args = torch.randn(50, 24), torch.randn(24)
    form = rewrite.optimize(block, args, backend="triton")
    assert form.source.count("@triton.jit") == len({w.op for w in form.graph.wires if w.op.label == "chain"}) == 1
    assert any(note.startswith("agrees with the original") for note in form.notes)
    rewrite.check(form.proof, block, form.graph, args)


def test_threads_get_the_forms_that_one_would_and_leave_the_seed_alone():
    examples = [(torch.ones(n, 8), torch.ones(8, 900)) for n in (901, 902)]
    graphs = [rewrite.capture(lambda x, y: (x @ y).softmax(-1) @ y.T, args) for args in examples]

    def source(k):
        return rewrite.optimize(graphs[k], examples[k], cache=False).source

    seed = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(source, [0, 0, 1, 1])) == [source(0)] * 2 + [source(1)] * 2
    assert torch.equal(seed, torch.get_rng_state())


def test_the_source_does_not_depend_on_hashing():
    code = """if True:
        import rewrite, torch
        def model(q, k, v, w):
            return ((q @ w @ k.mT).tanh() + q.sum(-1, keepdim=True)).softmax(-1) @ v
        args = [torch.empty(n, 16, device="meta") for n in (3000, 3000, 3000, 16)]
        print(rewrite.optimize(model, tuple(args), cache=False).source)
    """
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", code], env=env) for env in environments)
    assert first == second


def test_measuring_has_the_last_word_and_leaves_the_model_alone():
    model, args = nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 4), nn.BatchNorm1d(4)), (torch.randn(900, 8),)
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert rewrite.optimize(model, args).label != "the original"
    clock = iter(range(1000, 0, -1))
    with mock.patch("rewrite.optimising.measuring.seconds_per_call", lambda run, _: (run(), next(clock))[1]):
        form = rewrite.optimize(model, args, measure=True)
    timed = [note for note in form.notes if note.startswith("measured")]
    assert len(timed) > 1 and timed[-1].endswith(form.label) and form.measured_seconds == next(clock) + 1
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, seed))


def test_tile_sizes_are_timed_once_and_the_choice_is_kept():
    def attention(q, k, v):
        return (q @ k.mT).tanh().softmax(-1) @ v

    args = tuple(torch.randn(2, 640, 16) for _ in "qkv")
    predicted = rewrite.optimize(attention, args, backend="c")
    clock = mock.Mock(side_effect=[3.0, 2.0, 1.0] * 3)
    with mock.patch.multiple("rewrite.optimising.measuring", can_tune=lambda _: True, seconds_per_call=clock):
        first, second = (rewrite.optimize(attention, args, backend="c", timeout=600) for _ in range(2))
    assert clock.call_count == 9 and first.source == second.source != predicted.source
    assert any("timed on this device before" in note for note in second.notes)
    torch.testing.assert_close(second.module(*args), attention(*args))


def test_forms_differ_in_substance_and_come_cheapest_first():
    workload = WORKLOADS["causal_attention"](1024)
    found = rewrite.forms(workload.model, workload.args)
    labels, seconds = [form.label for form in found], [form.cost.seconds for form in found]
    assert len(set(labels)) == len(labels) >= 3 and "the original" in labels and seconds == sorted(seconds)
    for form in found:
        rewrite.check(form.proof)


def test_when_the_time_runs_out_the_form_says_so(stack):
    form = rewrite.optimize(*stack, timeout=1e-6)
    assert any("time limit reached" in note for note in form.notes)
    torch.testing.assert_close(form.module(*stack[1]), stack[0](*stack[1]))


def test_repeated_layers_are_searched_once():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.LayerNorm(16), nn.Linear(16, 256), nn.Linear(256, 16), nn.GELU(), nn.Linear(16, 16)
            )

        def forward(self, x):
            return x + self.body(x)

    def searches(depth):
        explore = segments.Explorer.explore
        with (
            torch.device("meta"),
            mock.patch.object(segments.Explorer, "explore", autospec=True, side_effect=explore) as spy,
        ):
            form = rewrite.optimize(nn.Sequential(*(Layer() for _ in range(depth))), (torch.randn(999, 16),))
        assert form.cost.flops < form.original_cost.flops / 3
        return spy.call_count

    assert searches(8) == searches(24)


class TestCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))

    def is_cached(self, form):
        return any("from the cache" in note for note in form.notes)

    def test_a_second_run_does_not_search(self, stack):
        first = rewrite.optimize(*stack)
        with mock.patch.object(segments, "explore", side_effect=AssertionError):
            second = rewrite.optimize(*stack)
        assert not self.is_cached(first) and self.is_cached(second) and second.source == first.source
        rewrite.check(second.proof, stack[0], second.graph, stack[1])

    def test_a_cached_form_is_tried_on_each_example(self, stack):
        model, (x,) = stack
        rewrite.optimize(model, (x,))
        with mock.patch.object(trial, "_compare", side_effect=trial.Unsafe("it overflows")):
            form = rewrite.optimize(model, (x * 1000,))
        assert self.is_cached(form) and form.label == "the original"

    def test_a_search_that_the_clock_stopped_is_not_kept(self, stack):
        with mock.patch("rewrite.optimising.optimiser._SEARCH_SHARE", 0):
            rewrite.optimize(*stack)
        assert not self.is_cached(rewrite.optimize(*stack))

    @pytest.mark.parametrize("options", [{"target": "a100"}, {"freeze": True}, {"keep": ["0"]}, {"cache": False}])
    def test_other_options_are_searched_anew(self, stack, options):
        rewrite.optimize(*stack)
        assert not self.is_cached(rewrite.optimize(*stack, **options))

    @pytest.mark.parametrize(
        "damage", [lambda x: x[:300], lambda x: b"", lambda x: b"\xff" + x, lambda x: x.replace(b"256", b"255")]
    )
    def test_a_damaged_entry_is_recomputed(self, stack, tmp_path, damage):
        first = rewrite.optimize(*stack)
        (path,) = tmp_path.iterdir()
        path.write_bytes(damage(path.read_bytes()))
        again = rewrite.optimize(*stack)
        assert not self.is_cached(again) and again.source == first.source
        assert self.is_cached(rewrite.optimize(*stack))

    def test_a_folder_that_cannot_be_written_is_reported(self, stack, tmp_path, monkeypatch):
        (tmp_path / "file").touch()
        monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path / "file" / "cache"))
        assert any(note.startswith("not cached") for note in rewrite.optimize(*stack).notes)

    def test_the_cpu_is_measured_once(self, monkeypatch):
        usual = calibration.rates()
        monkeypatch.delenv("REWRITE_CALIBRATE")
        with mock.patch.object(calibration, "_measured", wraps=calibration._measured) as measured:
            found = [(calibration._calibrated.cache_clear(), calibration.rates())[1] for _ in range(2)]
        assert measured.call_count == 1 and found[0] == found[1] and found[0].keys() == usual.keys()


def test_compiled_loops_take_fewer_steps_over_pointwise_work():
    def pull(x, y):
        return (x[:, None] - y).abs().sum(-1).tanh().sum(-1)

    args = tuple(torch.empty(4096, 8, device="meta") for _ in "xy")
    plain, compiled = (rewrite.optimize(pull, args, backend=name) for name in ("torch", "inductor"))
    assert plain.label.startswith("tiled")
    assert compiled.label.startswith("tiled")
    assert compiled.cost.kernels < plain.cost.kernels / 2
