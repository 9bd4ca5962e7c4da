"""Right Triton kernels, each with its wrapper, a reference in torch and an example.

The tests prove them, and `benchmarks/kernel_mutants.py` changes them one token at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice


class Case(NamedTuple):
    wrapper: Callable
    reference: Callable
    example: Callable[[], tuple]


CASES: dict[str, Case] = {}


def case(reference, *inputs):
    """Each input is the shape of a float tensor, or a function that makes a tensor."""

    def example():
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return tuple(x() if callable(x) else torch.randn(x) for x in inputs)

    def register(wrapper):
        CASES[wrapper.__name__] = Case(wrapper, reference, example)
        return wrapper

    return register


@triton.jit
def gelu(x):
    return 0.5 * x * (1 + libdevice.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


@triton.jit
def geglu_kernel(gate, up, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    tl.store(out + at, gelu(tl.load(gate + at, mask=live)) * tl.load(up + at, mask=live), mask=live)


@case(lambda gate, up: F.gelu(gate, approximate="tanh") * up, (3, 13), (3, 13))
def geglu(gate, up):
    out = torch.empty_like(gate)
    geglu_kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](gate, up, out, out.numel(), BLOCK=16)
    return out


@triton.jit
def transpose_kernel(src, dst, rows, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < rows * columns
    tl.store(dst + at % columns * rows + at // columns, tl.load(src + at, mask=live), mask=live)


@case(lambda x: x.t().contiguous(), (5, 7))
def transpose(x):
    out = x.new_empty(x.shape[::-1])
    transpose_kernel[(triton.cdiv(x.numel(), 8),)](x, out, *x.shape, BLOCK=8)
    return out


@triton.jit
def softmax_kernel(src, dst, rows, width, stride, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        x = tl.load(src + row * stride + col, mask=col < width, other=-float("inf"))
        e = tl.exp(x - tl.max(x, axis=0))
        tl.store(dst + row * width + col, e / tl.sum(e, axis=0), mask=col < width)


@case(lambda x: x[:, 2:].softmax(-1), (7, 13))
def persistent_softmax(x):
    x = x[:, 2:]
    out = x.new_empty(x.shape)
    softmax_kernel[(3,)](x, out, *x.shape, x.stride(0), BLOCK=16)
    return out


@triton.jit
def layer_norm_kernel(X, W, B, Y, width, eps, BLOCK: tl.constexpr):
    X += tl.program_id(0) * width
    Y += tl.program_id(0) * width
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        col = first + tl.arange(0, BLOCK)
        total += tl.load(X + col, mask=col < width, other=0.0)
    mean = tl.sum(total) / width
    squares = 0.0
    for first in range(0, width, BLOCK):
        col = first + tl.arange(0, BLOCK)
        centred = tl.where(col < width, tl.load(X + col, mask=col < width) - mean, 0.0)
        squares += tl.sum(centred * centred)
    scale = 1 / tl.sqrt(squares / width + eps)
    for first in range(0, width, BLOCK):
        col = first + tl.arange(0, BLOCK)
        live = col < width
        y = (tl.load(X + col, mask=live) - mean) * scale * tl.load(W + col, mask=live) + tl.load(B + col, mask=live)
        tl.store(Y + col, y, mask=live)


@case(lambda x, w, b: F.layer_norm(x, w.shape, w, b), (3, 21), (21,), (21,))
def layer_norm(x, w, b):
    y = torch.empty_like(x)
    layer_norm_kernel[(len(x),)](x, w, b, y, x.shape[1], 1e-5, BLOCK=8)
    return y


@triton.jit
def matmul_kernel(A, B, C, M, N, K, b_k, b_n, TILE: tl.constexpr, BAND: tl.constexpr):
    per_band = BAND * tl.cdiv(N, TILE)
    top = tl.program_id(0) // per_band * BAND
    height = min(tl.cdiv(M, TILE) - top, BAND)
    place = tl.program_id(0) % per_band
    lane = tl.arange(0, TILE)
    rows, cols = (top + place % height) * TILE + lane, place // height * TILE + lane
    a = A + (rows % M)[:, None] * K + lane[None, :]
    b = B + lane[:, None] * b_k + (cols % N)[None, :] * b_n
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, TILE):
        live = lane < K - k
        acc = tl.dot(tl.load(a, mask=live[None, :], other=0.0), tl.load(b, mask=live[:, None], other=0.0), acc)
        a += TILE
        b += TILE * b_k
    tl.store(C + rows[:, None] * N + cols[None, :], acc, mask=(rows[:, None] < M) & (cols[None, :] < N))


@case(F.linear, (35, 21), (19, 21))
def banded_matmul(x, w):
    (M, K), N = x.shape, len(w)
    y = x.new_empty(M, N)
    matmul_kernel[(triton.cdiv(M, 16) * triton.cdiv(N, 16),)](x, w, y, M, N, K, *w.t().stride(), TILE=16, BAND=2)
    return y


@triton.jit
def split_k_kernel(A, B, C, M, N, K, TILE: tl.constexpr):
    a = tl.make_tensor_descriptor(A, shape=[M, K], strides=[K, 1], block_shape=[TILE, TILE])
    b = tl.make_tensor_descriptor(B, shape=[K, N], strides=[N, 1], block_shape=[TILE, TILE])
    top, lane = tl.program_id(0) * TILE, tl.arange(0, TILE)
    acc = tl.zeros((TILE, TILE), tl.float32)
    for k in range(tl.program_id(1) * TILE, K, tl.num_programs(1) * TILE):
        acc += tl.dot(a.load([top, k]), b.load([k, 0]))
    rows = top + lane[:, None]
    tl.atomic_add(C + rows * N + lane[None, :], acc, mask=(rows < M) & (lane[None, :] < N))


@case(torch.matmul, (18, 52), (52, 12))
def split_k(a, b):
    c = a.new_zeros(len(a), b.shape[1])
    split_k_kernel[(triton.cdiv(len(a), 16), 2)](a, b, c, *c.shape, len(b), TILE=16)
    return c


@triton.jit
def loss_kernel(logits, labels, losses, classes, IGNORE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row)
    if label == IGNORE:
        tl.store(losses + row, 0.0)
        return
    logits += row * classes
    peak, mass = float("-inf"), 0.0
    for first in range(0, classes, BLOCK):
        col = first + tl.arange(0, BLOCK)
        z = tl.load(logits + col, mask=col < classes, other=float("-inf"))
        higher = tl.maximum(peak, tl.max(z))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher))
        peak = higher
    tl.store(losses + row, peak + tl.log(mass) - tl.load(logits + label))


@case(lambda z, y: F.cross_entropy(z, y, reduction="none"), (4, 21), lambda: torch.tensor([3, -100, 20, 0]))
def cross_entropy(z, y):
    losses = z.new_empty(len(z))
    loss_kernel[(len(z),)](z, y, losses, z.shape[1], IGNORE=-100, BLOCK=8)
    return losses


@triton.jit
def attention_kernel(Q, K, V, Out, T, scale, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    tile, head = tl.program_id(0), tl.program_id(1)
    asks, d = tile * BM + tl.arange(0, BM), tl.arange(0, D)
    rows = (head * T + asks[:, None]) * D + d[None, :]
    q = tl.load(Q + rows, mask=asks[:, None] < T, other=0.0)
    peak = tl.full([BM], float("-inf"), tl.float32)
    mass, acc = tl.zeros([BM], tl.float32), tl.zeros([BM, D], tl.float32)
    for first in range(0, tl.minimum((tile + 1) * BM, T), BN):
        keys = first + tl.arange(0, BN)
        at = (head // GROUP * T + keys[:, None]) * D + d[None, :]
        k, v = tl.load(K + at, mask=keys[:, None] < T, other=0.0), tl.load(V + at, mask=keys[:, None] < T, other=0.0)
        s = tl.where(keys[None, :] <= asks[:, None], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(s, 1))
        p, fade = tl.exp2(s - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * fade[:, None])
        peak = higher
    tl.store(Out + rows, acc / mass[:, None], mask=asks[:, None] < T)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=len(q[0]) != len(k[0]))


@case(causal, (1, 4, 37, 16), (1, 2, 37, 16), (1, 2, 37, 16))
def flash_attention(q, k, v, tiles=(32, 16)):
    (B, H, T, D), out = q.shape, torch.empty_like(q)
    scale = math.log2(math.e) / math.sqrt(D)
    attention_kernel[triton.cdiv(T, tiles[0]), B * H](q, k, v, out, T, scale, H // k.shape[1], D, *tiles)
    return out


@triton.jit
def attend(acc, mass, peak, q, K, V, asks, low, high, scale, MASKED: tl.constexpr, D: tl.constexpr, BN: tl.constexpr):
    at = (low + tl.arange(0, BN))[:, None] * D + tl.arange(0, D)[None, :]
    for first in range(low, high, BN):
        s = tl.dot(q, tl.load(K + at).T)
        if MASKED:
            s = s * scale + tl.where(asks[:, None] >= first + tl.arange(0, BN)[None, :], 0, float("-inf"))
            higher = tl.maximum(peak, tl.max(s, 1))
            s -= higher[:, None]
        else:
            higher = tl.maximum(peak, tl.max(s, 1) * scale)
            s = s * scale - higher[:, None]
        p, fade = tl.math.exp2(s), tl.math.exp2(peak - higher)
        mass = mass * fade + tl.sum(p, 1)
        acc = tl.dot(p, tl.load(V + at), acc * fade[:, None])
        peak = higher
        at += BN * D
    return acc, mass, peak


@triton.jit
def staged_kernel(Q, K, V, Out, T, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    tile, head = tl.program_id(0), tl.program_id(1) * T * D
    asks = tile * BM + tl.arange(0, BM)
    rows = head + asks[:, None] * D + tl.arange(0, D)[None, :]
    q, scale = tl.load(Q + rows), scale * 1.44269504
    peak = tl.zeros([BM], tl.float32) - float("inf")
    mass, acc = tl.zeros([BM], tl.float32) + 1.0, tl.zeros([BM, D], tl.float32)
    K, V = K + head, V + head
    acc, mass, peak = attend(acc, mass, peak, q, K, V, asks, 0, tile * BM, scale, False, D, BN)
    acc, mass, peak = attend(acc, mass, peak, q, K, V, asks, tile * BM, tile * BM + BM, scale, True, D, BN)
    tl.store(Out + rows, acc / mass[:, None])


@case(causal, *[(1, 1, 96, 16)] * 3)
def two_stage_attention(q, k, v, tiles=(32, 16)):
    (B, H, T, D), out = q.shape, torch.empty_like(q)
    staged_kernel[T // tiles[0], B * H](q, k, v, out, T, D**-0.5, D, *tiles)
    return out


@triton.jit
def window_kernel(Q, K, V, Out, T, WINDOW: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr):
    top, d = tl.program_id(0) * TILE, tl.arange(0, D)[None, :]
    asks = top + tl.arange(0, TILE)[:, None]
    q = tl.load(Q + asks * D + d, mask=asks < T, other=0.0)
    peak = tl.full([TILE], float("-inf"), tl.float32)
    mass, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
    for first in range(0, top + TILE, TILE):
        keys = first + tl.arange(0, TILE)
        k = tl.load(K + keys[:, None] * D + d, mask=keys[:, None] < T, other=0.0)
        s = tl.where((keys <= asks) & (asks - keys < WINDOW), tl.dot(q, tl.trans(k)) / 4, float("-inf"))
        higher = tl.maximum(peak, tl.max(s, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        p, fade = tl.exp(s - shift[:, None]), tl.exp(peak - shift)
        mass = mass * fade + tl.sum(p, 1)
        acc = acc * fade[:, None] + tl.dot(p, tl.load(V + keys[:, None] * D + d, mask=keys[:, None] < T, other=0.0))
        peak = higher
    tl.store(Out + asks * D + d, acc / mass[:, None], mask=asks < T)


def windowed(q, k, v):
    band = torch.ones(len(q), len(k), dtype=torch.bool).tril().triu(-4)
    return (q @ k.T / 4).masked_fill(~band, -math.inf).softmax(-1) @ v


@case(windowed, *[(40, 16)] * 3)
def window_attention(q, k, v):
    out = torch.empty_like(q)
    window_kernel[(triton.cdiv(len(q), 16),)](q, k, v, out, len(q), WINDOW=5, D=16, TILE=16)
    return out


@triton.jit
def rotate_kernel(X, Cos, Sin, H, HALF: tl.constexpr, BH: tl.constexpr):
    token, head, lane = tl.program_id(0), tl.arange(0, BH)[:, None], tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(Cos + token * HALF + lane), tl.load(Sin + token * HALF + lane)
    even = X + (token * H + head) * 2 * HALF + 2 * lane
    a, b = tl.load(even, mask=head < H), tl.load(even + 1, mask=head < H)
    tl.store(even, a * cos - b * sin, mask=head < H)
    tl.store(even + 1, b * cos + a * sin, mask=head < H)


def rotated(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


@case(rotated, (4, 3, 8), (4, 4), (4, 4))
def rotary_in_place(x, cos, sin):
    x = x.clone()
    rotate_kernel[(len(x),)](x, cos, sin, x.shape[1], HALF=4, BH=4)
    return x


@triton.jit
def lookup_kernel(ids, table, out, tokens, width, BT: tl.constexpr, BW: tl.constexpr):
    token, col = tl.program_id(0) * BT + tl.arange(0, BT), tl.arange(0, BW)[None, :]
    live = (token < tokens)[:, None] & (col < width)
    word = tl.load(ids + token, mask=token < tokens, other=0)
    tl.store(out + token[:, None] * width + col, tl.load(table + word[:, None] * width + col, mask=live), mask=live)


@case(F.embedding, lambda: torch.randint(9, (2, 5)), (9, 6))
def embedding(ids, table):
    out = table.new_empty(*ids.shape, table.shape[1])
    lookup_kernel[(triton.cdiv(ids.numel(), 4),)](ids, table, out, ids.numel(), table.shape[1], BT=4, BW=8)
    return out


@triton.jit
def cumsum_kernel(src, dst, width, BLOCK: tl.constexpr):
    row, before = tl.program_id(0) * width, 0.0
    for first in range(0, width, BLOCK):
        col = first + tl.arange(0, BLOCK)
        x = tl.load(src + row + col, mask=col < width, other=0.0)
        tl.store(dst + row + col, before + tl.cumsum(x, 0), mask=col < width)
        before += tl.sum(x, 0)


@case(lambda x: x.cumsum(-1), (2, 21))
def cumsum(x):
    out = torch.empty_like(x)
    cumsum_kernel[(len(x),)](x, out, x.shape[1], BLOCK=8)
    return out


@triton.jit
def convolution_kernel(X, W, Y, T, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    channel, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        source = at + tap - (TAPS - 1)
        x = tl.load(X + channel * T + source, mask=(source >= 0) & (source < T), other=0.0)
        total += x * tl.load(W + channel * TAPS + tap)
    tl.store(Y + channel * T + at, total, mask=at < T)


@case(lambda x, w: F.conv1d(F.pad(x, (2, 0)), w[:, None], groups=len(x)), (2, 11), (2, 3))
def causal_convolution(x, w):
    y = torch.empty_like(x)
    convolution_kernel[triton.cdiv(x.shape[1], 8), len(x)](x, w, y, x.shape[1], TAPS=3, BLOCK=8)
    return y


@triton.jit
def recurrence_kernel(Gate, X, Y, T, D: tl.constexpr):
    at, state = tl.arange(0, D), tl.zeros([D], tl.float32)
    for _ in range(T):
        state = state * tl.sigmoid(tl.load(Gate + at)) + tl.load(X + at)
        tl.store(Y + at, state)
        at += D


def recurrent(gate, x):
    states = [torch.zeros_like(x[0])]
    for g, u in zip(gate.sigmoid(), x, strict=True):
        states.append(states[-1] * g + u)
    return torch.stack(states[1:])


@case(recurrent, (5, 4), (5, 4))
def gated_recurrence(gate, x):
    y = torch.empty_like(x)
    recurrence_kernel[(1,)](gate, x, y, len(x), D=4)
    return y


@triton.jit
def column_sums_kernel(X, Partial, rows, width, per_program, BLOCK: tl.constexpr):
    col, first = tl.arange(0, BLOCK), tl.program_id(0) * per_program
    total = tl.zeros([BLOCK], tl.float32)
    for row in range(first, min(first + per_program, rows)):
        x = tl.load(X + row * width + col, mask=col < width, other=0.0)
        total += x * x
    tl.store(Partial + tl.program_id(0) * width + col, total, mask=col < width)


@case(lambda x: (x * x).sum(0), (11, 6))
def partial_sums(x):
    partial = x.new_empty(3, x.shape[1])
    column_sums_kernel[(3,)](x, partial, *x.shape, triton.cdiv(len(x), 3), BLOCK=8)
    return partial.sum(0)


@triton.jit
def index_add_kernel(ids, src, out, tokens, width, BT: tl.constexpr, BW: tl.constexpr):
    token, col = tl.program_id(0) * BT + tl.arange(0, BT), tl.arange(0, BW)[None, :]
    live = (token < tokens)[:, None] & (col < width)
    row = tl.load(ids + token, mask=token < tokens, other=0)
    tl.atomic_add(out + row[:, None] * width + col, tl.load(src + token[:, None] * width + col, mask=live), mask=live)


@case(lambda ids, x: x.new_zeros(5, 6).index_add(0, ids, x), lambda: torch.randint(5, (10,)), (10, 6))
def index_add(ids, x):
    out = x.new_zeros(5, x.shape[1])
    index_add_kernel[(triton.cdiv(len(x), 4),)](ids, x, out, *x.shape, BT=4, BW=8)
    return out
