"""Damage files at random, and check that each one either loads or gets a RewriteError, quickly.

    python benchmarks/fuzz_readers.py [--cases N] [--seed N] [more sample files...]

Files that break a reader are kept, and their paths printed. Needs a POSIX system, for the timer.
"""

import argparse
import contextlib
import copy
import json
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import hypergraph as h
from rewrite.loading import load, save

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from pyncd_records import compressed

SECONDS = 5
CYB = '[architecture]\nnorm = "rms"\nparallel = true\nD = 16\nH = "kinds"\nL = 1\ngqa_groups = 2\nrope_theta = 5e5\n'
EDGES = "source,target,type,weight\na,b,x,1\nb,c,y,2\nc,a,x,1\n"
ODD = [None, True, -1, 0, 1, 2, 64, 10**9, 10**30, 0.5, float("nan"), "", "x", "\ud800", [], {}, [[]]]


class TooSlow(BaseException):
    pass


def samples(folder):
    layer = h.fork(h.linear("m", "e") @ h.top_k(2) @ h.sparse(), h.rotary() @ h.view("m -> e m")) @ h.einsum(
        "e, e m -> m"
    )
    rich = (h.embedding(9, "m").tied("w") @ h.residual(layer).repeated(2) @ h.dropout()).sized(m=4, e=3)
    plain = (
        h.convolution(2, 4, 3, padding=1, stride=2).sized(x=9) @ h.rms_norm() @ h.elementwise("gelu_tanh") @ h.rotary()
    )
    plain = plain @ h.causal_mask() @ (h.softmax() @ h.linear(4, 4, bias=True) @ h.dropout()).repeated(2)
    for name, model, form in [("term", rich, "native"), ("graph", rich.graph(), "native"), ("plain", plain, "pyncd")]:
        save(model, folder / f"{name}.json", format=form)
    save(h.term_from(plain.graph()), folder / "edges.json")
    (folder / "packed.json").write_text(json.dumps(compressed(json.loads((folder / "plain.json").read_text()))))
    (folder / "model.cyb").write_text(CYB)
    (folder / "edges.csv").write_text(EDGES)
    return sorted(folder.iterdir())


def places(value):
    found, pending = [], [value]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            found.append((holder, key))
            pending += [holder[key]] * isinstance(holder[key], dict | list)
    return found


def damaged(path, rng):
    data = bytearray(path.read_bytes())
    if path.suffix != ".json" or rng.random() < 0.1:
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 5])] = rng.choice(
                [b"", rng.randbytes(1), str(rng.choice(ODD)).encode(errors="replace")]
            )
        return bytes(data)
    document = json.loads(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        every = places(document)
        holder, key = rng.choice(every)
        # A value from a place of the same kind gets further into a reader than a senseless one.
        alike = [other[k] for other, k in every if k == key and type(other[k]) is type(holder[key])]
        match rng.randrange(6):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(rng.choice(ODD))
            case 2 if type(holder[key]) is int:
                holder[key] += rng.choice([-1, 1])
            case _:
                holder[key] = copy.deepcopy(rng.choice(alike))
    return json.dumps(document).encode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, folder, counts = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="fuzz-")), Counter()
    sources = samples(folder) + options.files

    def expire(*_):
        raise TooSlow

    signal.signal(signal.SIGPROF, expire)
    for number in range(options.cases):
        source = rng.choice(sources)
        path = folder / f"case-{number}{source.suffix}"
        path.write_bytes(damaged(source, rng))
        outcome = "refused"
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            with contextlib.suppress(h.RewriteError):
                edges = path if path.suffix == ".csv" else folder / "edges.csv"
                model = (
                    load(path)
                    if path.suffix == ".json"
                    else load(path if path.suffix == ".cyb" else folder / "model.cyb", graph=edges)
                )
                repr(model.graph() if isinstance(model, h.Term) else model)
                outcome = "loaded"
            path.unlink()
        except (Exception, TooSlow) as error:
            outcome, frame = "failed", traceback.extract_tb(error.__traceback__)[-1]
            print(f"{path}: {error!r:.200} at {Path(frame.filename).name}:{frame.lineno}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        counts[outcome] += 1
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("loaded", "refused", "failed")))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
