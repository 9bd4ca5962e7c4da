"""Loops over time, each beside the same function in closed, chunked or doubling form. Time is the first axis."""

import torch
import torch.nn.functional as F


def attention_loop(gate):
    def loop(q, k, v, g):
        state, out = 0, torch.zeros_like(v)
        for t in range(len(q)):
            state = gate(g[t]) * state + torch.outer(k[t], v[t])
            out[t] = q[t] @ state
        return out

    return loop


def gaps(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def by_differences(q, k, v, logs):
    total = logs.cumsum(-1)[..., None]
    return (q @ k.mT * (total - total.mT).masked_fill(gaps(q.shape[-2]) < 0, -torch.inf).exp()) @ v


def by_segments(q, k, v, g):
    segments = g[:, :1].expand(-1, len(q)).masked_fill(gaps(len(q)) <= 0, 0).cumsum(0)
    return (q @ k.T * segments.masked_fill(gaps(len(q)) < 0, -torch.inf).exp()) @ v


def by_key_ratios(q, k, v, g):
    total = g.cumsum(0)
    return ((q * total.exp()) @ (k * (-total).exp()).T).tril() @ v


def in_chunks(size):
    def chunked(q, k, v, g):
        q, k, v, logs = (x.unflatten(0, (-1, size)) for x in (q, k, v, g[:, 0]))
        total = logs.cumsum(-1)[..., None]
        written, kept = (k * (total[:, -1:] - total).exp()).mT @ v, total[:, -1:].exp()
        states = [torch.zeros_like(written[0])]
        for c in range(len(q) - 1):
            states.append(states[-1] * kept[c] + written[c])
        return (by_differences(q, k, v, logs) + (q * total.exp()) @ torch.stack(states)).flatten(0, 1)

    return chunked


def chunk_by_chunk(size):
    def chunked(q, k, v, g):
        state, out = q.new_zeros(k.shape[1], v.shape[1]), []
        for query, key, value in zip(q.split(size), k.split(size), v.split(size), strict=True):
            out.append(query @ state + (query @ key.T).tril() @ value)
            state = state + key.T @ value
        return torch.cat(out)

    return chunked


def from_zero(q, k, v, g):
    h, out = torch.zeros_like(v[0]), []
    for t in range(len(v)):
        h = g[t].sigmoid() * h + v[t]
        out.append(h)
    return torch.stack(out)


def peeled(q, k, v, g):
    return stepwise(v[0], g.sigmoid(), v)


def stepwise(first, gates, v):
    states = [first]
    for t in range(1, len(v)):
        states.append(gates[t] * states[-1] + v[t])
    return torch.stack(states)


def by_doubling(q, k, v, g):
    a, distance = g.sigmoid(), 1
    while distance < len(v):
        v = torch.cat([v[:distance], a[distance:] * v[:-distance] + v[distance:]])
        a, distance = torch.cat([a[:distance], a[distance:] * a[:-distance]]), 2 * distance
    return v


def by_padded_doubling(q, k, v, g):
    a = g.sigmoid()
    for level in range((len(v) - 1).bit_length()):
        v = v + a * F.pad(v, (0, 0, 2**level, -(2**level)))
        a = a * F.pad(a, (0, 0, 2**level, -(2**level)), value=1.0)
    return v


def by_running_products(q, k, v, g):
    kept = g.sigmoid().cumprod(0)
    return kept * (v / kept).cumsum(0)


def running_total(q, k, v, g):
    total, out = 0, []
    for row in v:
        total = total + row
        out.append(total)
    return torch.stack(out)


decaying = attention_loop(lambda g: g[0].exp())
PAIRS = {
    "no gate": (attention_loop(lambda g: 1), lambda q, k, v, g: (q @ k.T).tril() @ v),
    "differences": (decaying, lambda q, k, v, g: by_differences(q, k, v, g[:, 0])),
    "a sigmoid": (
        attention_loop(lambda g: g[0].sigmoid()),
        lambda q, k, v, g: by_differences(q, k, v, F.logsigmoid(g[:, 0])),
    ),
    "segments": (decaying, by_segments),
    "a fixed decay": (attention_loop(lambda g: 0.75), lambda q, k, v, g: (q @ k.T * 0.75 ** gaps(len(q))).tril() @ v),
    "key gates": (attention_loop(lambda g: g[:, None].exp()), by_key_ratios),
    "running products": (from_zero, by_running_products),
    "a running total": (running_total, lambda q, k, v, g: v.cumsum(0)),
    "chunks": (decaying, in_chunks(8)),
    "ragged chunks": (attention_loop(lambda g: 1), chunk_by_chunk(7)),
    "doubling": (from_zero, by_doubling),
    "doubling, peeled": (peeled, by_padded_doubling),
    "peeled": (from_zero, peeled),
}
