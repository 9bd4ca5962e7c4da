"""Readouts and the barrier."""

import itertools
import math

import pytest
import torch
from cut_models import Cut, mixed, same
from torch import nn

from rewrite import RewriteError, accessibility

BITS = [torch.tensor(bits) for bits in itertools.product([0.0, 1.0], repeat=2)]
X = torch.tensor([1.5, -2.0])


def u(x):
    return x[..., 0]


def xor(x):
    return (x[0] - x[1]).abs()


def total(x):
    return x.sum(-1, keepdim=True)


def read(state, target, **options):
    return accessibility(Cut(state), (X,), target, cut="q", **options)


def test_u_is_one_coordinate_of_q_and_no_single_coordinate_of_its_rotation():
    plain, rotated = read(same, u, readout="mark"), read(mixed, u, readout="mark")
    assert plain == "equal" and plain.mark == 0 and plain.marks == ("equal", "different") and plain.readout(X) == 1.5
    assert rotated.readable is False and rotated.marks == ("different", "different") and rotated.barrier.delta == 0
    (first,), (second,) = rotated.witness
    assert mixed(first)[0] == mixed(second)[0] and u(first) != u(second)
    assert read(mixed, u, readout="linear").matrix.tolist() == [[0.5, 0.5]]


def test_a_readout_that_is_not_linear():
    assert read(torch.tanh, u, readout="linear") == "different"
    assert read(torch.tanh, u, readout="mark").readout(X.tanh()) == pytest.approx(1.5, abs=1e-4)


def test_one_token_does_not_give_them_all():
    args = (torch.randn(3, 2),)
    assert accessibility(Cut(same), args, same, cut="q", readout="mark", mark=0) == "different"


def test_the_default_target_is_the_output():
    model, x = Cut(nn.Linear(4, 3), torch.relu, g=nn.Linear(3, 2)), torch.randn(5, 4)
    torch.testing.assert_close(accessibility(model, (x,), cut="q", readout="linear").readout(model.q(x)), model(x))
    assert accessibility(model, (x,), "q.0", cut="q") == "different"


def test_the_barrier():
    lost = read(total, u).barrier
    assert (lost.delta, lost.exact) == (math.inf, True)
    kept = read(total, lambda x: 3 * total(x) + 1).barrier
    assert (kept.delta, kept.exact) == (0, True)
    some = read(total, lambda x: u(x).tanh()).barrier
    (first,), (second,) = some.witness
    assert not some.exact and some.delta == pytest.approx(abs(u(first).tanh() - u(second).tanh()).item())
    assert total(first) == total(second) and 1 < some.delta <= 2


def test_the_error_on_a_finite_set_splits_in_two():
    def target(x):
        return 3 * x[0] + xor(x)

    # The targets are 0, 1, 4 and 3, and the cut confuses the middle two.
    found = read(total, target, readout="linear", inputs=BITS)
    assert (found.barrier.delta, found.barrier.bound, found.barrier.exact) == (3, 1.5, True)
    assert (found.lost, found.restriction, found.error) == pytest.approx((1.125, 0.25, 1.375))
    assert sum((found.readout(total(x)) - target(x)) ** 2 for x in BITS) / 4 == pytest.approx(1.375)
    assert read(total, target, inputs=BITS).restriction == 0


@pytest.mark.parametrize(("readout", "error"), [("any", 0), ("linear", 0.25), ("mark", 0.25), ("linear mark", 0.25)])
def test_xor(readout, error):
    found = read(same, xor, readout=readout, inputs=BITS)
    assert (found.readable, found.lost, found.restriction) == (not error, 0, pytest.approx(error))


def test_xor_is_linear_in_enough_features():
    torch.manual_seed(0)
    model = Cut(nn.Linear(2, 8), torch.tanh).double()
    found = accessibility(model, target=xor, cut="q", readout="linear", inputs=torch.stack(BITS).double())
    assert found and [round(found.readout(model(x.double())).item(), 6) for x in BITS] == [0, 1, 1, 0]


def test_a_readout_that_there_is_not():
    with pytest.raises(RewriteError, match="readout= takes"):
        read(same, u, readout="quadratic")
