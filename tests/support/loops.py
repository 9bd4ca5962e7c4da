"""Python loops over time, as people spell them. Each takes arrays whose first axis is time."""

import torch
import torch.nn.functional as F


def listed(a, x):
    h, out = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        h = a[t].sigmoid() * h + x[t]
        out.append(h.tanh())
    return torch.stack(out)


def preallocated(a, x):
    h, out = x.new_zeros(x.shape[1:]), torch.empty_like(x)
    for t in range(len(x)):
        h = a[t].sigmoid() * h + x[t]
        out[t] = h
    return out


def unbound(a, x):
    h, out = 0, []
    for gate, value in zip(a.sigmoid().unbind(), x.unbind(), strict=True):
        h = gate * h + value
        out.append(h[None])
    return torch.cat(out), h


def growing(a, x):
    out = x[:1]
    for t in range(1, len(x)):
        out = torch.cat([out, a[t].sigmoid() * out[-1:] + x[t]])
    return out


def peeled(a, x):
    states = [x[0]]
    for t in range(1, len(x)):
        states.append(a[t].sigmoid() * states[-1] + x[t])
    return torch.stack(states, -1)


def in_place(a, x):
    h = x.clone()
    for t in range(1, len(x)):
        h[t] += a[t].detach().sigmoid() * h[t - 1].clone()
    return h


def backwards(a, x):
    h, out = a[0], torch.zeros_like(x)
    for t in reversed(range(len(x))):
        h = 0.9 * h + x[t]
        out[t] = h
    return out


def two_steps_back(a, x):
    out = [x[0], x[1]]
    for t in range(2, len(x)):
        out.append(0.5 * out[-1] - a[t].sigmoid() * 0.2 * out[-2] + x[t])
    return torch.stack(out)


def three_carries(a, x):
    top, below, peak = torch.zeros_like(x[0]), torch.zeros_like(x[0]), torch.zeros_like(x[0]) - 1e38
    out = torch.zeros_like(x)
    for t in range(len(x)):
        most = torch.maximum(peak, a[t])
        old, new = (peak - most).exp(), (a[t] - most).exp()
        out[t] = (old * top + new * x[t]) / (old * below + new)
        most = torch.maximum(peak - 0.25, a[t])
        old, new = (peak - 0.25 - most).exp(), (a[t] - most).exp()
        top, below, peak = old * top + new * x[t], old * below + new, most
    return out


def last_only(a, x):
    h = a[0]
    for row in x:
        h = torch.tanh(torch.cat([h, row], -1) @ torch.cat([a[1:3], a[3:5]]).flatten(0, 1)[:6])
    return h


def two_layers(a, x):
    rows = list(x)
    for layer in range(2):
        h = torch.zeros_like(x[0])
        for t in range(len(rows)):
            h = rows[t] = torch.tanh(h * a[layer] + rows[t])
    return torch.stack(rows, 1)


def pairs_of_rows(a, x):
    h, out = a[:2], []
    for t in range(0, len(x) - 1, 2):
        h = F.softsign(h + x[t : t + 2])
        out.append(h)
    return torch.cat(out)


def counted(a, x):
    mean, out = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        mean = (mean * t + x[t] * a[t]) / (t + 1)
        out.append(mean)
    return torch.stack(out)


SPELLINGS = [
    listed,
    preallocated,
    unbound,
    growing,
    peeled,
    in_place,
    backwards,
    two_steps_back,
    three_carries,
    last_only,
    two_layers,
    pairs_of_rows,
    counted,
]


def memory(update, read=lambda q, state, old, k, v: (q[:, None] @ state)[:, 0]):
    """A loop over a matrix for each head. It takes q, k, v and g as [time, head, width]."""

    def loop(q, k, v, g):
        state, out = q.new_zeros(q.shape[1], k.shape[2], v.shape[2]), []
        for t in range(len(q)):
            state, old = update(state, k[t], v[t], g[t]), state
            out.append(read(q[t], state, old, k[t], v[t]))
        return torch.stack(out), state

    return loop


def outer(k, v):
    return k[:, :, None] * v[:, None]


def corrected(state, k, v, g):
    return state + outer(k, g[:, -1:] * (v - (state * k[:, :, None]).sum(1)))


def normalised(q, k, v, g):
    state, total, out = 0, 0, []
    for t in range(len(q)):
        key, query = F.elu(k[t]) + 1, F.elu(q[t]) + 1
        state, total = state + outer(key, v[t]), total + key
        out.append(torch.einsum("hd,hde->he", query, state) / (query * total).sum(-1, keepdim=True))
    return (torch.stack(out),)


def with_bonus(q, state, old, k, v):
    return torch.einsum("hd,hde->he", q, old + 0.5 * outer(k, v))


RECURRENCES = {
    "no gate": memory(lambda s, k, v, g: s + outer(k, v)),
    "a fixed decay": memory(lambda s, k, v, g: 0.9 * s + outer(k, v)),
    "a gate for each head": memory(lambda s, k, v, g: g[:, :1, None] * s + outer(k, v)),
    "a gate for each key": memory(lambda s, k, v, g: g[:, :, None] * s + outer(k, v)),
    "a gate for each value": memory(lambda s, k, v, g: g[:, None] * s + outer(k, v)),
    "a moving average": memory(lambda s, k, v, g: s + g[:, :1, None] * (outer(k, v) - s)),
    "resets": memory(lambda s, k, v, g: torch.where(g[:, :1, None] < 0.2, 0, s) + outer(k, v)),
    "a bonus for the present": memory(lambda s, k, v, g: g[:, :, None] * s + outer(k, v), with_bonus),
    "the delta rule": memory(corrected),
    "the gated delta rule": memory(lambda s, k, v, g: corrected(g[:, :1, None] * s, k, v, g)),
    "the delta rule with key gates": memory(lambda s, k, v, g: corrected(g[:, :, None] * s, k, v, g)),
    "an erasure beside a write": memory(
        lambda s, k, v, g: g[:, :, None] * s - (k * g)[:, :, None] @ (k[:, None] @ s) + outer(k.flip(1), v)
    ),
    "a normaliser": normalised,
    "the whole state": lambda q, k, v, g: (listed(g, v),),
}


def gaps(x):
    steps = torch.arange(x.shape[-2])
    return steps[:, None] - steps


def decayed(q, k, v, g):
    total = F.logsigmoid(g[..., :1]).cumsum(-2)
    return (q @ k.mT * (total - total.mT).masked_fill(gaps(q) < 0, -torch.inf).exp()) @ v


def averaged(q, k, v, g):
    scores = (q.exp() @ k.exp().mT) * torch.ones_like(q @ k.mT).tril()
    return scores @ v / scores.sum(-1, keepdim=True)


def retained(q, k, v, g):
    keep = 1 - 2.0 ** (-3.0 - torch.arange(len(q)))
    return (q @ k.mT / 4 * (keep[:, None, None] ** gaps(q).clamp(min=0)).tril()) @ v


# These take q, k, v and g as [head, time, width].
MASKED_SUMS = {
    "plain": lambda q, k, v, g: (q @ k.mT).tril() @ v,
    "strictly earlier": lambda q, k, v, g: torch.einsum("hij,hje->ihe", (q @ k.mT).tril(-1), v),
    "a learnt decay": decayed,
    "a slope": lambda q, k, v, g: (q @ k.mT * (-g[:, :1, :1].exp() * gaps(q).clamp(min=0)).exp() * (gaps(q) >= 0)) @ v,
    "powers": retained,
    "a normaliser": averaged,
}
