"""Recurrent layers, each direction of each layer as one scan over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.wire import Array
from rewrite.capturing.operators.creation import dropped
from rewrite.capturing.operators.registry import Call, handles, require

_f = b.pointwise


class _Weights(NamedTuple):
    of_input: Array
    of_state: Array
    input_bias: Array | None
    state_bias: Array | None
    projection: Array | None


def _linear(x: Array, matrix: Array, bias: Array | None = None) -> Array:
    y = b.contract(b.broadcast(x.insert(-2), matrix), 1)
    return y if bias is None else b.add(y, bias)


def _gates(x: Array, count: int) -> list[Array]:
    width = x.shape[-1] // count
    return [x.narrow(-1, k * width, width) for k in range(count)]


def _lstm(given: Array, recalled: Array, state: Sequence[Array]) -> list[Array]:
    write, forget, content, show = _gates(b.add(given, recalled), 4)
    cell = b.add(b.mul(_f("sigmoid", forget), state[1]), b.mul(_f("sigmoid", write), _f("tanh", content)))
    return [b.mul(_f("sigmoid", show), _f("tanh", cell)), cell]


def _gru(given: Array, recalled: Array, state: Sequence[Array]) -> list[Array]:
    new, old = _gates(given, 3), _gates(recalled, 3)
    reset, keep = (_f("sigmoid", b.add(new[k], old[k])) for k in range(2))
    content = _f("tanh", b.add(new[2], b.mul(reset, old[2])))
    return [b.add(b.mul(b.sub(state[0], content), keep), content)]


_CELLS: dict[str, Callable[[Array, Array, Sequence[Array]], list[Array]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, recalled, _: [_f("tanh", b.add(given, recalled))],
    "rnn_relu": lambda given, recalled, _: [_f("relu", b.add(given, recalled))],
}
"""The next state, from the linear maps of the input and of the hidden state."""


def _backwards(x: Array) -> Array:
    return x.narrow(0, x.shape[0] - 1, x.shape[0], -1)


def _run(name: str, x: Array, first: Sequence[Array], weights: _Weights) -> list[Array]:
    """The last state, then the hidden state after each step. Time is the first axis."""
    loop = ops.Scan("step", (0,), (x.shape[0],), 1, len(first))
    state = [b.carry(loop, slot, like) for slot, like in enumerate(first)]
    given = _linear(x, weights.of_input, weights.input_bias).select(0, loop.start.ix)
    hidden, *rest = _CELLS[name](given, _linear(state[0], weights.of_state, weights.state_bias), state)
    hidden = hidden if weights.projection is None else _linear(hidden, weights.projection)
    return b.scan(loop, first, [hidden, *rest], [hidden.insert(0)])


@handles(" ".join(f"{name}.input" for name in _CELLS))
def _recurrent(
    call: Call,
    x: Array,
    first: Array | list[Array],
    parameters: list[Array],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Array]:
    require(x.rank == 3 and 0 not in x.shape)
    x = call.array(x.move(1, 0) if batch_first else x)
    starts = [call.array(state) for state in (first if isinstance(first, list) else [first])]
    directions = 2 if bidirectional else 1
    each = len(parameters) // (layers * directions)
    ends: list[list[Array]] = []
    for layer in range(layers):
        x = dropped(call, x, dropout, None) if layer and train else x
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            own = [call.array(weight) for weight in parameters[number * each : (number + 1) * each]]
            input_bias, state_bias = (own[2], own[3]) if has_biases else (None, None)
            weights = _Weights(own[0], own[1], input_bias, state_bias, own[-1] if each % 2 else None)
            state = [start.select(0, number) for start in starts]
            *last, hidden = _run(call.name, _backwards(x) if direction else x, state, weights)
            ends.append(last)
            outputs.append(_backwards(hidden) if direction else hidden)
        x = b.concat(outputs, -1)
    stacked = [b.concat([last[slot].insert(0) for last in ends], 0) for slot in range(len(starts))]
    return [x.move(0, 1) if batch_first else x, *stacked]


@handles(" ".join(f"{name}_cell" for name in _CELLS))
def _cell(
    call: Call,
    x: Array,
    first: Array | list[Array],
    of_input: Array,
    of_state: Array,
    input_bias: Array | None,
    state_bias: Array | None,
) -> Array | list[Array]:
    """One step. torch's own spelling would have to be traced anew at each step of a loop."""
    state = first if isinstance(first, list) else [first]
    operands = (x, *state, of_input, of_state, input_bias, state_bias)
    require({y.dtype for y in operands if y} == {kind.dtype for kind in call.types} == {call.dtype})
    given, recalled = _linear(x, of_input, input_bias), _linear(state[0], of_state, state_bias)
    following = _CELLS[call.name.removesuffix("_cell")](given, recalled, state)
    return following if isinstance(first, list) else following[0]
