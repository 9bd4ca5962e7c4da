"""Code that `torch.export` cannot trace as it stands: flex attention, loops over experts, assignments to `.data`."""

import copy

import pytest
import torch
from captured import Holder, assert_agrees, captured_whole
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rewrite
from hypergraph.errors import RewriteError
from rewrite.capturing import capture

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


X, Q, K, BIAS = normal(5, 3), normal(2, 4, 5, 8), normal(2, 2, 5, 8), normal(4, 9)


def window(b, h, q, k):
    return (q > k) & (q - k <= 2)


def test_flex_attention_with_score_and_mask_functions():
    def flex(q, k, bias):
        mask = create_block_mask(window, None, None, 5, 5, device="cpu")
        capped = lambda s, b, h, i, j: 3 * torch.tanh(s / 3) + bias[h, i - j + 4]  # noqa: E731
        return flex_attention(q, k, k, capped, mask, enable_gqa=True)

    def plain(q, k, bias):
        k, gap = k.repeat_interleave(2, 1), torch.arange(5)[:, None] - torch.arange(5)
        scores = 3 * torch.tanh(q @ k.mT / 8**0.5 / 3) + bias[:, gap + 4]
        return scores.masked_fill((gap <= 0) | (gap > 2), -torch.inf).softmax(-1).nan_to_num() @ k

    graph = capture(flex, (Q, K, BIAS))
    assert graph.opaque == ()
    assert_agrees(graph, plain, (Q, K, BIAS))


def test_a_score_function_must_be_entrywise():
    with pytest.raises(RewriteError, match="more than one entry"):
        capture(lambda q, bias: flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[h].sum()), (Q, BIAS))


def routed(m, x, finish=lambda out: out, limit=None):
    chosen = nn.functional.one_hot(x.argmax(-1), 3).T
    out = torch.zeros_like(x)
    for expert in chosen.any(-1).nonzero():
        (rows,) = torch.where(chosen[expert[0]])
        out = finish(out.index_add_(0, rows, m.experts[expert[0]](x[rows])))
        if expert[0] == limit:
            break
    return out


def test_a_loop_over_the_experts_that_were_chosen():
    model = Holder(routed, experts=nn.ModuleList(nn.Linear(3, 3) for _ in range(3))).double()
    graph = captured_whole(model, X)
    assert_agrees(graph, model, (X + torch.tensor([0, -99, 0]),))
    assert any("experts with no tokens" in line for line in graph.assumptions)
    for options in ({"finish": lambda out: out * 2}, {"finish": lambda out: out.mul_(2)}, {"limit": 1}):
        model.function = lambda m, x, options=options: routed(m, x, **options)
        with pytest.raises(RewriteError, match="loop over the result of nonzero"):
            capture(model, (X,))


def by_turn(x, hit=lambda counts: counts > 0, order=None, stride=0):
    chosen, out, turn = (x > 0).T, torch.zeros_like(x), 0
    experts = hit(chosen.sum(-1)).nonzero()
    for expert in order(experts) if order else experts:
        (rows,) = torch.where(chosen[expert[0]])
        out.index_add_(0, rows, x[rows] + turn)
        turn += stride
    return out


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"hit": lambda counts: counts > 1}, "count is zero"), ({"order": enumerate}, "zip"), ({"stride": 1}, "turn")],
)
def test_a_loop_over_experts_is_refused_if_the_skipped_steps_would_matter(options, reason):
    capture(by_turn, (X,))
    with pytest.raises(RewriteError, match=reason):
        capture(lambda x: by_turn(x, **options), (X,))


def pruned(m, x):
    m.w.data *= m.w.data > 0
    m.w.data = m.w.data.clamp(max=0.5)
    return x * m.w


def restored(m, x):
    old = m.w.data
    m.w.data = old.sign()
    y = x * m.w
    m.w.data = old
    return y


def test_an_assignment_to_data_is_a_write_unless_the_old_memory_is_used():
    captured_whole(Holder(pruned, w=nn.Parameter(normal(5, 3))), X)
    with pytest.raises(RewriteError, match="old or new memory"):
        capture(Holder(restored, w=nn.Parameter(normal(5, 3))), (X,))


def test_a_plain_tensor_attribute_may_be_written_but_not_optimised():
    model = Holder(lambda m, x: m.cache[:5].copy_(x).sum(0), cache=torch.zeros(8, 3).double())
    assert len(capture(model, (X,)).updates) == 1 and not model.cache.any()
    with pytest.raises(RewriteError, match="register_buffer"):
        rewrite.optimize(model, (X,))


def test_a_module_may_be_copied_and_loaded():
    norm = nn.BatchNorm1d(3).double().eval()

    def loaded(x):
        copied = copy.deepcopy(norm)
        copied.load_state_dict({"weight": x[0], "running_var": x[1].exp()}, strict=False)
        return copied(x)

    captured_whole(loaded, X)
