"""`compare`. Each witness and each T is replayed on the modules themselves, in float64."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from cut_models import Apply, Attention, Cut, linear, mixed, same
from torch import nn
from torch.export import Dim

import hypergraph as h
import rewrite
from rewrite import RewriteError, compare


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def replay(found, left, right, x, mark=-1, prefix=same):
    """Check a finding's evidence against the two states."""
    models = {"left": copy.deepcopy(left).double().q, "right": copy.deepcopy(right).double().q}

    def value(name, args):
        state = models[name.split()[-2]](prefix(*args)).double()
        return state.select(mark, int(name.split()[1])) if name.startswith("mark") else state

    if witness := found.witness:
        still, moved = (torch.dist(*(value(name, args) for args in witness)) for name in (witness.same, witness.apart))
        assert still < 1e-9 and moved > 1e4 * still and moved > 0
        assert witness.distance == pytest.approx(moved.item())
    elif found == "equal" and x.is_floating_point():
        ours, theirs = (model(prefix(x.double())) for model in models.values())
        torch.testing.assert_close(found.translate(ours), theirs.detach(), atol=1e-4, rtol=1e-4)


def decided(left, right, x, **options):
    result = compare(left, right, (x,), cut="q", **options)
    for found in (result.shadow, result.marked):
        replay(found, left, right, x, options.get("mark", -1), options.get("prefix", same))
    json.dumps(result.to_json(), allow_nan=False)
    return result


def statuses(result):
    return result.shadow.status, result.marked.status


@pytest.mark.parametrize("shape", [(2,), (5, 2)])
def test_a_change_of_basis_keeps_the_shadow_and_not_the_marks(shape):
    plain, rotated = Cut(same, g=lambda s: s[..., 0]), Cut(mixed, g=lambda s: (s[..., 0] + s[..., 1]) / 2)
    result = decided(plain, rotated, torch.randn(shape))
    assert (result.syntax, result.graph, result.function) == ("different", "different", "equal")
    assert (result.shadow, result.marked) == ("equal", "different")
    assert result.shadow.T.tolist() == [[1, 1], [1, -1]]
    assert not result.shadow.assumptions
    assert "T = [[1, 1], [1, -1]]" in str(result)
    rewrite.check(result.function.proof, plain, rotated, (torch.randn(shape),))


def test_the_tensors_of_a_cut_are_its_marks():
    plain, rotated = Cut(lambda x: (x[0], x[1])), Cut(lambda x: (x[0] + x[1], x[0] - x[1]))
    result = compare(plain, rotated, (torch.randn(2, 3),), cut="q")
    assert statuses(result) == ("equal", "different")
    assert result.shadow.T.tolist() == [[1, 1], [1, -1]]
    assert compare(plain, rotated, (torch.randn(2, 3),), cut="q", mark=0).marked == "equal"


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: x.mean(0),
        lambda x: (torch.zeros(2, 2, dtype=x.dtype).softmax(-1) @ x)[0],
        lambda x: ((0 * x @ x.T).softmax(-1) @ x)[0],
    ],
)
def test_the_prefix_decides_whether_attention_equals_a_local_layer(attend):
    local, uniform, x = Cut(lambda x: x[0]), Cut(attend), torch.randn(2)
    assert decided(local, uniform, x, prefix=lambda x: torch.stack([x, x])).shadow == "equal"
    assert decided(local, uniform, x, prefix=torch.diag).shadow == "different"


@pytest.mark.parametrize("prefix", [lambda x: torch.stack([x, x]), torch.diag])
def test_both_prefixes_are_injective(prefix):
    assert compare(prefix, same, (torch.randn(2),)).shadow == "equal"


def test_a_prefix_keeps_its_own_weights_and_free_sizes():
    left, right, x = Cut(linear([[1, 0]])), Cut(linear([[0, 1]])), torch.randn(3, 1)
    options = {"cut": "q", "dynamic_shapes": ({0: Dim("n")},)}
    assert compare(left, right, (x,), prefix=linear([[1], [2]]), **options).shadow.T.tolist() == [[2]]
    result = compare(left, right, (x,), prefix=linear([[1], [0]]), **options)
    assert result.shadow == "different"
    assert any("n ≥" in note for note in result.function.assumptions)


def test_syntax_graph_and_function_are_ever_coarser():
    args = (torch.randn(3, 3), torch.randn(3, 3))

    def senses(other):
        result = compare(lambda x, y: x + y, other, args)
        return [result.syntax.status, result.graph.status, result.function.status].count("equal")

    others = [lambda a, b: a + b, lambda x, y: y + x, lambda x, y: x.T.T + y, lambda x, y: 2 * x + y - x, torch.sub]
    assert [*map(senses, others)] == [3, 2, 2, 1, 0]


def test_terms_are_cut_at_their_labels():
    f, g = h.elementwise("tanh").named("f"), h.elementwise("abs").named("g")
    result = compare((f @ g) * (g @ f), (f * g) @ (g * f), (torch.randn(3), torch.randn(3)))
    assert (result.syntax, result.graph, result.function) == ("different", "equal", "equal")
    assert compare(f @ g, f @ g, (torch.randn(3),), cut=("f", "g")).shadow == "different"
    assert "no value" in compare("n" >> f, "n" >> g).shadow.reason
    assert "no value" in compare(h.linear(3, 3, name="q"), f, (torch.randn(3),)).shadow.reason


def test_a_term_takes_its_weights_from_a_state():
    term, args = h.linear(2, 1, name="q") @ h.elementwise("relu"), (torch.randn(2),)
    states = [{"q.weight": torch.tensor([row])} for row in ([1.0, 2], [3.0, 6], [1.0, 0])]
    assert compare(term, term, args, cut="q", state=states[:2]).shadow.T.tolist() == [[3]]
    assert compare(term, term, args, cut="q", state=states[1:]).shadow == "different"
    assert rewrite.locality(term, args, state=states[2]).fields == [[0]]
    assert rewrite.accessibility(term, args, lambda x: x[0], cut="q", state=states[2]) == "equal"


INJECTIVE = {
    "tanh": torch.tanh,
    "leaky relu": F.leaky_relu,
    "selu": F.selu,
    "cube": lambda x: x**3,
    "atan": torch.atan,
    "residual": lambda x: x + x.tanh(),
    "batch norm": nn.BatchNorm1d(3).eval(),
    "both relus": lambda x: torch.stack([x.relu(), (-x).relu()], 1),
}
LOSSY = {
    "relu": F.relu,
    "negative slope": lambda x: F.leaky_relu(x, -0.5),
    "folded cube": lambda x: x**3 - x,
    "jump": lambda x: torch.where(x > 0, x - 1, x),
    "gelu": F.gelu,
    "softmax": lambda x: x.softmax(-1),
    "layer norm": nn.LayerNorm(3),
    "argmax": lambda x: x.argmax(-1, keepdim=True),
    "normalize": F.normalize,
}


@pytest.mark.parametrize("name", INJECTIVE)
def test_an_injective_activation_keeps_shadow_and_marks(name):
    first = nn.Linear(5, 3)
    assert statuses(decided(Cut(first), Cut(first, INJECTIVE[name]), torch.randn(2, 5))) == ("equal", "equal")


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_activation_has_a_witness(name):
    result = decided(Cut(same), Cut(LOSSY[name]), torch.randn(2, 3))
    assert statuses(result) == ("different", "different") and result.shadow.witness.same == "the right state"


def centred(x):
    return x - x.mean(-1, keepdim=True)


PAIRS = {
    "wide stack": lambda L: ([L(4, 8), L(8, 4)], [L(4, 4)], "equal", "different"),
    "bottleneck": lambda L: ([L(4, 2), L(2, 4)], [L(4, 4)], "different", "different"),
    "deep and injective": lambda L: ([L(4, 5), torch.tanh, L(5, 6), F.leaky_relu], [same], "equal", "different"),
    "smooth bottleneck": lambda L: ([L(4, 8), torch.tanh, L(8, 2)], [same], "different", "different"),
    "relu bottleneck": lambda L: ([L(4, 8), F.relu, L(8, 2)], [same], "different", "different"),
    "softmax": lambda L: ([nn.Softmax(-1)], [centred], "equal", "different"),
    "log softmax": lambda L: ([nn.Softmax(-1)], [nn.LogSoftmax(-1)], "equal", "equal"),
    "layer norm": lambda L: ([nn.LayerNorm(4, 0.1)], [centred], "equal", "different"),
    "norm of a cube": lambda L: ([lambda x: x**3, nn.RMSNorm(4, 0.5)], [same], "equal", "different"),
    "square": lambda L: ([torch.abs], [torch.square], "equal", "equal"),
    "coupling": lambda L: ([lambda x: torch.cat([x[:2], x[2:] * x[:2].sin().exp()])], [same], "equal", "different"),
    "product": lambda L: ([lambda x: x[:2] * x[2:]], [lambda x: x[:2] + x[2:]], "different", "different"),
    "irrational": lambda L: ([lambda x: mixed(x) / math.sqrt(2)], [lambda x: x[:2]], "equal", "different"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_shadows_of_small_models(name):
    left, right, *expected = PAIRS[name](nn.Linear)
    assert [*statuses(decided(Cut(*left), Cut(*right), torch.randn(4)))] == expected


def test_heads_as_marks():
    weight, blocks = torch.randint(-3, 4, (6, 8)).float(), torch.block_diag(*[torch.tensor([[1.0, 2], [3, 4]])] * 3)
    x = torch.randn(2, 5, 8)

    def heads(matrix):
        return Cut(linear(matrix @ weight), lambda y: y.unflatten(-1, (3, 2)))

    assert torch.equal(decided(heads(torch.eye(6)), heads(blocks), x, mark=-2).marked.T, blocks.double())
    assert decided(heads(torch.eye(6)), heads(blocks), x).marked == "different"
    assert decided(heads(torch.eye(6)), heads(blocks.roll(2, 0)), x, mark=-2).marked == "different"
    assert decided(heads(torch.eye(6)), heads(blocks.roll(2, 0)), x, mark=-2, permute=True).marked.permutation == (
        1,
        2,
        0,
    )


def test_permuted_neurons():
    weight, order = torch.randn(6, 4), torch.randperm(6)
    left, right = Cut(linear(weight), F.relu), Cut(linear(2 * weight[order]), F.relu)
    assert decided(left, right, torch.randn(4), permute=True).marked.permutation == tuple(order.argsort().tolist())
    assert statuses(decided(Cut(same), Cut(mixed), torch.randn(2), permute=True)) == ("equal", "different")


def test_tokens_as_marks():
    x = torch.randn(2, 5, 4)
    assert decided(Cut(nn.Linear(4, 4)), Cut(nn.Linear(4, 6)), x, mark=1).marked.permutation == (0, 1, 2, 3, 4)
    assert statuses(decided(Cut(same), Cut(lambda x: x.cumsum(1)), x, mark=1)) == ("equal", "different")


def test_what_both_sides_compute_first_need_not_be_understood():
    trunk = Attention()
    assert statuses(decided(Cut(trunk), Cut(trunk, nn.Linear(8, 8)), torch.randn(2, 4, 8), mark=1)) == (
        "equal",
        "equal",
    )
    # Over all values of the shared wire these differ, but it only ever holds two equal entries.
    twice = Apply(lambda x: torch.cat([x, x]).exp())
    assert decided(Cut(twice, lambda y: y[:1]), Cut(twice, lambda y: y[1:]), torch.randn(1)).shadow == "equal"


def test_small_maps_are_decided_exactly():
    x = torch.randn(2)
    assert decided(Cut(linear([[1, 0], [0, 1e-20]])), Cut(linear([[1, 0], [0, 0]])), x).shadow == "different"
    assert decided(Cut(linear([[1, 1], [1, 1 + 2**-23]])), Cut(same), x).shadow == "equal"


def test_rounded_weights_need_a_tolerance():
    weight = torch.randn(3, 5)
    left, right, x = Cut(linear(weight)), Cut(linear(torch.randn(3, 3) @ weight)), torch.randn(5)
    exact, loose = decided(left, right, x).shadow, decided(left, right, x, tolerance=1e-6).shadow
    assert exact == "different" and "tolerance=" in exact.reason
    assert loose == "equal" and "tolerance of 1e-06" in loose.assumptions[0]


def test_large_maps_state_their_tolerance():
    weight, x = torch.randn(48, 96), torch.randn(4, 16, 96)
    result = decided(Cut(linear(weight)), Cut(linear(torch.randn(48, 48) @ weight)), x)
    assert result.shadow == "equal" and "tolerance" in result.shadow.assumptions[0]


def test_a_finite_set():
    def on(left, *values, **options):
        inputs = [torch.tensor([float(value)]) for value in values]
        return compare(Cut(left), Cut(same), cut="q", inputs=inputs, **options).shadow

    assert on(torch.square, 0, 1, 2, 3).T(torch.tensor([9.0])).item() == 3
    assert [args[0].item() for args in on(lambda x: x.square().tanh(), 0, 1, 2, -2).witness] == [2, -2]
    # In floats these all give 1, which is no reason to say that they are confused.
    assert on(torch.tanh, 30, 40) == "equal"
    assert on(lambda x: x.square().tanh(), 30, 40) == "unknown"
    assert on(lambda x: x.square().tanh(), 30, 40, tolerance=1e-9) == "different"


def test_tokens_as_inputs():
    ids = torch.randint(10, (2, 3))
    assert decided(Cut(nn.Embedding(10, 4)), Cut(nn.Embedding(10, 6)), ids, mark=1).marked == "equal"
    assert decided(Cut(nn.Embedding(10, 4), lambda x: x.sum(1)), Cut(nn.Embedding(10, 6)), ids).shadow == "different"


def test_agreeing_at_every_sample_is_not_equal():
    # The right state forgets its input only beyond 1e30.
    assert compare(same, lambda x: x.clamp(max=1e30), (torch.randn(2),)).shadow != "equal"


def test_dropout_has_no_shadow_until_it_is_off():
    left, right, x = Cut(nn.Dropout(0.5)), Cut(nn.Dropout(0.5)), torch.randn(4)
    result = decided(left, right, x)
    assert result.function == "equal" and statuses(result) == ("unknown", "unknown") and "eval" in result.shadow.reason
    assert statuses(decided(left.eval(), Cut(same), x)) == ("equal", "equal")


def test_a_cut_that_the_output_bypasses_is_noted():
    class Residual(Cut):
        def forward(self, x):
            return x + self.q(x)

    result = compare(Residual(torch.tanh), Cut(same), (torch.randn(2),), cut=("q", "q.0"))
    assert result.shadow.assumptions == ("the left side's output also reads its input past the cut",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cut": "qq"}, "Did you mean 'q'"),
        ({"cut": ("q", "q", "q")}, "or a pair"),
        ({"cut": 1.5}, "a cut is the path"),
        ({"mark": 3}, "has an axis 3"),
        ({"mark": "heads"}, "number of an axis"),
        ({"mark": 0, "axis": 0}, "only one"),
        ({"inputs": []}, "from 1 to"),
        ({"inputs": [torch.zeros(3)]}, r"inputs\[0\] holds \[3\]"),
        ({"inputs": [torch.tensor([math.nan, 0])]}, "finite"),
        ({"prefix": lambda x: (x, x)}, "cannot take what the prefix returns"),
        ({"state": {"w": torch.zeros(2)}}, "none of the model's weights"),
        ({"tolerance": -1}, "tolerance"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RewriteError, match=message):
        compare(Cut(same), Cut(mixed), (torch.randn(2),), **options)
