import torch
from chain_models import gpt

import rewrite
from hypergraph import build as b
from rules.declare import lemma


@torch.no_grad()
def test_every_layer_is_searched_where_q_k_and_v_share_a_bias():
    torch.manual_seed(0)
    model, tokens = gpt()
    form = rewrite.optimize(model.eval(), (tokens,), backend="c")
    assert any(note.startswith("search: saturated") for note in form.notes)
    assert not any(wire.op.label == "attention" for wire in form.graph.wires)
    torch.testing.assert_close(form.module(tokens), model(tokens), rtol=1e-3, atol=1e-4)


def test_a_lemma_is_cut_just_behind_an_edge_that_one_side_also_spells_out():
    earlier = b.pointwise("tanh", b.pointwise("exp", b.argument(0, (8,))))
    bias = b.argument(1, (8,))
    both = b.add(earlier, bias)
    slid = b.add(earlier.narrow(0, 0, 4), bias.narrow(0, 0, 4))
    left, right = (b.mul(first, both.narrow(0, 4, 4)).wire for first in (both.narrow(0, 0, 4), slid))
    assert lemma("slide", left, right).cuts == {earlier.wire}
