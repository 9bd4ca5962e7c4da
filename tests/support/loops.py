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
