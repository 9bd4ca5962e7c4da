"""A convolution or a linear layer followed by a few cheap steps, twenty times over, and four small whole models."""

import torch
import torch.nn.functional as F
from torch import nn


class Then(nn.Module):
    """Some layers, and a function of them and the input."""

    def __init__(self, steps, *layers):
        super().__init__()
        self.steps, self.layers = steps, nn.ModuleList(layers)

    def forward(self, x):
        return self.steps(x, *self.layers)


def batch_norm(channels):
    """With the statistics of a trained layer, so that it is no identity."""
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_(std=0.1)
    norm.running_var.uniform_(0.5, 2)
    return norm


def conv(ins, outs, window=3, **options):
    return nn.Conv2d(ins, outs, window, padding=window // 2, **options)


def _image(steps, *layers, shape=(8, 16, 64, 64)):
    return Then(steps, *layers), torch.randn(shape)


def _rows(steps, *layers, shape=(4096, 128)):
    return Then(steps, *layers), torch.randn(shape)


def _squeeze_and_excite(x, c, norm):
    y = F.silu(norm(c(x)))
    return y * y.mean((2, 3), keepdim=True).sigmoid()


def _gated(x, linear):
    gate, value = linear(x).chunk(2, -1)
    return F.rms_norm(F.silu(gate) * value, (256,)) + 1


RGB = (8, 3, 96, 96)
CHAINS = {
    "conv_norm_relu_pool": lambda: _image(
        lambda x, c, n: F.max_pool2d(n(c(x)).relu(), 2), conv(16, 32), batch_norm(32)
    ),
    "stem": lambda: _image(
        lambda x, c, n: F.max_pool2d(n(c(x)).relu(), 3, 2, 1), conv(3, 64, 7, stride=2), batch_norm(64), shape=RGB
    ),
    "conv_residual": lambda: _image(lambda x, c, n: (n(c(x)) + x).relu(), conv(16, 16), batch_norm(16)),
    "conv_group_norm_silu": lambda: _image(lambda x, c, n: F.silu(n(c(x))) * 0.5, conv(16, 64), nn.GroupNorm(8, 64)),
    "conv_instance_norm": lambda: _image(
        lambda x, c: F.leaky_relu(F.instance_norm(c(x)), 0.2) / 2, conv(3, 32), shape=RGB
    ),
    "conv_mish_pool": lambda: _image(lambda x, c: F.avg_pool2d(F.mish(c(x) - 0.5), 2), conv(16, 32)),
    "conv_hardswish_mean": lambda: _image(
        lambda x, c, n: F.hardswish(n(c(x))).mean((2, 3)), conv(16, 64, 1), batch_norm(64)
    ),
    "conv_channel_softmax": lambda: _image(lambda x, c: (c(x).tanh() * 3).softmax(1), conv(16, 32)),
    "conv_channel_min": lambda: _image(lambda x, c: c(x).amin(1, keepdim=True).tanh().mul(2), conv(3, 64), shape=RGB),
    "conv_gelu_logsumexp": lambda: _image(lambda x, c: (F.gelu(c(x)) + 1).logsumexp(1), conv(16, 32, 1)),
    "depthwise_relu6": lambda: _image(
        lambda x, c, n: F.relu6(n(c(x))) + x, conv(96, 96, groups=96), batch_norm(96), shape=(8, 96, 32, 32)
    ),
    "squeeze_and_excite": lambda: _image(_squeeze_and_excite, conv(16, 64, 1), batch_norm(64)),
    "conv1d_gelu_pool": lambda: _image(
        lambda x, c: F.max_pool1d(F.gelu(c(x)) * 2, 4), nn.Conv1d(16, 64, 5), shape=(8, 16, 4096)
    ),
    "linear_gelu_norm": lambda: _rows(lambda x, f, n: n(F.gelu(f(x)) * 2), nn.Linear(128, 512), nn.LayerNorm(512)),
    "linear_residual_norm": lambda: _rows(lambda x, f, n: n(f(x).relu() + x), nn.Linear(128, 128), nn.LayerNorm(128)),
    "linear_gate_norm": lambda: _rows(_gated, nn.Linear(128, 512)),
    "linear_capped_softmax": lambda: _rows(lambda x, f: (30 * (f(x) / 30).tanh()).softmax(-1), nn.Linear(128, 512)),
    "linear_clamp_sum": lambda: _rows(lambda x, f: (f(x).sigmoid() * 4).clamp(1, 3).sum(-1), nn.Linear(128, 1024)),
    "linear_group_norm": lambda: _rows(
        lambda x, f, n: F.hardtanh(n(f(x))) * 2, nn.Linear(128, 512), nn.GroupNorm(8, 512)
    ),
    "linear_softplus_normalise": lambda: _rows(lambda x, f: F.normalize(F.softplus(f(x)) - 0.5), nn.Linear(128, 256)),
}


def _unit(ins, outs, activation, window=3, **options):
    return nn.Sequential(conv(ins, outs, window, bias=False, **options), batch_norm(outs), activation())


def _classifier(stem, blocks, width):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100)]
    return nn.Sequential(*stem, *blocks, *head), torch.randn(4, 3, 128, 128)


def resnet():
    def block(ins, outs):
        stride = outs // ins
        body = nn.Sequential(_unit(ins, outs, nn.ReLU, stride=stride), _unit(outs, outs, nn.Identity))
        skip = nn.Identity() if ins == outs else _unit(ins, outs, nn.Identity, 1, stride=stride)
        return Then(lambda x, body, skip: (body(x) + skip(x)).relu(), body, skip)

    stem = [_unit(3, 32, nn.ReLU, 7, stride=2), nn.MaxPool2d(3, 2, 1)]
    return _classifier(stem, [block(32, 32), block(32, 64), block(64, 64), block(64, 128)], 128)


def mobilenet():
    def block(ins, outs, stride):
        wide = 4 * ins
        layers = [_unit(ins, wide, nn.ReLU6, 1), _unit(wide, wide, nn.ReLU6, stride=stride, groups=wide)]
        body = nn.Sequential(*layers, _unit(wide, outs, nn.Identity, 1))
        return Then(lambda x, body: x + body(x), body) if (ins, stride) == (outs, 1) else body

    blocks = [block(16, 24, 2), block(24, 24, 1), block(24, 48, 2), block(48, 48, 1)]
    return _classifier([_unit(3, 16, nn.ReLU6, stride=2)], blocks, 48)


def unet():
    def stage(ins, outs):
        return nn.Sequential(_unit(ins, outs, nn.ReLU), _unit(outs, outs, nn.ReLU))

    def joined(coarse, fine):
        return torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1)

    def forward(x, down1, down2, bottom, up2, up1, last):
        first = down1(x)
        second = down2(F.max_pool2d(first, 2))
        return last(up1(joined(up2(joined(bottom(F.max_pool2d(second, 2)), second)), first)))

    stages = [stage(3, 16), stage(16, 32), stage(32, 64), stage(96, 32), stage(48, 16)]
    return Then(forward, *stages, conv(16, 2, 1)), torch.randn(2, 3, 64, 64)


def gpt(width=128, heads=4, length=512):
    def layer(x, norm1, qkv, out, norm2, up, down):
        q, k, v = (y.unflatten(-1, (heads, -1)).transpose(1, 2) for y in qkv(norm1(x)).chunk(3, -1))
        x = x + out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + down(F.gelu(up(norm2(x)), approximate="tanh"))

    def block():
        attention = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        return Then(layer, *attention, nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width))

    layers = [nn.Embedding(1000, width), block(), block(), nn.LayerNorm(width), nn.Linear(width, 1000)]
    return nn.Sequential(*layers), torch.randint(1000, (2, length))


MODELS = {build.__name__: build for build in (resnet, mobilenet, unet, gpt)}
