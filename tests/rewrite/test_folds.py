import dataclasses

import pytest
import torch

import hypergraph as h
import rewrite
from hypergraph import build as b
from hypergraph import ops
from hypergraph.graph import Hypergraph
from hypergraph.index import size, symbol
from rewrite.egraph.saturation import refusal_of
from rules.checker import check
from rules.laws import folds
from rules.proof import Lemma, Proof, ProofError

CELL = (h.linear(4, 4, name="state") * h.linear(3, 4, name="input")) @ h.add() @ h.elementwise("tanh") @ (0, 0)
GATES = {
    "plain": None,
    "one gate": h.identity() * h.elementwise("sigmoid") @ h.einsum("d e, -> d e"),
    "a gate for each key": h.identity() * h.elementwise("sigmoid") @ h.einsum("d e, d -> d e"),
    "a decay": h.identity()
    * (h.elementwise("softplus") @ h.scale(-1) @ h.elementwise("exp"))
    @ h.einsum("d e, -> d e"),
}


def linear_attention(gate=None):
    """Takes the gate if there is one, then keys, values and queries."""
    write = h.identity() * h.einsum("d, e -> d e") @ h.add()
    step = write @ (0, 0) @ (h.identity() * h.einsum("d e, d -> e"))
    count = 3 + (gate is not None)
    return h.constant(0) * h.identity(count) @ (gate @ step if gate else step).folded("n", sliced=count) @ (1,)


def only_fold(graph):
    (scan,) = folds.folds_in(x.wire for x in graph.results)
    return scan


def proved(left, right, *args, **options):
    verdict = rewrite.prove(left, right, *args, **options)
    assert verdict.status == "equal", verdict
    rewrite.check(verdict.proof)
    return verdict


def test_a_fold_is_one_edge_and_runs_at_any_length():
    term = CELL.folded("n")
    assert sum(isinstance(w.op, ops.Scan) and w.port == 0 for w in term.graph().wires) == 1
    module = rewrite.build(term)
    for n in (1, 7):
        state, xs = torch.randn(4), torch.randn(n, 3)
        last, states = module(state, xs)
        weights = module.state_dict()
        for x, got in zip(xs, states, strict=True):
            state = torch.tanh(weights["layers.state.weight"] @ state + weights["layers.input.weight"] @ x)
            torch.testing.assert_close(got, state)
        torch.testing.assert_close(last, state)


def test_a_fold_survives_a_file(tmp_path):
    rewrite.save(CELL.folded("n"), tmp_path / "rnn.json")
    assert rewrite.load(tmp_path / "rnn.json").graph().digest == CELL.folded("n").graph().digest


def test_a_random_step_is_refused():
    with pytest.raises(h.AxisError, match="is random"):
        (h.identity() * h.dropout(0.5) @ h.add()).folded("n").graph()


def test_an_unrolled_rnn_is_its_fold_only_with_tied_weights():
    verdict = proved(CELL.repeated(5, tied=True, sliced=1), CELL.folded(5))
    assert "folds: unrolling" in {step.law for step in verdict.proof.steps}
    assert rewrite.prove(CELL.repeated(5, sliced=1), CELL.folded(5)).status == "different"


def test_recurrent_linear_attention_is_its_masked_form_at_every_length(tmp_path):
    def parallel(k, v, q, lag=0):
        return (q @ k.T).tril(-lag) @ v

    n = torch.export.Dim("n", min=1)
    args, sizes = (torch.randn(6, 3), torch.randn(6, 2), torch.randn(6, 3)), [{0: n}] * 3
    fold = linear_attention().sized(d=3, e=2)
    verdict = proved(fold, parallel, args, dynamic_shapes=sizes)
    assert verdict.proof.left.sizes
    verdict.proof.save(tmp_path / "proof.json")
    rewrite.check(tmp_path / "proof.json")
    strict = rewrite.prove(fold, lambda k, v, q: parallel(k, v, q, 1), args, dynamic_shapes=sizes)
    assert strict.status == "different"


def test_a_map_fuses_into_a_fold():
    embed, read = h.linear(5, 3).tied("embed"), h.elementwise("relu") @ h.linear(4, 2).tied("read")
    inside = (h.identity() * embed @ CELL @ (h.identity() * read)).folded("n")
    outside = h.identity() * embed @ CELL.folded("n") @ (h.identity() * read)
    assert "folds: map fusion" in {step.law for step in proved(inside, outside).proof.steps}


def test_the_homomorphism_law():
    exp, state = h.elementwise("exp"), h.typed([4]) * h.identity()
    summed = state @ h.add().folded("n") @ exp
    multiplied = state @ (exp * h.identity()) @ (h.identity() * exp @ h.multiply()).folded("n")
    for sides in ((summed, multiplied), (multiplied, summed)):
        assert "folds: homomorphism" in {step.law for step in proved(*sides).proof.steps}
    wrong_start = state @ (h.identity() * exp @ h.multiply()).folded("n")
    assert rewrite.prove(summed, wrong_start).status == "different"


@pytest.mark.parametrize("gate", GATES)
def test_the_chunked_form_has_the_loops_values_and_gradients(gate):
    term = linear_attention(GATES[gate]).sized(d=8, e=6)
    form = rewrite.optimize(term, backend="torch")
    assert form.label.startswith("chunked"), form
    rewrite.check(form.proof)
    loop = rewrite.build(term)
    for n in (1, 150):
        shapes = [[n, *(a.size for a in weave.axes[1:])] for weave in term.dom]
        args = [torch.randn(shape, dtype=torch.float32, requires_grad=True) for shape in shapes]
        want, got = loop(*args), form.module(*args)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
        for ours, theirs in zip(*(torch.autograd.grad(y.sum(), args) for y in (got, want)), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2)


def test_a_nonlinear_step_has_its_input_projected_ahead_and_says_why_it_is_not_chunked():
    form = rewrite.optimize(CELL.folded(256), backend="torch")
    assert form.steps == ("folds: map fusion",)
    assert any("is not a(x)·s + b(x)" in note for note in form.notes)


@pytest.mark.parametrize("law", [folds.closed, lambda scan: folds.chunked(scan, 4)], ids=["closed", "chunked"])
@pytest.mark.parametrize("gate", ["plain", "one gate", "a decay"])
def test_the_steps_for_one_fold_do_not_prove_another(law, gate):
    scan = only_fold(linear_attention(GATES[gate]).graph(d=2, e=2))
    equal, steps = law(scan)
    assert refusal_of(steps, equal) is None
    first, following, output = scan.operands
    for operands in (
        [b.add(first, 1), following, output],
        [first, b.mul(following, 2), output],
        [first, following, b.neg(output)],
    ):
        other = b.scan(scan.op, operands[:1], operands[1:2], operands[2:])[0].wire
        assert "refused" in refusal_of([dataclasses.replace(steps[0], scan=other)], [])


def test_a_counter_with_no_values_proves_nothing():
    x, n = b.argument(0, ()), size("n", 0)
    left, right = (Hypergraph((x.wire,), (y,)) for y in (x, b.add(x, 1)))
    for high in (-1, n - 1):
        never = b.cast(b.position((), symbol("never", "loop", (0,), (high,)).ix), "float32")
        between = b.add(x, b.mul(never, 0)).wire
        with pytest.raises(ProofError, match="may be empty"):
            check(Proof(left, right, (Lemma("any", x.wire, between), Lemma("any", between, right.outputs[0].wire))))
