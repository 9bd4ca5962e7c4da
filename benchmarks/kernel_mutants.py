"""Change one token of a right Triton kernel, and hold the verdict against Triton's interpreter.

    python benchmarks/kernel_mutants.py [COUNT] [--seed N] [--only NAME]

A verdict is wrong if it is "equal" and the interpreter differs from the reference. Since `prove` itself runs the
example, the lifted graph is also evaluated on its own: it is misread if it differs from the interpreter. Exits 1 on
either.
"""

import argparse
import ast
import collections
import importlib.util
import io
import random
import sys
import tempfile
import time
import tokenize
from pathlib import Path

import numpy as np
import torch

import rewrite
from hypergraph.evaluate import evaluate
from rewrite.lifting import cause_of
from rewrite.lifting.interpreting import interpreting

SOURCE = Path(__file__).parents[1] / "tests" / "support" / "triton_kernels.py"
FAMILIES = [
    "+ - *",
    "/ *",
    "// %",
    "< <= > >= ==",
    "& |",
    "+= -= =",
    "maximum minimum",
    "max min sum",
    "exp exp2",
    "store atomic_add",
    "program_id num_programs",
    "True False",
]


def sites(text):
    """Each (wrapper, line, column, token, replacement), for the kernels that come before each wrapper."""
    tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    waiting = []
    for function in (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)):
        decorators = [ast.unparse(x) for x in function.decorator_list]
        if "triton.jit" in decorators:
            waiting.append(function)
        elif any(x.startswith("case(") for x in decorators):
            for kernel in waiting:
                names = {x.id for x in ast.walk(kernel) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
                groups = [*map(str.split, FAMILIES), sorted(names), [a.arg for a in kernel.args.args]]
                for token in (x for x in tokens if kernel.body[0].lineno <= x.start[0] <= kernel.end_lineno):
                    others = [x for group in groups if token.string in group for x in group if x != token.string]
                    if token.type == tokenize.NUMBER:
                        others = [repr(ast.literal_eval(token.string) + step) for step in (1, -1)]
                    if others:
                        yield function.name, *token.start, token.string, others
            waiting = []


def load(text, path):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run(function, args):
    with interpreting():
        return function(*(x.clone() for x in args)).numpy()


def close(a, b):
    return np.allclose(a, b, rtol=1e-5, atol=1e-5, equal_nan=True)


def judge(case):
    """The verdict's status, whether the interpreter differs from the reference, and any fault."""
    example = case.example()
    trials = [[x.double() * s + torch.randn_like(x) if x.is_floating_point() else x for x in example] for s in (1, 3)]
    try:
        results = [run(case.wrapper, args) for args in trials]
    except Exception:  # The mutant is not a kernel that Triton accepts.
        return None
    differs = not all(close(y, case.reference(*args).numpy()) for y, args in zip(results, trials, strict=True))
    verdict = rewrite.prove(case.reference, case.wrapper, example, timeout=10)
    fault = "WRONG" if verdict and differs else ""
    if "could not be read" not in verdict.reason:
        graph = rewrite.capture(case.wrapper, example)
        if not any(map(cause_of, graph.wires)):
            try:
                (lifted,) = evaluate(graph, [x.numpy() for x in trials[0]])
            except rewrite.RewriteError:  # A loaded index is out of range.
                return verdict, differs, fault
            numbers = ~np.isnan(lifted) & ~np.isnan(results[0])
            if not close(lifted[numbers], results[0][numbers]):
                fault = "MISREAD"
            elif (np.isnan(lifted) != np.isnan(results[0])).any():
                fault = fault or "NaN in other places"
    return verdict, differs, fault


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", nargs="?", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of the wrappers' names")
    options = parser.parse_args()
    text, generator = SOURCE.read_text(), random.Random(options.seed)
    torch.manual_seed(options.seed)
    places = [site for site in sites(text) if options.only in site[0]]
    generator.shuffle(places)
    tally, faults, start = collections.Counter(), collections.Counter(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, line, column, old, others) in enumerate(places):
            lines, new = text.splitlines(keepends=True), generator.choice(others)
            lines[line - 1] = lines[line - 1][:column] + new + lines[line - 1][column + len(old) :]
            try:
                module = load("".join(lines), Path(folder, f"mutant{number}.py"))
            except SyntaxError:
                continue
            if (outcome := judge(module.CASES[name])) is None:
                continue
            verdict, differs, fault = outcome
            tally["differs" if differs else "agrees", verdict.status] += 1
            faults[fault] += 1
            if fault or verdict.status != ("different" if differs else "equal"):
                reason = " ".join(verdict.reason.splitlines()[:2]).replace(folder, "")[:200]
                print(f"{fault} {name}:{line}:{column} {old} → {new}: {verdict.status}, {reason}", flush=True)
            if tally.total() == options.count:
                break
    for (interpreter, status), count in sorted(tally.items()):
        print(f"{count:4}  the interpreter {interpreter}, and the verdict is {status}")
    print(f"{faults['WRONG']} wrong, {faults['MISREAD']} misread; {time.process_time() - start:.0f} s of CPU")
    return int(bool(faults["WRONG"] or faults["MISREAD"]))


if __name__ == "__main__":
    sys.exit(main())
