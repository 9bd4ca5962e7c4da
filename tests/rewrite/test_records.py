"""Every column of every pointwise function's record, against its numpy value or against torch."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hypergraph.ops import POINTWISE
from hypergraph.ops.formula import COTANGENT, OPERANDS, RESULT
from rewrite.capturing.operators.elementwise import clamp_shares_ties

ORDINARY = [-3.5, -2.5, -1.0, -0.5, -1e-3, 0.0, 1e-3, 0.5, 1.0, 1.5, 3.0, 11.25]
EDGES = [-math.inf, -1e200, -1e-200, -0.0, 1e-200, 1e200, math.inf, math.nan]
FLOATS = [name for name, f in POINTWISE.items() if f.takes("float64") and not f.test and name != "where"]


def having(column):
    return [name for name in FLOATS if getattr(POINTWISE[name], column)]


def grid(function, values):
    return list(np.array(list(itertools.product(values, repeat=function.arity or 2))).T)


def computed(formula, variables):
    def apply(name, *xs):
        return xs[0] * xs[1] if name == "mul" else POINTWISE[name].numpy(*xs)

    return formula.compute(variables, np.float64, apply)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", having("definition"))
def test_a_definition_is_the_function(name):
    function = POINTWISE[name]
    xs = grid(function, ORDINARY)
    found = computed(function.definition, dict(zip(OPERANDS, xs, strict=False)))
    np.testing.assert_allclose(found, function.numpy(*xs), rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("name", having("recipe"))
def test_a_recipe_is_accurate_at_the_edges_too(name):
    function = POINTWISE[name]
    xs = grid(function, ORDINARY + EDGES)
    found = computed(function.recipe, dict(zip(OPERANDS, xs, strict=False)))
    np.testing.assert_allclose(found, function.numpy(*xs), rtol=1e-13)


@pytest.mark.parametrize("name", FLOATS)
def test_values_and_derivatives_are_torch_s(name):
    function = POINTWISE[name]
    xs = grid(function, ORDINARY)
    tensors = [torch.tensor(x, requires_grad=True) for x in xs]
    names = [f"x{k}" for k in range(len(xs))]
    result = eval(function.torch.format(*names), {"torch": torch, "F": F, **dict(zip(names, tensors, strict=True))})
    np.testing.assert_allclose(function.numpy(*xs), result.detach(), rtol=1e-10, atol=1e-14)
    if not any(function.derivative):
        return
    defined = np.isfinite(result.detach().numpy())
    if name.startswith("clamp") and torch.__version__ >= "2.14":
        defined &= xs[0] != xs[1]  # There lowering does not use this spelling for two tensors.
    if name.startswith("clamp") and clamp_shares_ties():
        defined &= xs[0] != xs[1]
    gradients = torch.autograd.grad(result, tensors, torch.full_like(result, 3))
    variables = {**dict(zip(OPERANDS, xs, strict=False)), RESULT: function.numpy(*xs), COTANGENT: np.float64(3)}
    for formula, expected in zip(function.derivative, gradients, strict=True):
        found = np.broadcast_to(computed(formula, variables), defined.shape)
        np.testing.assert_allclose(found[defined], expected.numpy()[defined], rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("name", having("signs"))
def test_signs_slope_parity_and_special_values(name):
    function = POINTWISE[name]
    x = np.array(ORDINARY)
    y = np.asarray(function.numpy(x), np.float64)
    defined = np.isfinite(y)
    for operand, result in zip(x[defined], y[defined], strict=True):
        assert np.sign(operand) in function.domain
        assert np.sign(result) in function.signs[int(np.sign(operand)) + 2]
    assert function.partial or defined.all()
    if function.slope:
        for side in [x < 0, x > 0] if function.slope < 0 else [defined]:
            assert (np.sign(np.diff(y[defined & side])) == function.slope).all()
    if function.parity:
        np.testing.assert_allclose(function.numpy(-x)[defined], function.parity * y[defined])
    for point, value in function.values.items():
        assert function.numpy(np.float64(point)) == value
