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
# fmt: on

EVERY = [*CASES, *SPELLINGS]
