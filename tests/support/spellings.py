"""Further model-labelled pairs: other spellings of each kind that the prover covers, and near misses of them."""

# ruff: noqa: E501

import math

import torch
import torch.nn.functional as F
from pairs import CASES, Case, Net, future, param, scores, trained
from torch import nn

INF = math.inf


def add(tier, equal, name, left, right, *shapes, **state):
    """A shape stands for a normal tensor, as an argument or as a parameter. A function makes any other value."""

    def build():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(len(name))
            args = tuple(s() if callable(s) else torch.randn(s) for s in shapes)
            made = {key: s() if callable(s) else param(*s) for key, s in state.items()}
        return Net(left, made).train(tier == "stochastic"), Net(right, made).train(tier == "stochastic"), args

    SPELLINGS.append(Case(name, tier, equal, "", build))


def same(tier, name, *rest, **state):
    add(tier, True, name, *rest, **state)


def apart(tier, name, *rest, **state):
    add(tier, False, name, *rest, **state)


def ints(high, *shape):
    return lambda: torch.randint(high, shape)


def flags(*shape):
    return lambda: torch.rand(shape) < 0.7


SPELLINGS = []


def written_in_tiles(m, x):
    out = x.new_zeros(7, 5)
    for start in range(0, 7, 3):
        out[start : start + 3] = F.relu(x[start : start + 3] @ m.w)
    return out


def accumulated_in_tiles(m, x, stop=6):
    out = x.new_zeros(4, 6)
    for i in range(0, 4, 2):
        for j in range(0, 6, 4):
            for k in range(0, stop, 2):
                out[i : i + 2, j : j + 4] += x[i : i + 2, k : k + 2] @ m.w[k : k + 2, j : j + 4]
    return out


def token_shift(m, x):
    out = x.roll(1, 1).clone()
    out[:, 0] = 0
    return out


def interleaved_by_writing(m, x, y):
    out = x.new_empty(3, 8)
    out[:, 0::2], out[:, 1::2] = x, y
    return out


def windows(x):
    return x.view(2, 2, 2, 3, 2, 3).permute(0, 1, 3, 2, 4, 5).reshape(12, 4, 3)


def shifted_taps(m, x):
    padded = F.pad(x, (2, 0))
    return sum(padded[..., k : k + 6] * m.w[:, :, k] for k in range(3))


def repvgg(m, x):
    identity = F.pad(torch.eye(3, dtype=x.dtype)[:, :, None, None], (1, 1, 1, 1))
    return F.conv2d(x, m.a + F.pad(m.b, (1, 1, 1, 1)) + identity, padding=1)


def zero_stuffed(m, x):
    spread = torch.stack([x, torch.zeros_like(x)], -1).flatten(-2)[..., :-1]
    return F.conv1d(spread, m.w.transpose(0, 1).flip(-1), padding=2)


def welford(m, x):
    a, b = x[:, :3], x[:, 3:]
    delta = b.mean(-1) - a.mean(-1)
    return (a.var(-1, correction=0) * 3 + b.var(-1, correction=0) * 5 + delta**2 * 15 / 8) / 8


def group_norm(m, x):
    g = x.view(2, 2, -1)
    g = (g - g.mean(-1, keepdim=True)) / (g.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    return g.view(2, 4, 3) * m.norm.weight[:, None] + m.norm.bias[:, None]


def causal_in_blocks(m, q, k, v):
    rows = []
    for start in range(0, 6, 2):
        logits = scores(q[:, start : start + 2], k[:, : start + 2])
        rows.append(logits.masked_fill(future(6)[start : start + 2, : start + 2], -INF).softmax(-1) @ v[:, : start + 2])
    return torch.cat(rows, 1)


def causal_flash(m, q, k, v):
    peak = torch.full_like(q[..., :1], -INF)
    total, out = torch.zeros_like(peak), torch.zeros_like(q)
    for start in range(0, 6, 2):
        logits = scores(q, k[:, start : start + 2]).masked_fill(future(6)[:, start : start + 2], -INF)
        higher = torch.maximum(peak, logits.amax(-1, keepdim=True))
        weights, rescale = (logits - higher).exp(), (peak - higher).exp()
        total, out = total * rescale + weights.sum(-1, keepdim=True), out * rescale + weights @ v[:, start : start + 2]
        peak = higher
    return out / total


def recurrent_attention(m, q, k, v, decay=1.0):
    state, rows = q.new_zeros(2, 3, 3), []
    for t in range(4):
        state = decay * state + k[:, t, :, None] * v[:, t, None, :]
        rows.append((q[:, t, :, None] * state).sum(1))
    return torch.stack(rows, 1)


def retention(m, q, k, v):
    age = torch.arange(4)[:, None] - torch.arange(4)
    return (q @ k.mT * (0.5 ** age.to(q.dtype)).tril()) @ v


def gated_scan(m, a, x):
    h, rows = torch.zeros_like(x[:, 0]), []
    for t in range(4):
        h = a[:, t].exp() * h + x[:, t]
        rows.append(h)
    return torch.stack(rows, 1)


def complex_rope(m, x, angle):
    turned = torch.view_as_complex(x.view(4, 3, 2)) * torch.polar(torch.ones_like(angle), angle)
    return torch.view_as_real(turned).flatten(1)


def real_rope(m, x, angle, sign=1):
    a, b, c, s = x[:, 0::2], x[:, 1::2], angle.cos(), sign * angle.sin()
    return torch.stack([a * c - b * s, a * s + b * c], -1).flatten(1)


def karatsuba(m, x, y):
    p, q, r = x @ m.a, y @ m.b, (x + y) @ (m.a + m.b)
    return p - q, r - p - q


def complex_product(m, x, y):
    z = torch.complex(x, y) @ torch.complex(m.a, m.b)
    return z.real, z.imag


def renormalised_gates(m, x):
    top = x.softmax(-1).topk(2, -1).values
    return top / top.sum(-1, keepdim=True)


def lstm_cell(m, x, h, c):
    i, f, g, o = (torch.cat([x, h], -1) @ torch.cat([m.cell.weight_ih, m.cell.weight_hh], 1).T + m.cell.bias_ih + m.cell.bias_hh).chunk(4, -1)  # fmt: skip
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def winograd(m, x):
    d, g = [x[..., k : k + 6 : 2] for k in range(4)], m.w.unbind(-1)
    a, b = g[0] @ (d[0] - d[2]), (g[0] + g[1] + g[2]) / 2 @ (d[1] + d[2])
    c, e = (g[0] - g[1] + g[2]) / 2 @ (d[2] - d[1]), g[2] @ (d[1] - d[3])
    return torch.stack([a + b + c, b - c - e], -1).flatten(-2)


def hadamard(x):
    return x.new_tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]) / 2


def chunked_linear_attention(m, q, k, v):
    state, rows = q.new_zeros(2, 4, 4), []
    for a, b, c in zip(q.split(2, 1), k.split(2, 1), v.split(2, 1), strict=True):
        rows.append(a @ state + (a @ b.mT).tril() @ c)
        state = state + b.mT @ c
    return torch.cat(rows, 1)


def window_by_unfold(m, q, k, v):
    k, v = (F.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1) for x in (k, v))
    outside = torch.arange(6)[:, None] + torch.arange(3) < 2
    weights = (torch.einsum("btd,btdw->btw", q, k) / 2).masked_fill(outside, -INF).softmax(-1)
    return torch.einsum("btw,btdw->btd", weights, v)


def window(m, q, k, v):
    age = torch.arange(6)[:, None] - torch.arange(6)
    return attend(q, k, v, (age >= 0) & (age < 3))


def static_cache(m, q, k, v):
    keys, values = k.new_zeros(2, 8, 4), v.new_zeros(2, 8, 4)
    keys[:, :6], values[:, :6] = k, v
    return attend(q, keys, values, (torch.arange(8) < 6).expand(6, 8))


def decoded_token_by_token(m, q, k, v):
    return torch.cat([attend(q[:, t : t + 1], k[:, : t + 1], v[:, : t + 1]) for t in range(6)], 1)


def ring_attention(m, q, k, v):
    out = mass = None
    for keys, values in zip(k.chunk(3, 1), v.chunk(3, 1), strict=True):
        part, size = scores(q, keys).softmax(-1) @ values, scores(q, keys).logsumexp(-1, keepdim=True)
        if out is not None:
            part, size = out - (size - mass).sigmoid() * (out - part), mass - F.logsigmoid(mass - size)
        out, mass = part, size
    return out


def chunked_loss(m, x, target):
    mass, picked = torch.full_like(x[:, 0], -INF), 0
    for start in range(0, 8, 3):
        logits = x @ m.w[start : start + 3].T
        mass = torch.logaddexp(mass, logits.logsumexp(-1))
        inside = (target >= start) & (target < start + logits.shape[1])
        local = (target - start).clamp(0, logits.shape[1] - 1)
        picked = picked + torch.where(inside, logits.gather(1, local[:, None])[:, 0], 0)
    return (mass - picked).mean()


def experts_by_gather(m, x):
    top, chosen = (x @ m.router).topk(2, -1)
    return (top.softmax(-1)[..., None] * torch.einsum("td,tkde->tke", x, m.w[chosen]).relu()).sum(1)


def experts_in_a_loop(m, x):
    top, chosen = (x @ m.router).topk(2, -1)
    return sum((top.softmax(-1) * (chosen == e)).sum(-1, keepdim=True) * (x @ m.w[e]).relu() for e in range(4))


def selective_scan(m, a, x):
    h, rows = torch.zeros_like(x[:, 0]), []
    for t in range(4):
        h = a[:, t] * h + x[:, t]
        rows.append(h)
    return torch.stack(rows, 1)


def doubling_scan(m, a, x):
    for step in (1, 2):
        x, a = x + a * F.pad(x, (step, -step)), a * F.pad(a, (step, -step), value=1.0)
    return x


def segment_sums(m, a, x):
    gaps = a.cumsum(-1)[:, :, None] - a.cumsum(-1)[:, None]
    return (gaps.masked_fill(future(4), -INF).exp() @ x[..., None])[..., 0]


def shifted_rope(shift):
    def products(m, q, k):
        angle = (torch.arange(4, dtype=q.dtype) + shift)[:, None] * m.freq
        return real_rope(m, q, angle) @ real_rope(m, k, angle).T

    return products


def relative_shift(m, x):
    return F.pad(x, (1, 0)).view(5, 4)[1:].tril()


def top_k_masked(m, x):
    return torch.full_like(x, -INF).scatter(-1, x.topk(2, -1).indices, x.topk(2, -1).values).softmax(-1)


def top_k_scattered(m, x):
    top, chosen = x.topk(2, -1)
    return torch.zeros_like(x).scatter(-1, chosen, top.softmax(-1))


def gru_cell(m, x, h):
    a, b = F.linear(x, m.cell.weight_ih, m.cell.bias_ih).chunk(3, -1), F.linear(h, m.cell.weight_hh, m.cell.bias_hh).chunk(3, -1)  # fmt: skip
    z = (a[1] + b[1]).sigmoid()
    return (1 - z) * (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh() + z * h


def written_multihead(m, x):
    q, k, v = (y.view(2, 3, 2, 2).transpose(1, 2) for y in F.linear(x, m.mha.in_proj_weight, m.mha.in_proj_bias).chunk(3, -1))  # fmt: skip
    heads = scores(q, k).softmax(-1) @ v
    return sum(F.linear(heads[:, h], m.mha.out_proj.weight[:, 2 * h : 2 * h + 2]) for h in range(2)) + m.mha.out_proj.bias  # fmt: skip


def normalised_at_each_step(m, q, k, v):
    total, out = 0, torch.zeros_like(q)
    for keys, values in zip(k.split(1, 1), v.split(1, 1), strict=True):
        weights = scores(q, keys).exp()
        out = (total * out + weights @ values) / (total := total + weights)
    return out


def split_along_a_new_axis(m, q, k, v):
    logits = scores(q[:, None], k.unflatten(1, (3, 2)))
    return (logits.logsumexp(-1).softmax(1)[..., None] * (logits.softmax(-1) @ v.unflatten(1, (3, 2)))).sum(1)


def clamped_variance(m, x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x.square().mean(-1, keepdim=True) - mean**2).clamp(min=0) + 1e-5).rsqrt()


def experts_after_sorting(m, x):
    top, chosen = (x @ m.router).topk(2, -1)
    order = chosen.flatten().argsort()
    rows = (x[order // 2, None] @ m.w[chosen.flatten()[order]])[:, 0].relu() * top.softmax(-1).flatten()[order, None]
    return x.new_zeros(3, 5).index_add(0, order // 2, rows)


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)


def causal_encoder(m, x):
    return m.layer(x, future(x.shape[1]))


def shuffled_neurons(order):
    return lambda m, x: F.gelu(x @ m.a[:, order]) @ m.b[order]


def dropped_by_hand(x):
    return x.masked_fill(torch.rand_like(x) < 0.25, 0) / 0.75


def attend(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


QKV = [(2, 6, 4)] * 3

# fmt: off
same("layout", "writes_in_ragged_tiles", lambda m, x: F.relu(x @ m.w), written_in_tiles, (7, 4), w=(4, 5))
same("layout", "matmul_in_three_loops", lambda m, x: x @ m.w, accumulated_in_tiles, (4, 6), w=(6, 6))
apart("layout", "matmul_loop_one_short", lambda m, x: x @ m.w, lambda m, x: accumulated_in_tiles(m, x, 4), (4, 6), w=(6, 6))
same("layout", "shift_by_pad_or_roll", lambda m, x: F.pad(x, (0, 0, 1, -1)), token_shift, (2, 5, 3))
same("layout", "interleave_by_strided_writes", lambda m, x, y: torch.stack([x, y], -1).flatten(1), interleaved_by_writing, (3, 4), (3, 4))
same("layout", "pixel_shuffle", lambda m, x: F.pixel_shuffle(x, 2), lambda m, x: x.view(1, 2, 2, 2, 3, 3).permute(0, 1, 4, 2, 5, 3).reshape(1, 2, 6, 6), (1, 8, 3, 3))
same("layout", "reflect_padding", lambda m, x: F.pad(x, (2, 1), "reflect"), lambda m, x: torch.cat([x[..., 1:3].flip(-1), x, x[..., -2:-1]], -1), (2, 3, 5))
same("layout", "linear_inside_windows", lambda m, x: windows(x @ m.w), lambda m, x: windows(x) @ m.w, (2, 4, 6, 3), w=(3, 3))
same("layout", "sum_ignores_roll_and_flip", lambda m, x: x.tanh().sum(-1), lambda m, x: x.roll(2, -1).flip(-1).tanh().sum(-1), (3, 7))
same("layout", "padded_then_cropped", lambda m, x: x @ m.w, lambda m, x: (F.pad(x, (0, 3, 0, 1)) @ F.pad(m.w, (0, 2, 0, 3)))[:3, :4], (3, 5), w=(5, 4))
same("layout", "triangles_and_diagonal", lambda m, x: x, lambda m, x: x.tril(-1) + x.triu(1) + torch.diag_embed(x.diagonal()), (4, 4))
same("layout", "nearest_upsampling", lambda m, x: F.interpolate(x, scale_factor=2), lambda m, x: x.repeat_interleave(2, -1).repeat_interleave(2, -2), (1, 2, 3, 3))

same("contraction", "depthwise_causal_conv", lambda m, x: F.conv1d(x, m.w, padding=2, groups=4)[..., :6], shifted_taps, (2, 4, 6), w=(4, 1, 3))
same("contraction", "grouped_conv_in_halves", lambda m, x: F.conv2d(x, m.w, groups=2), lambda m, x: torch.cat([F.conv2d(a, w) for a, w in zip(x.chunk(2, 1), m.w.chunk(2), strict=True)], 1), (1, 4, 5, 5), w=(6, 2, 3, 3))
same("contraction", "branches_merged_into_one_kernel", lambda m, x: F.conv2d(x, m.a, padding=1) + F.conv2d(x, m.b) + x, repvgg, (1, 3, 5, 5), a=(3, 3, 3, 3), b=(3, 3, 1, 1))
same("contraction", "patches_as_linear", lambda m, x: F.conv2d(x, m.w, stride=2).flatten(2).mT, lambda m, x: x.view(1, 3, 2, 2, 3, 2).permute(0, 2, 4, 1, 3, 5).reshape(1, 6, 12) @ m.w.flatten(1).T, (1, 3, 4, 6), w=(5, 3, 2, 2))
same("contraction", "transposed_conv_by_zero_stuffing", lambda m, x: F.conv_transpose1d(x, m.w, stride=2), zero_stuffed, (1, 2, 4), w=(2, 3, 3))
same("contraction", "separable_kernel", lambda m, x: F.conv2d(F.conv2d(x, m.a), m.b), lambda m, x: F.conv2d(x, m.a * m.b), (1, 1, 6, 6), a=(1, 1, 3, 1), b=(1, 1, 1, 3))
same("contraction", "dilation_by_zeros", lambda m, x: F.conv1d(x, m.w, dilation=2), lambda m, x: F.conv1d(x, torch.stack([m.w, 0 * m.w], -1).flatten(-2)[..., :-1]), (1, 2, 9), w=(3, 2, 3))
same("contraction", "kronecker_product", lambda m, x: x @ torch.kron(m.a, m.b), lambda m, x: (m.a.T @ x.view(5, 2, 3) @ m.b).flatten(1), (5, 6), a=(2, 4), b=(3, 2))
same("contraction", "squared_distances", lambda m, x, y: (x[:, None] - y).square().sum(-1), lambda m, x, y: x.square().sum(-1)[:, None] - 2 * x @ y.T + y.square().sum(-1), (4, 3), (5, 3))
same("contraction", "pooling_before_pointwise_conv", lambda m, x: F.avg_pool2d(m.conv(x), 2), lambda m, x: m.conv(F.avg_pool2d(x, 2)), (1, 3, 4, 4), conv=lambda: nn.Conv2d(3, 2, 1))
same("contraction", "recurrent_linear_attention", lambda m, q, k, v: (q @ k.mT).tril() @ v, recurrent_attention, *[(2, 4, 3)] * 3)
same("contraction", "retention_with_decay", retention, lambda m, q, k, v: recurrent_attention(m, q, k, v, 0.5), *[(2, 4, 3)] * 3)
same("contraction", "cumsum_as_triangle", lambda m, x: x.cumsum(-1), lambda m, x: x @ torch.ones(5, 5, dtype=x.dtype).triu(), (3, 5))
same("contraction", "suffix_sums", lambda m, x: x.flip(-1).cumsum(-1).flip(-1), lambda m, x: x.sum(-1, keepdim=True) - x.cumsum(-1) + x, (3, 5))
same("contraction", "lstm_cell_fused", lambda m, x, h, c: m.cell(x, (h, c)), lstm_cell, (2, 3), (2, 4), (2, 4), cell=lambda: nn.LSTMCell(3, 4))
apart("contraction", "conv_kernel_not_flipped", lambda m, x: F.conv_transpose1d(x, m.w), lambda m, x: F.conv1d(x, m.w.transpose(0, 1), padding=2), (1, 2, 4), w=(2, 3, 3))

same("functions", "softplus_difference", lambda m, x: F.logsigmoid(x), lambda m, x: x - torch.log1p(x.exp()), (3, 4))
same("functions", "stable_binary_cross_entropy", lambda m, x, y: -(y * x.sigmoid().log() + (1 - y) * (1 - x.sigmoid()).log()), lambda m, x, y: x.clamp(min=0) - x * y + torch.log1p((-x.abs()).exp()), (3, 4), (3, 4))
same("functions", "two_way_softmax", lambda m, x: x.softmax(-1)[:, 0], lambda m, x: (x[:, 0] - x[:, 1]).sigmoid(), (5, 2))
same("functions", "tanh_gelu_as_sigmoid", lambda m, x: F.gelu(x, approximate="tanh"), lambda m, x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)), (3, 4))
same("functions", "gelu_odd_part", lambda m, x: F.gelu(x) - F.gelu(-x), lambda m, x: x, (3, 4))
same("functions", "mish_as_a_ratio", lambda m, x: x * torch.log1p(x.exp()).tanh(), lambda m, x: x * (1 - 2 / ((1 + x.exp()) ** 2 + 1)), (3, 4))
same("functions", "softmax_in_base_two", lambda m, x: x.softmax(-1), lambda m, x: (e := torch.exp2(x * math.log2(math.e))) / e.sum(-1, keepdim=True), (3, 4))
same("functions", "rms_norm_by_l2_norm", lambda m, x: x * x.square().mean(-1, keepdim=True).rsqrt(), lambda m, x: x / x.norm(dim=-1, keepdim=True) * math.sqrt(6), (3, 6))
same("functions", "variances_merged", lambda m, x: x.var(-1, correction=0), welford, (3, 8))
same("functions", "group_norm_written_out", lambda m, x: m.norm(x), group_norm, (2, 4, 3), norm=lambda: trained(nn.GroupNorm(2, 4)))
same("functions", "layer_norm_ignores_a_shift", lambda m, x, y: F.layer_norm(x + y, (5,)), lambda m, x, y: F.rms_norm(x - x.mean(-1, keepdim=True), (5,), eps=1e-5), (3, 5), (3, 1))
same("functions", "entropy_from_logits", lambda m, x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1), lambda m, x: x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1), (3, 5))
same("functions", "gated_scan_in_closed_form", gated_scan, lambda m, a, x: a.cumsum(1).exp() * (x * (-a.cumsum(1)).exp()).cumsum(1), (2, 4), (2, 4))
same("functions", "logaddexp_with_a_maximum", lambda m, x, y: (x.exp() + y.exp()).log(), lambda m, x, y: torch.maximum(x, y) + torch.log1p((-(x - y).abs()).exp()), (3, 4), (3, 4))
same("functions", "root_of_a_square", lambda m, x: (x * x).sqrt(), lambda m, x: x.abs(), (3, 4))
same("functions", "geometric_mean", lambda m, x, y: (x.sigmoid() * y.exp()).sqrt(), lambda m, x, y: ((F.logsigmoid(x) + y) / 2).exp(), (3, 4), (3, 4))
apart("functions", "quick_gelu", lambda m, x: F.gelu(x), lambda m, x: x * torch.sigmoid(1.702 * x), (3, 4))
apart("functions", "normalize_with_its_floor", lambda m, x: F.normalize(x, dim=-1, eps=1e-6), lambda m, x: x / x.norm(dim=-1, keepdim=True), (3, 4))
apart("functions", "a_narrow_bump", lambda m, x: x @ m.w, lambda m, x: torch.where(((h := x @ m.w) - 0.731).abs() < 1e-5, 0, h), (2, 3), w=(3, 2))

same("masks", "causal_in_blocks", lambda m, q, k, v: attend(q, k, v, is_causal=True), causal_in_blocks, *QKV)
same("masks", "causal_flash_loop", lambda m, q, k, v: attend(q, k, v, is_causal=True), causal_flash, *QKV)
same("masks", "mask_after_exp", lambda m, x, keep: x.masked_fill(~keep, -INF).softmax(-1), lambda m, x, keep: (e := x.exp() * keep) / e.sum(-1, keepdim=True), (3, 5), flags(3, 5))
same("masks", "padding_as_finfo_min", lambda m, q, k, v, keep: attend(q, k, v, keep[:, None]), lambda m, q, k, v, keep: (scores(q, k) + (1.0 - keep[:, None].to(q.dtype)) * torch.finfo(q.dtype).min).softmax(-1) @ v, *QKV, flags(2, 6))
same("masks", "two_masks_at_once", lambda m, x, keep: x.masked_fill(future(4), -INF).masked_fill(~keep, -INF).softmax(-1), lambda m, x, keep: torch.where(keep & ~future(4), x, -INF).softmax(-1), (4, 4), flags(4))
same("masks", "block_diagonal_attention", lambda m, q, k, v: attend(q, k, v, torch.arange(6)[:, None] // 3 == torch.arange(6) // 3), lambda m, q, k, v: attend(*(x.view(2, 2, 3, 4) for x in (q, k, v))).flatten(1, 2), *QKV)
same("masks", "alibi_by_key_alone", lambda m, x: (x + m.slope * (torch.arange(5) - torch.arange(5)[:, None])).masked_fill(future(5), -INF).softmax(-1), lambda m, x: (x + m.slope * torch.arange(5)).masked_fill(future(5), -INF).softmax(-1), (2, 5, 5), slope=(2, 1, 1))
same("masks", "attention_sink", lambda m, x: F.pad(x, (0, 1)).softmax(-1)[:, :-1], lambda m, x: x.softmax(-1) * x.logsumexp(-1, keepdim=True).sigmoid(), (3, 4))
same("masks", "masked_mean", lambda m, x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True), lambda m, x, keep: ((keep / keep.sum(1, keepdim=True)).to(x.dtype)[:, None] @ x)[:, 0], (2, 5, 3), flags(2, 5))
same("masks", "de_morgan", lambda m, a, b: ~(a & b), lambda m, a, b: (a ^ b) | ~(a | b), flags(3, 4), flags(3, 4))
apart("masks", "mask_of_minus_ten_thousand", lambda m, x: x.masked_fill(future(4), -INF).softmax(-1), lambda m, x: (x - 1e4 * future(4)).softmax(-1), (4, 4))
apart("masks", "mask_after_softmax", lambda m, x: x.masked_fill(future(4), -INF).softmax(-1), lambda m, x: x.softmax(-1).tril(), (4, 4))

same("maxima", "relu_through_max_pool", lambda m, x: F.max_pool2d(F.relu(x), 2), lambda m, x: F.relu(F.max_pool2d(x, 2)), (1, 2, 4, 4))
same("maxima", "max_pool_by_axes", lambda m, x: F.max_pool2d(x, 3, 1, 1), lambda m, x: F.max_pool2d(F.max_pool2d(x, (3, 1), 1, (1, 0)), (1, 3), 1, (0, 1)), (1, 2, 5, 5))
same("maxima", "max_in_chunks", lambda m, x: x.amax(-1), lambda m, x: torch.maximum(x[:, :3].amax(-1), -(-x[:, 3:]).amin(-1)), (3, 8))
same("maxima", "leaky_relu_as_max", lambda m, x: F.leaky_relu(x, 0.2), lambda m, x: torch.maximum(x, 0.2 * x), (3, 4))
same("maxima", "max_by_abs", lambda m, x, y: torch.maximum(x, y), lambda m, x, y: (x + y + (x - y).abs()) / 2, (3, 4), (3, 4))
same("maxima", "hardswish_by_relus", lambda m, x: F.hardswish(x), lambda m, x: x * (F.relu(x + 3) - F.relu(x - 3)) / 6, (3, 4))
same("maxima", "huber_by_clamp", lambda m, x, y: F.huber_loss(x, y, reduction="none"), lambda m, x, y: (c := (x - y).abs().clamp(max=1)) * ((x - y).abs() - c / 2), (3, 4), (3, 4))
same("maxima", "positive_scale_through_relu", lambda m, x: F.relu(x * m.a.exp()) @ m.w, lambda m, x: F.relu(x) @ (m.a.exp()[:, None] * m.w), (3, 4), a=(4,), w=(4, 2))
same("maxima", "max_through_sigmoid", lambda m, x: (x + m.b).sigmoid().amax(-1), lambda m, x: (x.amax(-1) + m.b[:, 0]).sigmoid(), (3, 4), b=(3, 1))
apart("maxima", "batch_norm_through_max_pool", lambda m, x: F.max_pool2d(m.bn(x), 2), lambda m, x: m.bn(F.max_pool2d(x, 2)), (1, 2, 4, 4), bn=lambda: nn.BatchNorm2d(2))

same("indexing", "embedding_as_one_hot", lambda m, i: F.embedding(i, m.w), lambda m, i: F.one_hot(i, 7).to(m.w.dtype) @ m.w, ints(7, 2, 3), w=(7, 4))
same("indexing", "lookup_after_projection", lambda m, i: F.layer_norm(m.e[i] @ m.w, (3,)), lambda m, i: F.layer_norm(m.e @ m.w, (3,))[i], ints(7, 2, 3), e=(7, 4), w=(4, 3))
same("indexing", "segment_sum", lambda m, x, i: x.new_zeros(4, 3).index_add(0, i, x), lambda m, x, i: (i == torch.arange(4)[:, None]).to(x.dtype) @ x, (6, 3), ints(4, 6))
same("indexing", "messages_before_or_after_linear", lambda m, x, i, j: torch.zeros_like(x).index_add(0, i, x[j] @ m.w), lambda m, x, i, j: torch.zeros_like(x).index_add(0, i, x[j]) @ m.w, (4, 3), ints(4, 6), ints(4, 6), w=(3, 3))
same("indexing", "sharded_embedding", lambda m, i: m.w[i], lambda m, i: m.w[:4][i.clamp(max=3)] * (i < 4)[:, None] + m.w[4:][(i - 4).clamp(min=0)] * (i >= 4)[:, None], ints(8, 5), w=(8, 3))
same("indexing", "gather_by_flat_index", lambda m, x, i: x.gather(1, i[:, None])[:, 0], lambda m, x, i: x.flatten()[torch.arange(3) * 5 + i], (3, 5), ints(5, 3))
same("indexing", "label_smoothing", lambda m, x, i: F.cross_entropy(x, i, label_smoothing=0.1), lambda m, x, i: -((0.9 * F.one_hot(i, 5).to(x.dtype) + 0.02) * x.log_softmax(-1)).sum(-1).mean(), (3, 5), ints(5, 3))
same("indexing", "gates_renormalised", lambda m, x: x.topk(2, -1).values.softmax(-1), renormalised_gates, (3, 5))
same("indexing", "argmax_ignores_softmax", lambda m, x: x.argmax(-1), lambda m, x: (x / 0.7).softmax(-1).argmax(-1), (3, 5))
same("indexing", "top_one_is_the_maximum", lambda m, x: x.topk(1, -1).values[:, 0], lambda m, x: x.amax(-1), (3, 5))
same("indexing", "top_k_by_sorting", lambda m, x: x.topk(2, -1).values, lambda m, x: x.sort(-1, descending=True).values[:, :2], (3, 5))
same("indexing", "permutation_undone", lambda m, x: x.tanh(), lambda m, x: x[:, [2, 0, 3, 1]].tanh()[:, [1, 3, 0, 2]], (3, 4))
apart("indexing", "scatter_or_scatter_add", lambda m, x, i: x.new_zeros(4).scatter(0, i, 1.0), lambda m, x, i: x.new_zeros(4).scatter_add(0, i, torch.ones_like(x)), (3,), lambda: torch.arange(3))
apart("indexing", "floor_or_truncation", lambda m, i: i // 2, lambda m, i: torch.div(i, 2, rounding_mode="trunc"), ints(9, 4))

same("complex", "rotary_as_complex", complex_rope, real_rope, (4, 6), (4, 3))
same("complex", "three_multiplications", complex_product, karatsuba, (2, 3), (2, 3), a=(3, 4), b=(3, 4))
same("complex", "rotations_compose", lambda m, x, a, b: real_rope(m, real_rope(m, x, a), b), lambda m, x, a, b: real_rope(m, x, a + b), (4, 6), (4, 3), (4, 3))
same("complex", "rotation_keeps_products", lambda m, x, y, a: (real_rope(m, x, a) * real_rope(m, y, a)).sum(-1), lambda m, x, y, a: (x * y).sum(-1), (4, 6), (4, 6), (4, 3))
apart("complex", "rotary_turned_backwards", complex_rope, lambda m, x, a: real_rope(m, x, a, -1), (4, 6), (4, 3))

same("stochastic", "dropout_through_relu", lambda m, x: F.relu(F.dropout(x, 0.2)), lambda m, x: F.dropout(F.relu(x), 0.2), (3, 4))
same("stochastic", "dropout_through_roll", lambda m, x: F.dropout(x, 0.2).roll(1, 1), lambda m, x: F.dropout(x.roll(1, 1), 0.2), (3, 4))
same("stochastic", "draws_in_either_order", lambda m, x, y: F.dropout(x, 0.2) + F.dropout(y, 0.2), lambda m, x, y: F.dropout(y, 0.2) + F.dropout(x, 0.2), (3, 4), (3, 4))
same("stochastic", "attention_dropout", lambda m, q, k, v: attend(q, k, v, dropout_p=0.1), lambda m, q, k, v: F.dropout(scores(q, k).softmax(-1), 0.1) @ v, *QKV)
apart("stochastic", "dropout_rates", lambda m, x: F.dropout(x, 0.1), lambda m, x: F.dropout(x, 0.2), (3, 4))
apart("stochastic", "dropout_by_entry_or_channel", lambda m, x: F.dropout(x, 0.3), lambda m, x: F.dropout1d(x, 0.3), (2, 3, 4))
apart("stochastic", "noise_or_none", lambda m, x: x + 0.1 * torch.randn_like(x), lambda m, x: x, (3, 4))

same("layout", "relative_shift_by_reshape", relative_shift, lambda m, x: x.gather(1, (3 - torch.arange(4)[:, None] + torch.arange(4)).clamp(max=3)).tril(), (4, 4))
same("layout", "replicate_padding", lambda m, x: F.pad(x, (2, 2), "replicate"), lambda m, x: x[..., (torch.arange(9) - 2).clamp(0, 4)], (2, 3, 5))
same("layout", "channel_shuffle", lambda m, x: F.channel_shuffle(x, 2), lambda m, x: x[:, [0, 3, 1, 4, 2, 5]], (2, 6, 3))
same("layout", "fold_undoes_unfold", lambda m, x: F.fold(F.unfold(x, 2, stride=2), (4, 4), 2, stride=2), lambda m, x: x + 0, (1, 2, 4, 4))
same("layout", "block_diagonal_weights", lambda m, x: x @ torch.block_diag(m.a, m.b), lambda m, x: torch.cat([x[:, :2] @ m.a, x[:, 2:] @ m.b], 1), (3, 5), a=(2, 3), b=(3, 2))
same("layout", "bias_as_a_column_of_ones", lambda m, x: x @ m.w + m.b, lambda m, x: F.pad(x, (0, 1), value=1.0) @ torch.cat([m.w, m.b[None]]), (3, 4), w=(4, 2), b=(2,))
same("contraction", "winograd", lambda m, x: F.conv1d(x, m.w), winograd, (1, 2, 8), w=(3, 2, 3))
same("contraction", "hadamard_rotation", lambda m, x: F.rms_norm(x, (4,), eps=1e-6) @ m.w, lambda m, x: F.rms_norm(x @ hadamard(x), (4,), eps=1e-6) @ (hadamard(x).T @ m.w), (3, 4), w=(4, 5))
same("contraction", "chunked_linear_attention", lambda m, q, k, v: (q @ k.mT).tril() @ v, chunked_linear_attention, *QKV)
same("contraction", "two_convolutions_as_one", lambda m, x: F.conv1d(F.conv1d(x, m.a), m.b), lambda m, x: F.conv1d(x, F.conv1d(m.a.transpose(0, 1), m.b.flip(-1), padding=2).transpose(0, 1)), (1, 2, 9), a=(3, 2, 3), b=(2, 3, 3))
same("contraction", "strided_conv_by_subsampling", lambda m, x: F.conv2d(x, m.w, stride=2, padding=1), lambda m, x: F.conv2d(x, m.w, padding=1)[..., ::2, ::2], (1, 2, 7, 7), w=(3, 2, 3, 3))
same("contraction", "space_to_depth_conv", lambda m, x: F.conv2d(x, m.w, stride=2), lambda m, x: F.conv2d(F.pixel_unshuffle(x, 2), F.pixel_unshuffle(m.w, 2)), (1, 2, 8, 8), w=(3, 2, 4, 4))
same("contraction", "average_pool_by_cumsum", lambda m, x: F.avg_pool1d(x, 3, 1), lambda m, x: ((c := F.pad(x.cumsum(-1), (1, 0)))[..., 3:] - c[..., :-3]) / 3, (1, 2, 7))
same("contraction", "conv_as_toeplitz", lambda m, x: F.conv1d(F.pad(x[:, None], (4, 0)), m.w.flip(0)[None, None])[:, 0], lambda m, x: x @ m.w[(torch.arange(5) - torch.arange(5)[:, None]).clamp(min=0)].triu(), (2, 5), w=(5,))
same("contraction", "scan_by_doubling", selective_scan, doubling_scan, (2, 4), (2, 4))
same("contraction", "scan_by_segment_sums", gated_scan, segment_sums, (2, 4), (2, 4))
same("contraction", "factorisation_machine", lambda m, x: (x @ x.mT).triu(1).sum((1, 2)), lambda m, x: (x.sum(1).square() - x.square().sum(1)).sum(-1) / 2, (2, 5, 3))
same("contraction", "trace_is_cyclic", lambda m, x, y: (x @ y @ x).trace(), lambda m, x, y: ((x @ x) * y.T).sum(), (4, 4), (4, 4))
same("contraction", "gru_cell_written_out", lambda m, x, h: m.cell(x, h), gru_cell, (2, 3), (2, 4), cell=lambda: nn.GRUCell(3, 4))
same("contraction", "heads_projected_one_by_one", lambda m, x: m.mha(x, x, x)[0], written_multihead, (2, 3, 4), mha=lambda: nn.MultiheadAttention(4, 2, batch_first=True))
same("contraction", "value_bias_after_attention", lambda m, q, k, v: attend(q, k, v + m.b, is_causal=True), lambda m, q, k, v: attend(q, k, v, is_causal=True) + m.b, *QKV, b=(4,))
same("contraction", "taylor_features", lambda m, q, k, v: (q @ k.mT).square() @ v, lambda m, q, k, v: (q[..., None] * q[..., None, :]).flatten(-2) @ ((k[..., None] * k[..., None, :]).flatten(-2).mT @ v), *QKV)
same("functions", "weight_norm_after_the_product", lambda m, x: F.linear(x, m.g[:, None] * m.v / m.v.norm(dim=1, keepdim=True)), lambda m, x: F.linear(x, m.v) * m.g * m.v.square().sum(1).rsqrt(), (3, 4), g=(5,), v=(5, 4))
same("functions", "cosine_similarity", lambda m, x, y: F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).T, lambda m, x, y: x @ y.T / (x.norm(dim=-1).clamp(min=1e-12)[:, None] * y.square().sum(-1).sqrt().clamp(min=1e-12)), (3, 4), (5, 4))
same("functions", "binary_cross_entropy_fused", lambda m, x, y: F.binary_cross_entropy_with_logits(x, y), lambda m, x, y: -(y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x)).mean(), (3, 4), (3, 4))
same("functions", "kl_divergence", lambda m, x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"), lambda m, x, y: (F.cross_entropy(x, y.softmax(-1)) - F.cross_entropy(y, y.softmax(-1))), (3, 4), (3, 4))
same("functions", "gaussian_attention", lambda m, q, k, v: (-(q[:, :, None] - k[:, None]).square().sum(-1) / 2).softmax(-1) @ v, lambda m, q, k, v: (q @ k.mT - k.square().sum(-1)[:, None] / 2).softmax(-1) @ v, *QKV)
same("functions", "cumulative_product_by_logs", lambda m, x: x.sigmoid().cumprod(-1), lambda m, x: F.logsigmoid(x).cumsum(-1).exp(), (2, 4))
same("functions", "product_by_logs", lambda m, x: x.sigmoid().prod(-1), lambda m, x: F.logsigmoid(x).sum(-1).exp(), (2, 40))
same("functions", "log_cumsum_exp", lambda m, x: x.logcumsumexp(-1), lambda m, x: x.exp().cumsum(-1).log(), (2, 4))
same("functions", "tanh_by_exponentials", lambda m, x: x.tanh(), lambda m, x: x.sinh() / x.cosh(), (3, 4))
same("functions", "logit_undoes_sigmoid", lambda m, x: torch.logit(x.sigmoid()), lambda m, x: x + 0, (3, 4))
same("functions", "elu_by_clamps", lambda m, x: F.elu(x) + 1, lambda m, x: x.relu() + x.clamp(max=0).exp(), (3, 4))
same("functions", "softplus_by_its_parts", lambda m, x: F.softplus(x) - F.softplus(-x), lambda m, x: x + 0, (3, 4))
same("functions", "scale_inside_the_norm", lambda m, x: F.rms_norm(4 * x, (5,), eps=16e-6), lambda m, x: F.rms_norm(x, (5,), eps=1e-6), (3, 5))
same("functions", "centring_folded_into_weights", lambda m, x: F.layer_norm(x @ m.w, (5,)), lambda m, x: F.rms_norm(x @ (m.w - m.w.mean(1, keepdim=True)), (5,), eps=1e-5), (3, 4), w=(4, 5))
same("functions", "fractional_powers", lambda m, x: (x * x + 1) ** -1.5, lambda m, x: torch.rsqrt(x * x + 1) / (1 + x.square()), (3, 4))
same("functions", "root_of_a_product", lambda m, x, y: x.sqrt() * y.sqrt(), lambda m, x, y: (x * y).sqrt(), *[lambda: torch.rand(3, 4)] * 2)
same("functions", "log_of_a_quotient", lambda m, x, y: (x.abs() + 1).log() - y.exp().log1p(), lambda m, x, y: ((x.abs() + 1) / (y.exp() + 1)).log(), (3, 4), (3, 4))
same("functions", "rationalised_root", lambda m, x: (x * x + 1).sqrt() - 1, lambda m, x: x * x / ((x * x + 1).sqrt() + 1), (3, 4))
same("functions", "softmax_in_two_levels", lambda m, x: x.softmax(-1), lambda m, x: ((g := x.view(3, 2, 3)).softmax(-1) * g.logsumexp(-1).softmax(-1)[..., None]).flatten(1), (3, 6))
same("functions", "straight_through_rounding", lambda m, x: x + (x.round() - x).detach(), lambda m, x: x.round(), (3, 4))
same("functions", "ceiling_by_floor", lambda m, x: x.ceil() + 1, lambda m, x: -(-x - 1).floor(), (3, 4))
same("functions", "instance_norm_as_groups", lambda m, x: F.instance_norm(x), lambda m, x: F.group_norm(x, 3), (2, 3, 4))
same("masks", "window_by_unfold", window, window_by_unfold, *QKV)
same("masks", "static_cache", lambda m, q, k, v: attend(q, k, v), static_cache, *QKV)
same("masks", "decoded_token_by_token", lambda m, q, k, v: attend(q, k, v, is_causal=True), decoded_token_by_token, *QKV)
same("masks", "ring_attention", lambda m, q, k, v: attend(q, k, v), ring_attention, *QKV)
same("masks", "mask_renormalised", lambda m, x: x.masked_fill(future(4), -INF).softmax(-1), lambda m, x: (p := x.softmax(-1).tril()) / p.sum(-1, keepdim=True), (4, 4))
same("masks", "mask_as_a_logarithm", lambda m, x, keep: x.masked_fill(~keep, -INF).softmax(-1), lambda m, x, keep: (x + keep.to(x.dtype).log()).softmax(-1), (3, 5), flags(3, 5))
same("masks", "masks_added_as_floats", lambda m, x, keep: x.masked_fill(future(4) | ~keep, -INF).softmax(-1), lambda m, x, keep: (x + torch.full_like(x, -INF).triu(1) + torch.where(keep, 0, -INF)).softmax(-1), (4, 4), flags(4))
same("masks", "mask_from_lengths", lambda m, x, n: (x * (torch.arange(5) < n[:, None])).sum(-1), lambda m, x, n: x.sum(-1) - x.masked_fill(torch.arange(1, 6) <= n[:, None], 0).sum(-1), (3, 5), ints(5, 3))
same("masks", "causal_mean", lambda m, x: x.cumsum(0) / torch.arange(1, 5)[:, None], lambda m, x: x.new_zeros(4, 4).masked_fill(future(4), -INF).softmax(-1) @ x, (4, 3))
same("masks", "reversed_causal", lambda m, q, k, v: attend(q.flip(1), k.flip(1), v.flip(1), is_causal=True).flip(1), lambda m, q, k, v: attend(q, k, v, ~future(6).T), *QKV)
same("masks", "grouped_queries_by_flag", lambda m, q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True), lambda m, q, k, v: (scores(q.view(1, 2, 6, 4), k).masked_fill(future(3).repeat(2, 1), -INF).softmax(-1) @ v).view(1, 4, 3, 4), (1, 4, 3, 4), (1, 2, 3, 4), (1, 2, 3, 4))
same("maxima", "pyramid_pooling", lambda m, x: F.max_pool1d(x, 5, 1, 2), lambda m, x: F.max_pool1d(F.max_pool1d(x, 3, 1, 1), 3, 1, 1), (1, 2, 9))
same("maxima", "max_pool_by_reshape", lambda m, x: F.max_pool2d(x, 2), lambda m, x: x.view(1, 2, 2, 2, 3, 2).amax((3, 5)), (1, 2, 4, 6))
same("maxima", "largest_magnitude", lambda m, x: x.abs().amax(-1), lambda m, x: torch.maximum(x.amax(-1), -x.amin(-1)), (3, 5))
same("maxima", "running_maximum", lambda m, x: x.cummax(-1).values, lambda m, x: x[:, None].masked_fill(future(4), -INF).amax(-1), (3, 4))
same("maxima", "edge_convolution", lambda m, x: ((x[None] - x[:, None]) @ m.w).relu().amax(1), lambda m, x: ((h := x @ m.w).amax(0) - h).relu(), (5, 3), w=(3, 4))
same("maxima", "clamps_in_either_order", lambda m, x: F.relu6(x), lambda m, x: 6 - (6 - x.relu()).relu(), (3, 4))
same("maxima", "soft_threshold", lambda m, x: F.softshrink(x, 0.5), lambda m, x: x.sign() * (x.abs() - 0.5).relu(), (3, 4))
same("maxima", "squared_relu", lambda m, x: x.relu().square(), lambda m, x: x * (x + x.abs()) / 2, (3, 4))
same("maxima", "clipped_objective", lambda m, x, y: torch.minimum(x.exp() * y, x.exp().clamp(0.8, 1.2) * y), lambda m, x, y: y * torch.where(y > 0, x.exp().clamp(max=1.2), x.exp().clamp(min=0.8)), (3, 4), (3, 4))
same("maxima", "norm_clipping", lambda m, x: x * (2 / x.norm()).clamp(max=1), lambda m, x: 2 * x / x.norm().clamp(min=2), (3, 4))
same("indexing", "loss_in_vocabulary_chunks", lambda m, x, i: -(x @ m.w.T).log_softmax(-1).gather(1, i[:, None]).mean(), chunked_loss, (3, 4), ints(8, 3), w=(8, 4))
same("indexing", "loss_by_advanced_indexing", lambda m, x, i: F.cross_entropy(x, i), lambda m, x, i: -x.log_softmax(-1)[torch.arange(3), i].mean(), (3, 5), ints(5, 3))
same("indexing", "ignored_labels", lambda m, x, i: F.cross_entropy(x, i, ignore_index=0), lambda m, x, i: (F.cross_entropy(x, i, reduction="none") * (i != 0)).sum() / (i != 0).sum(), (3, 5), ints(5, 3))
same("indexing", "experts_in_a_loop", experts_by_gather, experts_in_a_loop, (3, 4), router=(4, 4), w=(4, 4, 5))
same("indexing", "top_k_softmax_either_way", top_k_masked, top_k_scattered, (3, 5))
same("indexing", "smallest_by_negation", lambda m, x: x.topk(2, -1, largest=False).values, lambda m, x: -(-x).topk(2, -1).values, (3, 5))
same("indexing", "gather_of_a_gather", lambda m, x, i, j: x[i][j], lambda m, x, i, j: x[i[j]], (5, 3), ints(5, 4), ints(4, 6))
same("indexing", "bag_of_embeddings", lambda m, i: F.embedding(i, m.w).mean(1), lambda m, i: m.w.new_zeros(2, 7).scatter_add(1, i, m.w.new_ones(2, 3)) @ m.w / 3, ints(7, 2, 3), w=(7, 4))
same("indexing", "one_hot_by_scatter", lambda m, x, i: x.gather(1, i[:, None])[:, 0], lambda m, x, i: (x * torch.zeros_like(x).scatter(1, i[:, None], 1.0)).sum(1), (3, 5), ints(5, 3))
same("indexing", "cache_written_at_a_position", lambda m, x, y, i: x.index_copy(0, i, y), lambda m, x, y, i: torch.where((torch.arange(5) == i)[:, None], y, x), (5, 3), (1, 3), ints(5, 1))
same("indexing", "sorting_undone", lambda m, x: x.tanh(), lambda m, x: torch.zeros_like(x).scatter(-1, (order := x.argsort(-1)), x.gather(-1, order).tanh()), (3, 5))
same("indexing", "sum_ignores_sorting", lambda m, x: x.sum(-1), lambda m, x: x.sort(-1).values.sum(-1), (3, 5))
same("indexing", "tables_joined", lambda m, i, j: F.embedding(i, m.a) + F.embedding(j, m.b), lambda m, i, j: F.embedding(torch.stack([i, j + 4]), torch.cat([m.a, m.b])).sum(0), ints(4, 3), ints(5, 3), a=(4, 2), b=(5, 2))
same("indexing", "quotient_and_remainder", lambda m, i: F.embedding(i, m.w), lambda m, i: m.w.view(3, 4, 2)[i // 4, i % 4], ints(12, 5), w=(12, 2))
same("complex", "rotary_is_relative", shifted_rope(0), shifted_rope(7), (4, 6), (4, 6), freq=(3,))
same("complex", "modulus_of_a_product", lambda m, x, y: (torch.view_as_complex(x) * torch.view_as_complex(y).conj()).abs().square(), lambda m, x, y: x.square().sum(-1) * y.square().sum(-1), (3, 2), (3, 2))
same("complex", "cosine_as_a_shifted_sine", lambda m, x: x.cos(), lambda m, x: (x + math.pi / 2).sin(), (3, 4))
same("complex", "snake_by_double_angle", lambda m, x: x + (m.a * x).sin() ** 2 / m.a, lambda m, x: x + (1 - (2 * m.a * x).cos()) / (2 * m.a), (3, 4), a=(4,))
same("stochastic", "dropout_through_a_slice", lambda m, x: F.dropout(x, 0.2)[:, :2], lambda m, x: F.dropout(x[:, :2], 0.2), (3, 4))
same("stochastic", "dropout_after_a_slice", lambda m, x: F.dropout(x[:, :2], 0.2), lambda m, x: F.dropout(x, 0.2)[:, :2], (3, 4))
same("stochastic", "dropout_through_concatenation", lambda m, x, y: F.dropout(torch.cat([x, y], 1), 0.2), lambda m, x, y: torch.cat([F.dropout(x, 0.2), F.dropout(y, 0.2)], 1), (3, 4), (3, 2))
same("stochastic", "dropout_after_concatenation", lambda m, x, y: torch.cat([F.dropout(x, 0.2), F.dropout(y, 0.2)], 1), lambda m, x, y: F.dropout(torch.cat([x, y], 1), 0.2), (3, 4), (3, 2))
same("stochastic", "dropout_from_uniform_draws", lambda m, x: F.dropout(x, 0.25), lambda m, x: x * (torch.rand_like(x) >= 0.25) / 0.75, (3, 4))
same("stochastic", "dropout_from_bernoulli", lambda m, x: F.dropout(x, 0.25), lambda m, x: x * torch.bernoulli(torch.full_like(x, 0.75)) / 0.75, (3, 4))
same("stochastic", "noise_of_either_sign", lambda m, x: x + torch.randn_like(x), lambda m, x: x - torch.randn_like(x), (3, 4))
same("stochastic", "dropout_across_a_head_merge", lambda m, x: F.dropout(x, 0.1).transpose(1, 2).flatten(2), lambda m, x: F.dropout(x.transpose(1, 2).flatten(2), 0.1), (2, 3, 3, 3))
apart("stochastic", "dropout_twice", lambda m, x: F.dropout(F.dropout(x, 0.1), 0.1), lambda m, x: F.dropout(x, 0.2), (3, 4))

same("masks", "normalised_at_each_step", lambda m, q, k, v: attend(q, k, v), normalised_at_each_step, *QKV)
same("masks", "keys_split_along_a_new_axis", lambda m, q, k, v: attend(q, k, v), split_along_a_new_axis, *QKV)
same("functions", "variance_clamped_at_zero", lambda m, x: F.layer_norm(x, (5,)), clamped_variance, (3, 5))
same("functions", "variance_from_std", lambda m, x: x.std(-1) ** 2, lambda m, x: x.var(-1), (3, 5))
same("functions", "softsign_by_cases", lambda m, x: F.softsign(x), lambda m, x: torch.where(x > 0, 1 - 1 / (1 + x), 1 / (1 - x) - 1), (3, 4))
same("complex", "rotation_keeps_the_norm", lambda m, x, a: F.rms_norm(real_rope(m, x, a), (6,)), lambda m, x, a: real_rope(m, F.rms_norm(x, (6,)), a), (4, 6), (4, 3))
same("contraction", "conv_tap_by_tap", lambda m, x: F.conv2d(x, m.w), lambda m, x: sum(torch.einsum("bchw,oc->bohw", x[..., i : i + 40, j : j + 40], m.w[..., i, j]) for i in range(3) for j in range(3)), (1, 8, 42, 42), w=(4, 8, 3, 3))
same("indexing", "neurons_shuffled", lambda m, x: F.gelu(x @ m.a) @ m.b, shuffled_neurons([37 * k % 101 for k in range(101)]), (9, 8), a=(8, 101), b=(101, 8))
apart("indexing", "a_neuron_taken_twice", lambda m, x: F.gelu(x @ m.a) @ m.b, shuffled_neurons([2, 0, 3, 2]), (3, 8), a=(8, 4), b=(4, 8))
same("indexing", "tokens_sorted_by_expert", experts_by_gather, experts_after_sorting, (3, 4), router=(4, 4), w=(4, 4, 5))
same("layout", "encoder_batch_by_batch", lambda m, x: m.layer(x), lambda m, x: torch.cat([m.layer(y) for y in x.split(2)]), (4, 5, 8), layer=encoder)
same("layout", "causal_encoder_on_a_prefix", lambda m, x: causal_encoder(m, x[:, :3]), lambda m, x: causal_encoder(m, x)[:, :3], (2, 5, 8), layer=encoder)
apart("masks", "mask_of_minus_1e30", lambda m, q, k, v: attend(q, k, v, is_causal=True), lambda m, q, k, v: scores(q, k).masked_fill(future(6), -1e30).softmax(-1) @ v, *QKV)
apart("masks", "one_token_in_a_long_mask", lambda m, x, keep: x / keep.sum(-1).clamp(min=1), lambda m, x, keep: x / keep.sum(-1).clamp(min=2), (3,), flags(3, 40))
apart("functions", "halves_round_to_even", lambda m, x: x.round(), lambda m, x: (x + 0.5).floor(), (3, 8))
apart("indexing", "last_token_clamped", lambda m, i: m.w[i], lambda m, i: m.w[i.clamp(max=4998)], ints(5000, 2, 3), w=(5000, 4))
same("maxima", "tanh_through_max_pool", lambda m, x: F.max_pool2d(x.tanh(), 2), lambda m, x: F.max_pool2d(x, 2).tanh(), (1, 2, 4, 4))
same("maxima", "leaky_relu_through_padded_pool", lambda m, x: F.max_pool2d(F.leaky_relu(x), 3, 2, 1), lambda m, x: F.leaky_relu(F.max_pool2d(x, 3, 2, 1)), (1, 2, 6, 6))
same("maxima", "clamp_through_max", lambda m, x: x.amax(-1).clamp(-1, 1), lambda m, x: x.clamp(-1, 1).amax(-1), (3, 6))
same("maxima", "magnitude_through_min", lambda m, x: (x * m.g.abs()).amin(0), lambda m, x: x.amin(0) * m.g.abs(), (6, 3), g=(3,))
same("stochastic", "masks_of_what_is_dropped", lambda m, x: F.dropout(x + F.dropout(x.tanh(), 0.25), 0.25), lambda m, x: dropped_by_hand(x + dropped_by_hand(x.tanh())), (3, 4))
same("stochastic", "drop_path_by_floor", lambda m, x: x * F.dropout(x.new_ones(4, 1), 0.2), lambda m, x: x / 0.8 * (0.8 + torch.rand(4, 1)).floor(), (4, 3))
same("stochastic", "large_dropout_in_chunks", lambda m, x: F.dropout(x, 0.1), lambda m, x: torch.cat([F.dropout(y, 0.1) for y in x.chunk(4, 1)], 1), (4, 16, 32))
# fmt: on

EVERY = [*CASES, *SPELLINGS]
