import lowering_cases as cases
import pytest
import torch
import torch.nn.functional as F
from lowering_cases import agrees, graph_of, over

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import positions, size
from hypergraph.passes.unroll import Unrolled
from rewrite.lowering import lower
from rewrite.lowering.module import load

GRAPHS = {
    "even": lambda: cases.flash_attention(2, 32, 8),
    "ragged": lambda: cases.flash_attention(2, 37, 8, rows=8),
    "window": lambda: cases.flash_attention(1, 45, 8, columns=4, window=21),
    "large": lambda: cases.flash_attention(2, 200, 4, rows=128, columns=64),
    "rows": lambda: cases.row_attention(21, 4),
    "kernel": lambda: cases.kernel_sum(20, 35, 3),
    "turned": lambda: cases.kernel_sum(20, 70, 3, columns=32),
    "loss": lambda: cases.chunked_loss(19, 4, 40),
    "recurrence": lambda: cases.recurrence(6, 4),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_values(name):
    agrees(GRAPHS[name]())


@pytest.mark.parametrize("seed", range(40))
def test_random_bodies(seed):
    agrees(cases.random_nest(seed))


@pytest.mark.parametrize("seed", range(30))
def test_tangled_nests(seed):
    agrees(cases.tangled_nest(seed))


@pytest.mark.parametrize("seed", range(4, 12))
def test_a_nest_has_the_gradient_of_its_unrolled_steps(seed):
    graph = cases.tangled_nest(seed)
    flat = graph_of([graph.inputs[0].array], Unrolled().read(graph.outputs[0]))
    x = cases.sample(graph.inputs[0]).requires_grad_()
    ours, theirs = (torch.autograd.grad(lower(g).module(x).sin().sum(), x) for g in (graph, flat))
    torch.testing.assert_close(ours, theirs)


def test_a_mean_in_sixteen_bits_does_not_overflow():
    x = b.argument(0, (4, 300), "float16")
    means = over("i", 4, 2, lambda i, length: b.divide(b.reduce("sum", x.narrow(0, i, length), [1]), 300))
    agrees(graph_of([x], means), args=[torch.full((4, 300), 1000.0, dtype=torch.float16)])


@pytest.mark.parametrize("length", [1, 16, 23])
def test_a_symbolic_length(length):
    n = size("n")
    agrees(cases.flash_attention(2, n, 4), {next(iter(n.symbols)): length})


@pytest.mark.parametrize("slopes", [(1, -1), (-1, 1), (2, -3), (-3, 2), (0, 1), (1, 0)])
def test_masks_of_any_slope(slopes):
    x = b.argument(0, (14, 9))

    def tile(i, length):
        y = b.pointwise("sin", x.narrow(0, i, length))
        r, c = positions(y.shape)
        edge = slopes[0] * (i + r - 6) + slopes[1] * (c - 4)
        band = b.pointwise("and", b.holds(y.shape, edge + 2), b.holds(y.shape, 3 - edge))
        return b.where(band, b.pointwise("cos", b.where(b.holds(y.shape, edge - 1), 2, y)), -5)

    agrees(graph_of([x], over("i", 14, 4, tile)))


def test_an_empty_range_keeps_the_first_values():
    x = b.argument(0, (9,))

    def tile(i, length):
        loop = ops.Scan("j", (4,), (i,), 2, 1)
        first = x.narrow(0, i, length)
        step = b.add(b.carry(loop, 0, first), b.reduce("sum", x.narrow(0, loop.start.ix, loop.length), [0]))
        return b.pointwise("exp", b.scan(loop, [first], [step], [])[0])

    agrees(graph_of([x], over("i", 9, 3, tile)))


def test_a_value_that_is_still_needed_is_not_overwritten():
    x = b.argument(0, (8, 4, 4))

    def tile(i, length):
        y = b.pointwise("sin", x.narrow(0, i, length))
        z = b.add(y, y.move(1, 2))
        return b.mul(b.pointwise("exp", z), z, b.pointwise("cos", b.pointwise("sin", x.select(0, 0))))

    assert "_()" in agrees(graph_of([x], over("i", 8, 2, tile)))


def test_gradients_are_right_and_no_tile_is_stored():
    forward = load(lower(cases.flash_attention(2, 40, 3, dtype="float64")).source).forward
    args = [torch.randn(2, 40, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        ours = forward({}, *args)
    assert (16, 16) not in saved
    direction = torch.randn_like(ours)
    theirs = F.scaled_dot_product_attention(*args, is_causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(y, args, direction) for y in (ours, theirs)))


def test_the_mask_is_applied_only_on_the_diagonal():
    forward = load(lower(cases.flash_attention(1, 64, 4)).source).forward
    with torch.profiler.profile() as profile:
        forward({}, *torch.randn(3, 1, 64, 4))
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["aten::masked_fill_"], counts["aten::amax"]) == (4, 10)
