"""Judging a counterexample with plain torch."""

import copy

import torch


def outputs(module, state, args):
    module = copy.deepcopy(module).double()
    module.load_state_dict(state)
    with torch.no_grad():
        result = module(*copy.deepcopy(args))
    return list(result) if isinstance(result, tuple) else [result]


def separates(left, right, example):
    """Whether the two modules give finite results that differ by far more than rounding."""
    sides = outputs(left, example.state, example.args), outputs(right, example.right_state, example.args)
    for a, b in zip(*sides, strict=True):
        if a.shape != b.shape:
            return True
        finite = a.isfinite() & b.isfinite()
        a, b = a[finite].double(), b[finite].double()
        if a.numel() and (a - b).abs().max() > 1e-7 * torch.maximum(a.abs(), b.abs()).max():
            return True
    return False
