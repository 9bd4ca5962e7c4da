"""Capture each operator in torch's own test database, and compare the graph's results and gradients with torch's.

    pip install expecttest && python benchmarks/operator_survey.py [NAME ...] [--samples N]

It counts the operators that are understood, opaque and refused, and lists the last two by how many of transformers'
model files name them. It fails if any graph gives another result than torch.
"""

import argparse
import collections
import itertools
import pathlib
import re
import sys
import warnings

import torch
import transformers
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rewrite import RewriteError, capture
from rewrite.lowering import lower

OUTCOMES = ("understood", "opaque", "refused", "wrong")
"""From best to worst. An operator has the worst outcome of its samples."""


def outcome(op, sample):
    leaves, nesting = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def function(*given):
        supply = iter(given)
        args, kwargs = tree_unflatten([next(supply) if isinstance(x, torch.Tensor) else x for x in leaves], nesting)
        return [y for y in tree_leaves(op.op(*args, **kwargs)) if isinstance(y, torch.Tensor)]

    try:
        graph = capture(function, tensors)
    except RewriteError:
        return "refused"
    except Exception as error:
        print(f"{op.name}: {error!r}", file=sys.stderr)
        return "wrong"
    # A complex tensor enters and leaves the graph through an opaque conversion.
    if any(name.split(".")[1] not in ("complex", "resolve_conj", "view_as_real") for name in graph.opaque):
        return "opaque"
    if graph.effects or "empty" in op.name:
        return "understood"
    try:
        found, expected = (with_gradients(f, tensors, op.supports_autograd) for f in (lower(graph).module, function))
        torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-6)
    except Exception as error:
        print(f"{op.name}: {' '.join(str(error).split())[:200]}", file=sys.stderr)
        return "wrong"
    return "understood"


def with_gradients(function, tensors, differentiable):
    """The results, and then the gradients of the inputs that the sample asks for."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad and differentiable) for x in tensors]
    results = function(*map(torch.clone, leaves))
    inputs = [x for x in leaves if x.requires_grad]
    total = sum(y.sin().real.sum() for y in results if y.requires_grad) + sum(0 * x.sum() for x in inputs)
    return [*results, *(torch.autograd.grad(total, inputs) if inputs else ())]


def uses():
    """How many model files call a function of each name."""
    files = (pathlib.Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    return collections.Counter(name for file in files for name in set(re.findall(r"\.(\w+?)_?\(", file.read_text())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # The database seeds each random operator inside its call, which capture refuses.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    found = {name: [] for name in OUTCOMES}
    for op in database.op_db:
        dtype = next((t for t in (torch.float64, torch.float32, torch.int64) if op.supports_dtype(t, "cpu")), None)
        if dtype and (not options.names or op.name in options.names):
            # The first samples are often empty or have no axes.
            samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point), 50))
            samples.sort(key=lambda sample: -min(8, getattr(sample.input, "numel", int)()))
            if outcomes := [outcome(op, sample) for sample in samples[: options.samples]]:
                found[max(outcomes, key=OUTCOMES.index)].append(op.name)
    print(", ".join(f"{len(names)} {name}" for name, names in found.items()))
    counts = uses()
    for name in OUTCOMES[1:]:
        ranked = sorted(((counts[op.rpartition(".")[2]], op) for op in set(found[name])), reverse=True)
        print(f"{name}:", ", ".join(f"{op} ({count})" if count else op for count, op in ranked))
    return int(bool(found["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
