"""Replaying the proofs that `prove` finds."""

import dataclasses
import subprocess
import sys

import pytest
from pairs import CASES

import rewrite

NAMED = {case.name: case for case in CASES}


@pytest.fixture(scope="module")
def proved():
    sides = NAMED["mla_absorbed_vs_naive"].build()
    return rewrite.prove(*sides).proof, sides


def test_every_step_is_needed(proved):
    proof, _ = proved
    assert proof.steps
    for k in range(len(proof.steps)):
        with pytest.raises(rewrite.ProofError):
            rewrite.check(dataclasses.replace(proof, steps=proof.steps[:k] + proof.steps[k + 1 :]))


def test_a_proof_is_bound_to_its_models(proved):
    proof, (left, right, args) = proved
    rewrite.check(proof, left, right, args)
    with pytest.raises(rewrite.ProofError, match="another left side"):
        rewrite.check(proof, right, left, args)
    with pytest.raises(rewrite.ProofError, match="another left side"):
        rewrite.check(proof, left, right, (args[0][:1],))


def test_the_steps_of_one_pair_do_not_prove_its_near_miss():
    proof = rewrite.prove(*NAMED["layernorm_written_out"].build()).proof
    _, wrong, args = NAMED["layernorm_unbiased_variance"].build()
    with pytest.raises(rewrite.ProofError):
        rewrite.check(dataclasses.replace(proof, right=rewrite.capture(wrong, args)))


def test_a_proof_prints_as_a_calculation(proved):
    lines = str(proved[0]).splitlines()
    assert lines[0].startswith(" 1. by ")
    assert " = " in lines[1] and " = " in lines[2]


def test_only_a_proof_can_be_checked():
    with pytest.raises(rewrite.RewriteError, match='Only an "equal" verdict'):
        rewrite.check(None)


REPLAY = """
import sys
from rewrite.cli import main

try:
    main(["check", sys.argv[1]])
except SystemExit as stop:
    assert not stop.code
assert "egglog" not in sys.modules and "torch" not in sys.modules
"""


def test_the_command_replays_a_proof_without_the_search(proved, tmp_path):
    proved[0].save(tmp_path / "proof.json")
    done = subprocess.run([sys.executable, "-c", REPLAY, tmp_path / "proof.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("accepted")
