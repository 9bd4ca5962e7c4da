"""What depends on positions alone ends as an index expression."""

import math

import numpy as np
import pytest
import torch
from captured import Holder, captured_whole
from torch import nn

from hypergraph import build as b
from hypergraph import ops
from hypergraph.evaluate import Evaluator
from rewrite.capturing import capture
from rewrite.capturing.fitting import fit_integers, fit_mask
from rewrite.capturing.positional import is_predicate


def grid(n, device=None):
    return torch.arange(n, device=device)[:, None], torch.arange(n, device=device)


def packed(n, device=None):
    i, j = grid(n, device)
    sequence = (torch.diff(j, prepend=j[:1] - 1) != 1).cumsum(0)
    return (j <= i) & (sequence[i] == sequence[j])


SYMBOLIC = {
    "tril": lambda n, d=None: torch.ones(n, n, device=d).tril() == 0,
    "complement": lambda n, d=None: (1 - torch.ones(n, n, device=d).triu(1)).bool(),
    "additive": lambda n, d=None: torch.full((n, n), -math.inf, device=d).triu(1) < 0,
    "distance": lambda n, d=None: (grid(n, d)[0] - grid(n, d)[1]).abs() <= 2,
    "clamped": lambda n, d=None: (grid(n, d)[0] - 3).clamp(min=1) == grid(n, d)[1],
    "blocks": lambda n, d=None: grid(n, d)[0] // 4 == grid(n, d)[1] // 4,
    "dilated": lambda n, d=None: (grid(n, d)[0] - grid(n, d)[1]) % 3 == 0,
    "packed": packed,
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_a_mask_is_a_predicate_at_any_length(name):
    def function(x):
        return SYMBOLIC[name](x.shape[0], x.device)

    graph = captured_whole(function, torch.zeros(9), dynamic_shapes=({0: torch.export.Dim("n", min=4)},))
    assert is_predicate(graph.outputs[0])
    assert np.array_equal(Evaluator({graph.inputs[0]: np.zeros(14)}).read(graph.outputs[0]), SYMBOLIC[name](14))
    assert is_predicate(capture(function, (torch.zeros(1 << 17, device="meta"),)).outputs[0])


def test_a_mask_that_is_filled_in_by_a_loop_is_classified():
    def function(x):
        mask = torch.zeros(8, 8, dtype=torch.bool)
        for row in range(8):
            mask[row, max(0, row - 2) : row + 1] = True
        return x.masked_fill(~mask, 0)

    assert is_predicate(captured_whole(function, torch.randn(8, 8).double()).outputs[0].wire.operands[0])


def test_integers_that_come_from_floats_are_torchs_own():
    def buckets(x):
        return (torch.log(torch.arange(8, 300).float() / 8) / math.log(16) * 8).long()

    assert isinstance(captured_whole(buckets, torch.zeros(1)).outputs[0].wire.op, ops.Table)


i, j = np.indices((12, 15))
PATTERNS = [j <= i, j <= i + 3, (j <= i) & (j > i - 4), i // 4 == j // 4, j // 3 <= i // 3, j < 5, i != j, j > i + 5]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_one_wrong_entry_never_passes_for_a_pattern(pattern):
    assert is_predicate(fit_mask(pattern[None, :, None]))
    for place in np.ndindex(3, 15):
        changed = pattern.copy()
        changed[place[0] * 5, place[1]] ^= True
        found = fit_mask(changed)
        assert found is None or np.array_equal(Evaluator({}).read(found), changed)


def test_quasi_affine_integers_are_recognised():
    count = np.arange(24)
    for data in (count[None], count[::-1], count // 4, count % 6, count.reshape(4, 6).T.flatten(), np.roll(count, 5)):
        assert np.array_equal(Evaluator({}).read(fit_integers(data)), data)
    assert fit_integers(count**2) is None
    assert fit_integers(np.outer(count, count)) is None


def test_a_constant_permutation_is_a_reindexing():
    order = nn.Buffer(torch.arange(12).view(6, 2).T.flatten(), persistent=False)
    graph = captured_whole(Holder(lambda m, x: x[:, m.order], order=order), torch.randn(2, 12).double())
    assert graph.outputs[0].wire is graph.inputs[0]


def test_a_saved_buffer_is_fixed_only_if_it_serves_as_a_mask():
    x, tril = torch.randn(4, 4).double(), torch.ones(1, 6, 6).tril().double()
    masking = Holder(lambda m, x: x.masked_fill(m.bias[0, :4, :4] == 0, -math.inf), bias=nn.Buffer(tril))
    graph = captured_whole(masking, x)
    assert not graph.weights
    assert graph.meta["fixed"] == {"bias": ops.Table.of(tril.numpy(), "float64").digest}
    assert any("bias serves only as a mask" in line for line in graph.assumptions)
    for use in (torch.mul, torch.add):
        graph = captured_whole(Holder(lambda m, x, use=use: use(x, m.bias[0, :4, :4]), bias=nn.Buffer(tril)), x)
        assert (list(graph.weights), graph.meta["fixed"]) == (["bias"], {})
    additive = Holder(lambda m, x: x + m.bias[0, :4, :4], bias=nn.Buffer(tril.log()))
    assert b.HOLDS in captured_whole(additive, x).wires


def test_other_constants_are_tables():
    model = Holder(lambda m, x: x * m.scale, scale=nn.Buffer(torch.rand(3).double(), persistent=False))
    graph = captured_whole(model, torch.randn(3).double())
    assert any(isinstance(wire.op, ops.Table) for wire in graph.wires)
    assert any("scale is outside the state_dict" in line for line in graph.assumptions)


def test_an_irregular_mask_is_one_table_whether_it_is_stored_or_computed():
    def shifted_windows():
        bands = (torch.arange(4) >= 2).long() + (torch.arange(4) >= 3)
        regions = (3 * bands[:, None] + bands).float().view(2, 2, 2, 2).transpose(1, 2).reshape(4, 4)
        gaps = regions[:, None] - regions[..., None]
        return gaps.masked_fill(gaps != 0, -100.0).masked_fill(gaps == 0, 0.0)

    stored, x = shifted_windows(), torch.randn(4, 3, 4, 4)
    left = captured_whole(lambda x: x + shifted_windows()[:, None].expand_as(x), x, tolerance=1e-5)
    assert left.digest == capture(lambda x: x + stored[:, None], (x,)).digest
