"""Each operator is captured with no opaque edge, and has torch's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from captured import Holder, captured_whole, tensors_of
from torch import fft, nn

from rewrite.lowering import lower

# x: [2, 4, 6], y: [2, 4, 6], i: [2, 4, 3] integers below 4, image: [2, 4, 7, 6]
VIEWS = {
    "reshapes": lambda x: (x.view(8, 6), x.transpose(0, 2).reshape(3, 16), x.flatten(1).unflatten(1, (3, 8))),
    "squeezes": lambda x: (x[:1].squeeze(), x.unsqueeze(-2), x[:1, :, :1].squeeze((0, 2)), x.squeeze(1)),
    "transposes": lambda x: (x.mT, x[0].T, x[0].t(), x.movedim(0, -1), x.movedim((0, 1), (2, 0)), x.permute(1, -1, 0)),
    "slices": lambda x: (x[:, 1:, ::2], x[..., -5:-1:3], x[:, -9:9], x[:, 3:1], x[-1, None], x.narrow(2, -4, 2)),
    "splits": lambda x: (*x.split(4, -1), *x.split([1, 3], 1), *x.chunk(4, 2), *x.unbind(1), *x.tensor_split(4, 2)),
    "split_at": lambda x: x.tensor_split([1, 4], 2),
    "joins": lambda x, y: (torch.cat([x, y[:, :1], x[:, :0]], 1), torch.stack([x, y], -2), torch.hstack([x, y])),
    "join_promotes": lambda x, i: torch.cat([x, i, torch.empty(0, dtype=x.dtype)], -1),
    "repeats": lambda x: (x.repeat(2, 1, 2, 3), x.tile(2), x.repeat_interleave(3, 1), x.repeat_interleave(2)),
    "rolls": lambda x: (x.roll((1, -8), (1, 2)), x.roll(5), x.flip(0, -1), x.rot90(1, (1, 2)), x.fliplr()),
    "triangles": lambda x: (x.tril(), x.triu(2), x.tril(-1), x.triu(-9), x.diagonal(1, 1, 2), x.diagonal(-1, 2, 1)),
    "diagonals": lambda x: (x[0, 0].diag(), x[0].diag(1), x.diag_embed(-1, 3, 0), x.diag_embed(2), x[0].trace()),
    "windows": lambda x: (x.unfold(2, 3, 2), x.unfold(1, 2, 1), x.as_strided((3, 4), (5, 2), 1)),
    "pad_constant": lambda x: (F.pad(x, (1, 2, 0, 1), value=1.5), F.pad(x, (-1, 2, 1, -2))),
    "pad_modes": lambda image: [F.pad(image, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
    "shuffles": lambda image: (F.pixel_shuffle(image, 2), F.pixel_unshuffle(image[:, :, 1:], 3)),
    "meshgrid": lambda x: torch.meshgrid(x[0, 0], x[1, :, 0], indexing="xy"),
    "scatter_slices": lambda x, y: (x.slice_scatter(y[..., :3], 2, 1, 6, 2), x.select_scatter(y[:, 0], 1, -1)),
}
ELEMENTWISE = {
    "arithmetic": lambda x, y: (
        x + y,
        x - 2,
        3 - x,
        x * y[0],
        x / y,
        2 / x,
        -x,
        x.add(y, alpha=3),
        x.sub(y, alpha=0.5),
    ),
    "promotion": lambda x, i: (
        x[..., :3] * i,
        i + 1,
        i.int() * i,
        i > 1.5,
        x * (x > 0),
        (i > 1) + (i < 1),
        (i > 1) * 2,
    ),
    "powers": lambda x: (
        x**2,
        x**3,
        (x + 9) ** -2,
        x**0,
        x.abs() ** 0.5,
        x.abs() ** -0.5,
        x.abs() ** 1.7,
        2**x,
        x.square(),
    ),
    "rounding": lambda x: ((3 * x).floor(), (3 * x).ceil(), (3 * x).round(), (3 * x).trunc(), x.frac(), x.long()),
    "division": lambda i: ((i - 2) // 3, (i - 2) % 3, (i - 2).fmod(-2), (i - 3).div(2, rounding_mode="trunc"), i**2),
    "float_division": lambda x: (
        x % 0.7,
        x.fmod(0.7),
        x.div(0.7, rounding_mode="floor"),
        x.div(-0.7, rounding_mode="trunc"),
    ),
    "logs": lambda x: [f(x.abs()) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.rsqrt, torch.sqrt)],
    "exponentials": lambda x: [f(x) for f in (torch.exp, torch.exp2, torch.expm1, torch.sinh, torch.cosh, torch.erf)],
    "angles": lambda x: (x.sin(), x.cos(), x.tan(), x.tanh(), (x / 9).atanh(), x.sign(), x.deg2rad()),
    "comparisons": lambda x, y: (x < y, x >= 0, x == y, x != 0, x <= y, x > y, (x > 0) == (y > 0), (x > 0) < (y > 0)),
    "logic": lambda x, y: ((x > 0) & ~(y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), x.logical_and(y), x.logical_not()),
    "selection": lambda x, y: (x.where(y > 0, y), torch.where(x > 0, 1, x), x.masked_fill(y[0] > 0, -math.inf)),
    "clamps": lambda x, y: (x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(1), x.clamp(y, y + 1), x.maximum(y), x.min(y)),
    "kinks": lambda x: [
        f(x) for f in (F.relu, F.relu6, F.hardtanh, F.leaky_relu, torch.abs, F.hardsigmoid, F.hardswish)
    ],
    "smooth": lambda x: [f(x) for f in (F.gelu, F.silu, F.mish, F.softplus, F.logsigmoid, F.softsign, F.tanhshrink)],
    "elus": lambda x: (F.elu(x), F.elu(x, 0.3), F.selu(x), F.celu(x, 2.0), F.gelu(x, approximate="tanh"), F.glu(x)),
    "thresholds": lambda x: (F.threshold(x, 1, 2), F.hardshrink(x, 1), F.softshrink(x, 1), F.softplus(x, 2, 1.5)),
    "prelu": lambda x, y: (F.prelu(x, y[0, :, 0]), F.prelu(x, y[0, 0, :1])),
    "fused": lambda x, y: (x.addcmul(x, y, value=2), x.addcdiv(x, y.exp()), x.lerp(y, 0.3), x.logaddexp(y)),
    "infinities": lambda x: (
        (x / 0).isinf(),
        x.log().isnan(),
        x.log().isfinite(),
        x.detach().log().nan_to_num(1, 2, 3),
    ),
    "creation": lambda x: x[0] + torch.eye(4, 6) + torch.ones(6) + x.new_full((4, 1), 2.5) + torch.zeros_like(x[0]),
    "ranges": lambda x: x + torch.arange(1, 13, 2) + torch.arange(0, 1.5, 0.25) + torch.linspace(-1, 4, 6),
    "item": lambda x, i: (x * x.sum().item(), x + i.sum().item()),
}
REDUCTIONS = {
    "sums": lambda x, i: (
        x.sum(),
        x.sum((0, -1), True),
        x.mean(1),
        x.prod(-1),
        (x > 0).sum(1),
        i.sum(),
        x[0, 0, 0].sum(),
    ),
    "extremes": lambda x: (x.amax(1), x.amin((0, 2), True), x.max(), x.min(), (x > 1).any(), (x > -1).all(1)),
    "places": lambda y: (*y.max(1), *y.min(-1, True), y.argmax(), y.argmin(1), y.argmax(2, True)),
    "tied_places": lambda i: (i.argmax(1), i.argmin(1), *i.sort(dim=1, stable=True, descending=True)),
    "sorting": lambda y: (*y.sort(1), y.argsort(descending=True), *y.topk(2), *y.topk(3, 1, largest=False)),
    "moments": lambda x: (x.var(), x.var(1, unbiased=False), x.std((1, 2), correction=2, keepdim=True), x.var(False)),
    "moment_pairs": lambda x: (*torch.var_mean(x, 1), *torch.std_mean(x, -1, keepdim=True)),
    "norms": lambda x: [x.norm(p, dim=-1) for p in (1, 2, 3, math.inf)] + [x.norm(), torch.linalg.norm(x, dim=(1, 2))],
    "norm_at_zero": lambda x: ((x * 0).norm(dim=1), F.normalize(x * 0), F.normalize(x, dim=-1)),
    "distances_by_product": lambda x, y: torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"),
    "distances": lambda x, y: (torch.cdist(x, y), torch.cdist(y, y, 1), torch.cdist(y, y), F.pairwise_distance(x, y)),
    "cosine": lambda x, y: (F.cosine_similarity(x, y, -1), F.cosine_similarity(x, y[:, :1], 1)),
    "softmaxes": lambda x: (x.softmax(1), x.log_softmax(0), x.logsumexp((0, 2)), x.logsumexp(1, True), F.softmin(x, 2)),
    "running_others": lambda x: (x.cumprod(1), x.logcumsumexp(-1), *x.cummax(-1), *x.cummin(1), (x > 0).cumprod(0)),
    "bags": lambda x, y, i: (
        F.embedding_bag(i[0], x[0]),
        F.embedding_bag(i[1], x[1], mode="sum", per_sample_weights=y[0, :, :3]),
    ),
    "scatter_means": lambda x, y, i: [
        x.scatter_reduce(2, i, y[..., :3], how, include_self=own) for how in ("sum", "mean") for own in (False, True)
    ],
    "masked_scatter": lambda x, y: (x.masked_scatter(y > 0, y), x.masked_scatter(y[0, 0] > 0, y.mT)),
    "histogram": lambda i: (i.double().histc(4, 0, 3), i.double().histc(5, 1, 2), i.double().histc(2, -3, 9)),
    "blocks": lambda x: torch.block_diag(x[0], x[1, :2], x[0, 0]),
    "running": lambda x: (x.cumsum(1), (x > 0).cumsum(-1), x.diff(), x.diff(2, 1, x), torch.ones(5).cumsum(0)),
}
PRODUCTS = {
    "matmuls": lambda x, y: (x @ y.mT, x @ y[0, 0], x[0, :, 0] @ y, x[0, 0] @ y[0, 0], x[0] @ y.mT, x.bmm(y.mT)),
    "affine": lambda x, y: (F.linear(x, y[0], y[1, :, 0]), torch.baddbmm(x[..., :1], x, y.mT, beta=2, alpha=3)),
    "addmm": lambda x, y: (torch.addmm(x[0, 0, :4], x[0], y[0].T), torch.addmv(x[0, :, 0], x[0], y[0, 0])),
    "outer": lambda x, y: (
        x[0, 0].outer(y[0, 1]),
        torch.kron(x[0], y[1]),
        torch.inner(x, y),
        torch.linalg.vecdot(x, y),
    ),
    "einsum": lambda x, y: (torch.einsum("bik,bjk,bjl->lbi", x, y, x), torch.einsum("...k,...k", x, y[0])),
    "einsum_diagonal": lambda x: (
        torch.einsum("bii->ib", x[..., :4]),
        torch.einsum("bia", x),
        torch.einsum("bij->", x),
    ),
    "tensordot": lambda x, y: (torch.tensordot(x, y, ([0, 2], [0, 2])), F.bilinear(x[0], y[0, :, :4], y.mT)),
    "addbmm": lambda x, y: (torch.addbmm(x[0, :, :1], x, y.mT, alpha=2), x.dist(y), *y.detach().aminmax(dim=1)),
    "cross": lambda x, y: torch.linalg.cross(x[..., :3], y[..., :3]),
}
INDEXING = {
    "index": lambda x, i: (x[:, i], x[:, i - 4], x[:, i[0], i[1]], x[i % 2, :, i], x[..., [4, 0, -1]], x[[1, 0], 2]),
    "gathers": lambda x, i: (x.gather(2, i), x.gather(1, i[:1]), x.index_select(2, i[0, 0]), x.take_along_dim(i, 2)),
    "embedding": lambda x, i: (F.embedding(i, x[0]), F.embedding(i, x[0], padding_idx=1), F.one_hot(i, 5)),
    "scatters": lambda x, y, i: (
        x.scatter_add(2, i, y[..., :3]),
        x.scatter(1, i[:1, :2], 2.5),
        x.scatter(2, y.argsort(), y),
    ),
    "index_writes": lambda x, y, i: (x.index_add(2, i[0, 0], y[..., :3], alpha=2), x.index_fill(1, i[0, 0] - 2, 3)),
    "index_copy": lambda x, y: x.index_copy(1, torch.tensor([3, 0]), y[:, :2]),
    "index_put": lambda x, y, i: (x.index_put((i[0] % 2, i[1]), y[0, 0], True), x.index_put((y > 0,), x.new_ones(()))),
    "fill_twice": lambda x, y: x.index_fill(1, torch.tensor([2, 2]), y[0, 0, 0]),
    "take": lambda x, i: x.take(i * 7 - 3),
}
SELECTING = {
    "masked_mean": lambda x, y: (x[y > 0].mean(), x[y[..., 0] > 0].square().mean(0), x.masked_select(y[0] > 0).sum()),
    "masked_extremes": lambda x, y: (y[x > 0].max(), y[x > 0].min(), y[x > 0].prod(), (y[x > 0] > 0).all()),
    "masked_domain": lambda x, y: ((x[x > 0] * y[0, 0, 0] ** 2).log().sum(), x[x > 99].sum(), x[x > 99].sum() + 1),
    "masked_loss": lambda x, i: F.cross_entropy(x[i[..., 0] > 0], (i[..., 0] - 1)[i[..., 0] > 0]),
    "masked_write": lambda x, y: x.index_put((y > 0,), y[y > 0].sqrt()),
    "routed": lambda x, y, i: routed(x[0], y[0], i[0]),
    "masked_constant": lambda x, y: x.new_ones(6).expand_as(x)[y > 0].sum() * x,
    "constant_mask": lambda x: x[:, torch.ones(4, 6).tril() > 0],
    "scalar_index": lambda x, i: x[:, i[0, 0, 0] - 2],
}
LAYERS = {
    "layer_norm": lambda x, y: (F.layer_norm(x, (4, 6), y[0], y[1]), F.layer_norm(x, (6,), None, y[0, 0], 0.1)),
    "rms_norm": lambda x, y: (F.rms_norm(x, (6,), y[0, 0], 1e-3), F.rms_norm(x, (4, 6))),
    "group_norm": lambda image, y: (F.group_norm(image, 2, y[0, :, 0], y[1, :, 0]), F.instance_norm(image)),
    "response_norm": lambda image: F.local_response_norm(image, 3),
    "attention": lambda x, y: (F.scaled_dot_product_attention(x, y, y, is_causal=True, scale=0.3),),
    "attention_masks": lambda x, y: [
        F.scaled_dot_product_attention(x, y, x, m) for m in (y[0, :, :4], x[..., :4] > 0.5)
    ],
    "grouped": lambda image: F.scaled_dot_product_attention(image, image[:, :2], image[:, 2:], enable_gqa=True),
    "conv1d": lambda x, y: (F.conv1d(x, y[..., :3], y[:, 0, 0], 2, 1), F.conv1d(x[0], y[..., :2], padding="same")),
    "conv2d": lambda image, y: F.conv2d(image, y.view(4, 2, 2, 3), None, (2, 1), (1, 2), (2, 1), groups=2),
    "conv3d": lambda image, y: F.conv3d(image[None], y.view(2, 2, 2, 2, 3), padding="valid"),
    "transposed": lambda image, y: F.conv_transpose2d(
        image, y.view(4, 2, 2, 3), y[0, :, 0], (2, 3), (2, 1), 1, 2, (2, 1)
    ),
    "max_pool": lambda image: (F.max_pool2d(image, 3, 2, 1), F.max_pool2d(image, 2, ceil_mode=True, dilation=(1, 2))),
    "max_pool_places": lambda image: (*F.max_pool2d(image, 3, 2, 1, return_indices=True), F.max_pool1d(image[0], 2)),
    "avg_pool": lambda image: [
        F.avg_pool2d(image, 3, 2, 1, ceil, pads) for ceil in (True, False) for pads in (True, False)
    ],
    "adaptive": lambda image: [
        f(image, n) for f in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for n in (1, (3, 2))
    ],
    "patches": lambda image: (
        F.unfold(image, (2, 3), (2, 1), 1, 2),
        F.fold(image[..., 0, :], (4, 4), 2, (1, 2), 0, (1, 1)),
    ),
    "nearest": lambda image: (F.interpolate(image, scale_factor=2), F.interpolate(image, (14, 18))),
    "bilinear": lambda image: [F.interpolate(image, (9, 4), mode="bilinear", align_corners=a) for a in (True, False)],
    "cross_entropy": lambda x, i: [F.cross_entropy(x[..., :3], i[:, 0], ignore_index=1, reduction=r) for r in REDUCE],
    "smoothed": lambda x, i: F.cross_entropy(
        x[0], i[0, :, 0], x[1, 0].detach().exp(), label_smoothing=0.1, ignore_index=2
    ),
    "soft_labels": lambda x, y: F.cross_entropy(x, y.softmax(1), label_smoothing=0.2),
    "nll": lambda x, i: (F.nll_loss(x[0], i[0, :, 0].where(i[0, :, 1] > 0, -100)), F.nll_loss(x[0, 0], i[0, 0, 0])),
    "regression": lambda x, y: [f(x, y) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)],
    "binary": lambda x, y: [F.binary_cross_entropy(x.sigmoid(), y.sigmoid()), F.binary_cross_entropy_with_logits(x, y)],
    "divergence": lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "margins": lambda x, y: (F.triplet_margin_loss(x[0], y[0], y[1]), F.margin_ranking_loss(x, y, y.sign().detach())),
}
REDUCE = ("none", "mean", "sum")


def routed(x, matrix, choices):
    token, slot = torch.where(choices == 1)
    return torch.zeros_like(x).index_add(0, token, (x[token] @ matrix.T).relu() @ matrix * x[token, slot, None])


def pairs(x):
    return torch.view_as_complex(x.unflatten(-1, (3, 2)))


COMPLEX = {
    "rotation": lambda x, y: torch.view_as_real(pairs(x) * torch.polar(torch.ones_like(y[..., :3]), y[..., :3])),
    "arithmetic": lambda x, y: torch.view_as_real((pairs(x) + 2j - y[..., :3]) / pairs(y).conj() * 3),
    "parts": lambda x, y: (pairs(y).abs(), torch.complex(x, y).exp().real, (1j * x).exp().imag),
    "linear": lambda x, y: torch.view_as_real(torch.cat([pairs(x) @ pairs(y).mT, -pairs(x)], -1)[:, 1:].sum(0)),
}


def unpacked(words):
    return torch.bitwise_and(words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32), 15)


def updated(x, y):
    xs = [x * 1, y * 1]
    torch._foreach_mul_(xs, [2, 3])
    torch._foreach_addcdiv_(xs, [y, x], [y.exp(), y.cosh()], 0.5)
    return xs


def system(y):
    return y[..., :4] / 9 + torch.eye(4)


BITS = {
    "nibbles": lambda y: (unpacked(words := (y * 2**29).int()), words >> 31, words << 28, words & 0xFF00, ~words),
    "bytes": lambda i: ((q := (i * 70).byte()) >> 4, q & 0xF0, q << 3, q & 255, ~q, (q.char() << 4) >> 4, q & 0x55),
    "bitwise": lambda i: (i & i[0], i | 5, i ^ i[1], (i - 2) >> 1, 1 << torch.arange(5), i & torch.tensor([1, 2, 4])),
}
SIGNALS = {
    "fft": lambda x, y: [torch.view_as_real(f(torch.complex(x, y), 5, 1, "ortho")) for f in (fft.fft, fft.ifft)],
    "rfft": lambda x: [torch.view_as_real(z) for z in (fft.rfft(x), fft.rfft(x, 3, 1, "forward"), fft.rfft2(x))],
    "irfft": lambda x, y: (fft.irfft(z := torch.complex(x, y)), fft.irfft(z, 7, 1), fft.irfftn(z, (3, 5))),
    "fftn": lambda x: (fft.fftn(x).real, fft.ifft2(x, (3, 8)).imag, fft.fftshift(x), x * fft.fftfreq(6, dtype=x.dtype)),
    "stft": lambda y: (
        torch.stft(y.flatten(1), 8, 3, 6, torch.hann_window(6, dtype=y.dtype), return_complex=True).abs(),
        torch.stft(y.flatten(), 8, center=False, normalized=True, onesided=False, return_complex=False),
    ),
    "windows_of_signals": lambda x: [
        x * f(6, False, dtype=x.dtype) for f in (torch.hamming_window, torch.blackman_window)
    ],
    "inverse_angles": lambda y: [f(y / 9) for f in (torch.asin, torch.acos, torch.atan, torch.erfc)],
    "solves": lambda x, y: [
        torch.linalg.solve_triangular(system(y), x if left else x.mT, upper=upper, left=left, unitriangular=upper)
        for upper in (False, True)
        for left in (False, True)
    ],
    "for_each": lambda x, y: (*torch._foreach_sub([x, y], [y, x], alpha=2), *torch._foreach_norm([x, y[0]], 1)),
    "for_each_in_place": lambda x, y: updated(x, y),
    "uneven_nearest": lambda image: [F.interpolate(image, (9, 4), mode=mode) for mode in ("nearest", "nearest-exact")],
    "searches": lambda x, y: (
        torch.searchsorted(x.sort().values, y, right=True),
        torch.bucketize(x, torch.arange(3.0).double()),
    ),
    "bincount": lambda y: y[0, 0] * y.topk(2).indices.flatten().bincount(minlength=6),
    "scatter_extremes": lambda x, y, i: [
        y.scatter_reduce(2, i, x[..., :3] * 2, how, include_self=how == "amax") for how in ("amax", "amin")
    ],
    "rarer": lambda x, y: (
        x.sinc(),
        y.round(decimals=1),
        x.fmax(y),
        *y.kthvalue(2, 1),
        x.detach().heaviside(y.detach()),
    ),
    "grid": lambda image, y: F.grid_sample(image, y.view(2, 4, 3, 2), align_corners=False),
    "tabulated": lambda x: x * torch.logspace(0, 1, 6, dtype=x.dtype) + torch.tril_indices(3, 3)[0],
}
GROUPS = (
    BITS,
    SIGNALS,
    VIEWS,
    ELEMENTWISE,
    REDUCTIONS,
    PRODUCTS,
    INDEXING,
    SELECTING,
    LAYERS,
    {f"complex_{k}": f for k, f in COMPLEX.items()},
)
CASES = {name: function for group in GROUPS for name, function in group.items()}


def arguments(function):
    generator = torch.Generator().manual_seed(0)
    # x and image hold small integers in places, which puts ties and kinks to the test.
    x, y, image = (torch.randn(shape, generator=generator).double() for shape in ((2, 4, 6), (2, 4, 6), (2, 4, 7, 6)))
    x[0, :2], image[0] = torch.tensor([[-1, 0, 1, 1, 3, 6], [-3, 0, 2, 1, -1, 0]]), image[0].round()
    values = {"x": x, "y": y, "image": image, "i": torch.randint(4, (2, 4, 3), generator=generator)}
    return [values[name] for name in function.__code__.co_varnames[: function.__code__.co_argcount]]


def gradients(function, args, weights=()):
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    leaves = [x for x in (*args, *weights) if x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    found = []
    for output in tensors_of(function(*args)):
        direction = torch.randn(output.shape, generator=generator, dtype=torch.float64)
        total = sum(0 * x.sum() for x in leaves) + (output * direction).sum()
        found += torch.autograd.grad(total, leaves, retain_graph=True) if leaves else ()
    return found


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    function, args = CASES[name], arguments(CASES[name])
    graph = captured_whole(function, *args, tolerance=1e-6 if name == "bilinear" else 1e-9)
    torch.testing.assert_close(gradients(lower(graph).module, args), gradients(function, args), equal_nan=True)


MODULES = {
    "batch_norm_eval": (lambda: nn.BatchNorm2d(4).eval(), "image"),
    "batch_norm_train": (lambda: nn.BatchNorm2d(4), "image"),
    "instance_norm_train": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), "x"),
    "circular_conv": (lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"), "image"),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), "x"),
    "encoder_layer": (lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), "x"),
    "decoder_layer": (lambda: Holder(lambda m, x: m.f(x, x), f=nn.TransformerDecoderLayer(6, 2, 8)).eval(), "x"),
    "lstm": (lambda: nn.LSTM(6, 3, bidirectional=True), "x"),
    "projected_lstm": (lambda: nn.LSTM(6, 4, 2, bias=False, batch_first=True, proj_size=2), "x"),
    "gru": (lambda: nn.GRU(6, 3, 2, bidirectional=True), "x"),
    "rnn": (lambda: Holder(lambda m, x: (m.f(x), m.g(x[0])), f=nn.RNN(6, 3), g=nn.RNN(6, 2, 2, "relu")), "x"),
    "cells": (lambda: Holder(lambda m, x: (m.f(x[0]), m.g(x[1])), f=nn.LSTMCell(6, 3), g=nn.GRUCell(6, 3)), "x"),
}


@pytest.mark.parametrize("name", MODULES)
def test_module(name):
    torch.manual_seed(0)
    make, kind = MODULES[name]
    captured_whole(make().double(), *arguments((lambda x: x) if kind == "x" else (lambda image: image)))
