"""The `rewrite` command, as a user runs it."""

import json
import os
import pty
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from rewrite.cli import main

MODELS = """
import torch
from torch import nn

print("noise from the user's file")

class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(width, 3), nn.Linear(3, width)

    def forward(self, x):
        return self.down(self.up(x))[:, -1]

class Early(Block):
    def forward(self, x):
        return self.down(self.up(x[:, -1]))

class Wrong(Block):
    def forward(self, x):
        return self.down(self.up(x[:, 0]))

class Sized(Block):
    def __init__(self, width):
        super().__init__(width)

def bundled():
    return Block(), (torch.randn(2, 5, 8),)

def masked(x, mask=None):
    return x.masked_fill(mask, 0)

def branching(x):
    return x if x.sum() > 0 else -x

def gamma(x):
    return x.abs().add(1).lgamma()

def recurrence(x):
    return x.abs().add(2).lgamma() - x.abs().add(1).log()

number = 3
"""
INPUT = ("--input", "f32[2,5,8]")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODELS)


def run(*args, code=0):
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def facts(*args, code=0):
    return json.loads(run(*args, "--json", code=code).stdout)


def test_show():
    shown = facts("show", "model.py:Block", *INPUT)
    assert (shown["parameters"], shown["outputs"], shown["opaque"]) == (59, ["float32[2, 8]"], [])
    assert shown["cost"]["flops"] > 0
    assert facts("show", "model.py:bundled")["digest"] == shown["digest"]
    assert "up.weight: float32[3, 8]" in run("show", "model.py:Block", *INPUT).stdout
    assert facts("show", "torch.nn:Tanh", *INPUT)["operators"] == {"tanh": 1}


def test_sizes_go_to_the_constructor_and_the_inputs():
    shown = facts("show", "model.py:Sized", "--input", "f32[batch, 5, width]", "--size", "width=4")
    assert (shown["inputs"], shown["settings"], shown["parameters"]) == (["float32[batch, 5, 4]"], ["batch"], 31)


def test_an_input_by_keyword():
    shown = facts("show", "model.py:masked", "--input", "mask=bool[8]", "--input", "bf16[2,8]")
    assert shown["inputs"] == ["bfloat16[2, 8]", "bool[8]"]


def test_the_meta_device_allocates_nothing():
    args = ("--size", "width=10_000_000_000", "--input", "f32[64,4096,width]", "--device", "meta")
    assert facts("show", "model.py:Sized", *args)["parameters"] == 70_000_000_003


def test_the_zoo_and_its_settings():
    one, two = (facts("show", "zoo:llama", "--size", f"layers={n}") for n in (1, 2))
    assert one["sizes"]["layers"] == 1
    assert facts("show", "zoo:llama:small")["parameters"] < 10**9 < one["parameters"] < two["parameters"]


def test_a_transformers_folder():
    import transformers

    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, n_positions=6, bos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("tiny")
    shown = facts("show", "hf:tiny")
    assert (shown["parameters"], shown["outputs"]) == (model.num_parameters(), ["float32[1, 6, 32]"])
    assert facts("prove", "hf:tiny", "hf:tiny:sdpa")["status"] == "equal"


def test_a_nested_configuration_with_a_type_for_each_layer():
    import transformers

    text = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 6, "head_dim": 4}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 6, "sliding_window": 3}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4
    )
    config.save_pretrained("nested")
    shown = facts("show", "hf:nested", "--size", "num_hidden_layers=1")
    assert shown["inputs"] == ["int64[1, 6]"]
    assert {name.split("layers.")[1][0] for name in shown["weights"] if "layers." in name} == {"0"}


def test_an_assumed_sign_holds_of_the_example_and_writes_can_be_left_out():
    with open("signs.py", "w") as file:
        file.write("def rectified(x):\n    return x.relu_()\ndef same(x):\n    return x + 0\n")
    sides = "signs.py:rectified", "signs.py:same", "--input", "f32[8]"
    assert facts("prove", *sides, "--assume", "x >= 0", "--no-writes", "-o", "signs.json")["status"] == "equal"
    assert facts("check", "signs.json", *sides)["status"] == "accepted"


def test_convert_and_exported_programs():
    block = runpy.run_path("model.py")["Block"]()
    torch.export.save(torch.export.export(block, (torch.randn(2, 5, 8),)), "block.pt2")
    run("convert", "model.py:Block", *INPUT, "-o", "block.json")
    assert facts("show", "block.json")["digest"] == facts("show", "block.pt2")["digest"]
    assert facts("show", "block.pt2")["parameters"] == 59


def test_optimize_writes_source_that_runs_alone():
    result = run("optimize", "model.py:Block", "--input", "f32[64,512,8]", "-o", "fast.py", "--proof", "proof.json")
    assert "noise" not in result.stdout
    source = Path("fast.py").read_text()
    assert "import rewrite" not in source
    assert "forward" in runpy.run_path("fast.py") or "nn.Module" in source
    run("check", "proof.json", "model.py:Block", "--input", "f32[64,512,8]")


def test_forms_are_listed_cheapest_first():
    found = facts("forms", "model.py:Block", "--input", "f32[64,512,8]", "--limit", "3")["forms"]
    seconds = [form["cost"]["seconds"] for form in found]
    assert 2 <= len(seconds) <= 3
    assert seconds == sorted(seconds)


def test_a_proof_is_saved_replayed_and_bound_to_its_models():
    assert run("prove", "model.py:Block", "model.py:Early", *INPUT, "-o", "proof.json").stdout.startswith("equal")
    assert run("check", "proof.json").stdout.startswith("accepted")
    run("check", "proof.json", "model.py:Block", "model.py:Early", *INPUT)
    assert facts("check", "proof.json", "model.py:Block", "model.py:Wrong", *INPUT, code=1)["status"] == "rejected"
    Path("proof.json").write_text(Path("proof.json").read_text()[:-40])
    assert run("check", "proof.json", code=1).stdout.startswith("rejected")


def test_different_and_unknown_have_their_codes():
    assert facts("prove", "model.py:Block", "model.py:Wrong", *INPUT, "-o", "repro.py", code=1)["status"] == "different"
    compile(Path("repro.py").read_text(), "repro.py", "exec")
    run("prove", "model.py:gamma", "model.py:recurrence", "--input", "f64[3]", "--timeout", "2", "-o", "none", code=3)
    assert not Path("none").exists()


def test_two_versions_keep_their_own_neighbours():
    for version, factor in (("old", 2), ("new", 3)):
        Path(version).mkdir()
        Path(version, "cli_test_layers.py").write_text(f"FACTOR = {factor}")
        Path(version, "net.py").write_text("from cli_test_layers import FACTOR\nf = lambda x: x * FACTOR")
    run("prove", "old/net.py:f", "new/net.py:f", *INPUT, code=1)


BAD = [
    (("show", "missing.py:Block", *INPUT), "there is no file missing.py"),
    (("show", "model.py:Blok", *INPUT), "It defines: Block"),
    (("show", "model.py", *INPUT), "model.py:Name"),
    (("show", "model.txt"), "cannot tell what kind of model"),
    (("show", "no_such_package.layers:Block"), "No module named"),
    (("show", "broken.py:Block", *INPUT), "broken.py:2: 1 / 0"),
    (("show", "leaves.py:Block", *INPUT), "SystemExit"),
    (("show", "model.py:number", *INPUT), "gives a int"),
    (("show", "model.py:Block"), "needs example inputs"),
    (("show", "model.py:Sized", *INPUT), "--size width=N"),
    (("show", "model.py:Block", "--input", "f32[2,5,9]"), "Check that the model runs"),
    (("show", "model.py:Block", "--input", "2,5,8"), "as in 'f32"),
    (("show", "model.py:Block", "--input", "f33[2]"), "Use one of"),
    (("show", "model.py:Block", "--input", "f32[2,-5]"), "positive whole number"),
    (("show", "model.py:Block", "--input", "f32[99999999,99999999]"), "no room"),
    (("show", "model.py:Block", *INPUT, "--size", "depth=2"), "--size depth is no setting"),
    (("show", "model.py:Block", *INPUT, "--size", "width=wide"), "whole number"),
    (("show", "model.py:Block", *INPUT, "--graph", "edges.csv"), ".cyb"),
    (("show", "model.py:Block", *INPUT, "--target", "abacus"), "abacus"),
    (("show", "model.py:Block", *INPUT, "--device", "abacus"), "abacus"),
    (("show", "zoo:unicorn"), "the zoo has no model"),
    (("show", "missing.json"), "missing.json"),
    (("show", "broken.pt2"), "torch.export.save"),
    (("optimize", "model.py:branching", *INPUT, "-o", "out.py"), "torch.where"),
    (("optimize", "model.py:Block", *INPUT, "-o", "nowhere/out.py"), "there is no folder"),
    (("optimize", "model.py:Block", *INPUT, "-o", "model.py"), "would overwrite"),
    (("optimize", "model.py:Block", *INPUT, "--timeout", "nan"), "positive number"),
    (("convert", "model.py:Block", *INPUT, "-o", "out.py"), "convert writes JSON"),
    (("check", "missing.json"), "missing.json"),
]


@pytest.mark.parametrize(("args", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_gets_one_message(args, message):
    Path("broken.py").write_text("\n1 / 0")
    Path("leaves.py").write_text("raise SystemExit(0)")
    Path("broken.pt2").write_text("not an archive")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    result = run(*args, code=2)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_a_fault_is_never_taken_for_a_verdict(monkeypatch):
    monkeypatch.setattr("rewrite.proving.prove", lambda *args, **options: 1 / 0)
    assert "fault in rewrite" in run("prove", "model.py:Block", "model.py:Early", *INPUT, code=70).stderr


def test_progress_shows_on_a_terminal_and_ctrl_c_stops_the_work():
    Path("slow.py").write_text("import time\nprint('sleep' + 'ing')\ntime.sleep(600)")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rewrite", "optimize", "slow.py:Block", "-o", "fast.py"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        # A shell's background job ignores SIGINT, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(theirs)
        seen = b""
        while b"sleeping" not in seen:
            seen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        while b"interrupted" not in seen:
            seen += os.read(ours, 4096)
        assert (process.wait(), process.stdout.read()) == (130, b"")
    os.close(ours)
    assert b"loading slow.py:Block" in seen
    assert not Path("fast.py").exists()
