"""Random programs on hard inputs, through every backend, against torch itself.

    python tests/support/fuzz.py 0 500      # the seeds from 0 up to 500
    python tests/support/fuzz.py 17         # one seed, with its traceback

A seed picks a program, a datatype, a mode, a route and the inputs. Triton needs TRITON_INTERPRET=1, or else its seeds
take the torch backend.
"""

import copy
import math
import os
import random
import sys
import warnings
from dataclasses import dataclass

import programs
import torch

import rewrite
from rewrite.lowering import BACKENDS, lower

ROUTES = {"default": 22, "torch": 28, "unoptimised": 30, "compile": 6, "triton": 6, "c": 8, "inductor": 0.2}
"""How often each is taken. "unoptimised" lowers the captured graph as it stands, and "compile" is torch.compile."""
SPECIALS = {
    "nan": [math.nan],
    "inf": [math.inf, -math.inf],
    "zeros": [0.0, -0.0],
    "large": [-100.0, 100.0, 3000.0],
}
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@dataclass(frozen=True)
class Case:
    seed: int
    large: bool
    route: str
    dtype: torch.dtype
    autocast: bool
    train: bool
    strided: bool
    values: str
    """What is strewn among the inputs: one of `SPECIALS`, "ties", or "ordinary" for nothing."""
    hard_example: bool
    """Whether the form is made on such inputs too, and not only run on them."""

    @staticmethod
    def of(seed):
        rng = random.Random(seed)
        dtype = rng.choices(list(TOLERANCE), [2, 5, 1, 2])[0]
        route = rng.choices(list(ROUTES), list(ROUTES.values()))[0]
        missing = route == "c" and route not in BACKENDS
        if missing or (route == "triton" and os.environ.get("TRITON_INTERPRET") != "1"):
            route = "torch"
        large, autocast = rng.random() < 0.07, rng.random() < 0.3 and dtype == torch.float32
        train, strided, hard_example = (rng.random() < 0.4 for _ in range(3))
        values = rng.choice([*SPECIALS, "ties", "ordinary"])
        return Case(seed, large, route, dtype, autocast, train, strided, values, hard_example)

    def model(self):
        torch.manual_seed(self.seed)
        kind = programs.LargeProgram if self.large else programs.SmallProgram
        return kind(random.Random(-self.seed)).to(self.dtype).train(self.train)

    def arguments(self, model, hard):
        shapes = model.shapes if self.large else [(programs.ROWS, programs.COLUMNS)] * 2
        xs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        if hard and self.values == "ties":
            xs = [x.round() for x in xs]
        elif hard and self.values in SPECIALS:
            for value in SPECIALS[self.values]:
                x = xs[int(torch.randint(len(xs), ()))]
                x.view(-1)[torch.randint(x.numel(), (1,))] = value
            if self.values == "zeros":
                xs[-1][-1] = 0
        xs = [x.to(self.dtype) for x in xs]
        # torch draws a dropout mask in the order of memory, which a form takes from its example.
        draws = self.train and any(isinstance(layer, torch.nn.Dropout) for layer in model.modules())
        if self.strided and (hard or draws):
            xs = [x.t().contiguous().t() if k % 2 else x.repeat_interleave(2, -1)[..., ::2] for k, x in enumerate(xs)]
        labels = torch.randint(programs.COLUMNS, (programs.ROWS,))
        if hard:
            labels[torch.rand(programs.ROWS) < 0.3] = -100
        return tuple(xs) if self.large else (*xs, labels)

    def mode(self):
        return torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.autocast)


def observe(case, module, owner, args, gradients=True):
    """By name: the result, the buffers afterwards and the gradients. `owner` has the module's weights."""
    args = [x.detach().requires_grad_(gradients and x.is_floating_point()) for x in args]
    torch.manual_seed(0)
    with case.mode(), torch.set_grad_enabled(gradients):
        result = module(*args)
    seen = {"result": result.detach(), **{name: x.clone() for name, x in owner.named_buffers()}}
    leaves = {f"input {k}": x for k, x in enumerate(args) if x.requires_grad} | dict(owner.named_parameters())
    if result.requires_grad:
        direction = torch.linspace(1, 2, result.numel()).view(result.shape).to(result.dtype)
        found = torch.autograd.grad(result, list(leaves.values()), direction, materialize_grads=True)
        seen |= {f"gradient of {name}": x for name, x in zip(leaves, found, strict=True)}
    return seen


def compare(case, name, got, want, exact, nudged, skips):
    """`got` may be off by ten times what rounding does to the original, or a nudge of its inputs does in float64."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{name} is {got.dtype}{list(got.shape)}"
    got, want, exact, nudged = (x.double() for x in (got, want, exact, nudged))
    # Where only the original's datatype overflows, a form may do better or the same.
    finite = want.isfinite() & exact.isfinite() & nudged.isfinite()
    if name.startswith("gradient") and not finite.all():
        return
    assert got[finite].isfinite().all(), f"{name} is not finite where the original's is"
    lost = got[~want.isfinite() & ~exact.isfinite()].isfinite().any()
    assert skips or not lost, f"{name} is finite where the original's is not"
    noise = max(float((x - exact)[finite].norm()) for x in (want, nudged))
    error = min(float((got - x)[finite].norm()) for x in (want, exact))
    tolerance = TOLERANCE[torch.bfloat16 if case.autocast else case.dtype]
    allowed = 10 * noise + tolerance * (float(exact[finite].norm()) + 1)
    assert error <= allowed, f"{name} is off by {error:.2g}, where {allowed:.2g} is allowed"


def optimised(case, model, example):
    """What stands in for the model on the case's route, and its `Form` if there is one."""
    if case.route == "compile":
        torch.compiler.reset()
        return torch.compile(model, backend="rewrite", options={"target": programs.cramped()}), None
    with case.mode():
        if case.route == "unoptimised":
            return lower(rewrite.capture(model, example), original=model).module, None
        options = {"backend": None if case.route == "default" else case.route, "cache": False, "timeout": 600}
        target = "a100" if case.route == "triton" else programs.cramped()
        form = rewrite.optimize(model, example, target=target, **options)
        rewrite.check(form.proof)
    assert not [note for note in form.notes if "rule failed" in note], form.notes
    return form.module, form


def survives(seed):
    """Raises AssertionError unless the seed's program behaves on its route as in torch. Returns its form, if any."""
    case = Case.of(seed)
    model = case.model()
    args = case.arguments(model, hard=True)
    example = args if case.hard_example else case.arguments(model, hard=False)
    try:
        want = observe(case, *[copy.deepcopy(model)] * 2, args)
    except RuntimeError:
        return None  # torch itself rejects the program, as it does some mixed datatypes.
    plain = Case(**vars(case) | {"autocast": False})
    wide = [x.double() if x.is_floating_point() else x for x in args]
    epsilon = torch.finfo(torch.bfloat16 if case.autocast else case.dtype).eps
    moved = [x * (1 + epsilon * torch.randn_like(x)) if x.is_floating_point() else x for x in wide]
    exact, nudged = (observe(plain, *[copy.deepcopy(model).double()] * 2, xs) for xs in (wide, moved))
    state = copy.deepcopy(model.state_dict())
    module, form = optimised(case, model, example)
    # A loop that leaves out masked tiles never multiplies their zeros by a NaN, and nor does torch's fused attention.
    if case.large:
        skips = case.route != "unoptimised"
    else:
        skips = any(step is programs.causal_attention for step, _ in model.steps)
    for gradients in (False, True):
        model.load_state_dict(state)
        got = observe(case, module, model, args, gradients)
        for name in want if gradients else got:
            ours = got.get(name, torch.zeros_like(want[name]))
            compare(case, name, ours, want[name], exact[name], nudged[name], skips)
    return form


def failures(seeds):
    for seed in seeds:
        try:
            survives(seed)
        except Exception as error:
            yield f"{Case.of(seed)}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, *stop = map(int, sys.argv[1:])
    if not stop:
        print(Case.of(first), survives(first), sep="\n")
        sys.exit()
    count = 0
    for failure in failures(range(first, stop[0])):
        count += 1
        print(failure, flush=True)
    print(f"{count} of {stop[0] - first} failed")
    sys.exit(bool(count))
