"""Blocks and small models, unchanged from transformers, timm and diffusers, beside eager torch.

    python benchmarks/libraries.py blocks [NAME ...]
    python benchmarks/libraries.py models [NAME ...] [--tokens 1024]
    python benchmarks/libraries.py generate

The weights are random. Exits 1 if a form's results differ from the model's, if it has less than 0.95 of eager's speed,
or if a model with a Python loop over time is less than three times as fast.
"""

from __future__ import annotations

import argparse
import functools
import pkgutil
import sys
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import timing
import torch
import transformers
from torch import Tensor, nn

import rewrite

Case: TypeAlias = tuple[nn.Module, tuple[Any, ...]]
LEAST_SPEED, LEAST_WITH_LOOP, TOLERANCE = 0.95, 3.0, 1e-3
LOOPING = ("mamba", "rwkv")


def block(path: str, *args: Any, inputs: tuple[tuple[int, ...], ...], **options: Any) -> Callable[[], Case]:
    return lambda: (pkgutil.resolve_name(path)(*args, **options), tuple(map(torch.randn, inputs)))


def layer(model: str, name: str, *args: Any, shape: tuple[int, ...], **options: Any) -> Callable[[], Case]:
    """A block of transformers, which takes a configuration first."""

    def build() -> Case:
        config = transformers.AutoConfig.for_model(model, **options)
        config._attn_implementation, config._experts_implementation = "eager", "eager"
        module = pkgutil.resolve_name(f"transformers.models.{model}.modeling_{model}:{name}")(config, *args)
        for weight in module.parameters():  # Only a whole model initialises its blocks.
            nn.init.normal_(weight, 0 if weight.dim() > 1 else 1, 0.05)
        return module, (torch.randn(shape),)

    return build


_TEXT = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 768}
_T5 = {"d_model": 256, "d_kv": 64, "num_heads": 4, "d_ff": 768}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
BLOCKS = {
    "bert_layer": layer("bert", "BertLayer", shape=(2, 384, 256), **_TEXT),
    "gpt2_mlp": lambda: (
        transformers.models.gpt2.modeling_gpt2.GPT2MLP(1024, transformers.GPT2Config(n_embd=256)),
        (torch.randn(2, 384, 256),),
    ),
    "llama_mlp": layer("llama", "LlamaMLP", shape=(2, 384, 256), **_TEXT),
    "t5_block": layer("t5", "T5Block", True, shape=(2, 384, 256), **_T5),
    "mixtral_experts": layer("mixtral", "MixtralSparseMoeBlock", shape=(2, 384, 256), **_TEXT, **_EXPERTS),
    "convnext_layer": layer("convnext", "ConvNextLayer", 96, shape=(2, 96, 28, 28)),
    "wav2vec2_features": layer("wav2vec2", "Wav2Vec2FeatureEncoder", shape=(1, 16000), conv_dim=[128] * 7),
    "timm_vit": block("timm.models.vision_transformer:Block", 192, 3, inputs=((4, 197, 192),)),
    "timm_swin": block(
        "timm.models.swin_transformer:SwinTransformerBlock", 96, (28, 28), shift_size=3, inputs=((2, 28, 28, 96),)
    ),
    "timm_bottleneck": block("timm.models.resnet:Bottleneck", 256, 64, inputs=((2, 256, 28, 28),)),
    "timm_edge_residual": block(
        "timm.models._efficientnet_blocks:EdgeResidual", 32, 32, exp_ratio=4, inputs=((2, 32, 40, 40),)
    ),
    "timm_mixer": block("timm.models.mlp_mixer:MixerBlock", 192, 196, inputs=((4, 196, 192),)),
    "timm_poolformer": block("timm.models.metaformer:MetaFormerBlock", 64, inputs=((2, 64, 40, 40),)),
    "timm_cbam": block("timm.layers.cbam:CbamModule", 128, inputs=((4, 128, 40, 40),)),
    "timm_halo": block("timm.layers.halo_attn:HaloAttn", 64, inputs=((2, 64, 32, 32),)),
    "diffusers_resnet": block(
        "diffusers.models.resnet:ResnetBlock2D", in_channels=64, temb_channels=128, inputs=((2, 64, 32, 32), (2, 128))
    ),
    "diffusers_transformer": block(
        "diffusers.models.attention:BasicTransformerBlock", 192, 4, 48, inputs=((2, 512, 192),)
    ),
    "diffusers_upsample": block("diffusers.models.upsampling:Upsample2D", 64, True, inputs=((2, 64, 24, 24),)),
    "diffusers_mid_block": block(
        "diffusers.models.unets.unet_2d_blocks:UNetMidBlock2D",
        64,
        128,
        attention_head_dim=64,
        inputs=((1, 64, 32, 32), (1, 128)),
    ),
    "diffusers_quantiser": block(
        "diffusers.models.autoencoders.vae:VectorQuantizer", 2048, 16, 0.25, inputs=((2, 16, 32, 32),)
    ),
}

_SMALL = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "use_cache": False}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 256}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_next": {
        **_SMALL,
        **_HEADS,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "mamba": _SMALL,
    "rwkv": {**_SMALL, "context_length": 4096},
    "mixtral": {**_SMALL, **_HEADS, **_EXPERTS},
    "t5": {"vocab_size": 256, "d_model": 128, "d_kv": 32, "num_heads": 4, "d_ff": 256, "num_layers": 2},
    "swin": {"embed_dim": 48, "depths": [2, 2], "num_heads": [3, 6]},
}


class LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x).last_hidden_state


def model(name: str, tokens: int) -> Case:
    config = transformers.AutoConfig.for_model(name, **MODELS[name])
    kind: Any = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    built = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    example = torch.randn(1, 3, 224, 224) if name == "swin" else torch.randint(256, (1, tokens))
    return LastHiddenState(built), (example,)


def compare(name: str, build: Callable[[], Case], backend: str | None, rounds: int) -> bool:
    """Print one row, and say whether it holds."""
    torch.manual_seed(0)
    module, args = build()
    start = time.perf_counter()
    form = rewrite.optimize(module.eval(), args, backend=backend, cache=False)
    search = time.perf_counter() - start
    with torch.no_grad():
        want, got = (y if isinstance(y, Tensor) else y[0] for y in (module(*args), form.module(*args)))
        times = timing.seconds({"eager": module, "form": form.module}, args, rounds)
    error, speed = float((got - want).norm() / want.norm()), times["eager"] / times["form"]
    figures = map(timing.short, (times["eager"] * 1e3, speed, search))
    print(timing.row([name, *figures, f"{error:.0e}", form.label]), flush=True)
    return error < TOLERANCE and speed >= (LEAST_WITH_LOOP if name in LOOPING else LEAST_SPEED)


def generate(backend: str | None, rounds: int) -> bool:
    """Greedy decoding with a growing cache, under the torch.compile backend."""
    config = transformers.LlamaConfig(**_SMALL | _HEADS | {"use_cache": True, "num_attention_heads": 8})
    plain: Any = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()  # type: ignore[no-untyped-call]
    compiled: Any = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()  # type: ignore[no-untyped-call]
    compiled.load_state_dict(plain.state_dict())
    stages: list[str] = []
    options: Any = {"backend": backend, "cache": False, "progress": stages.append}
    compiled.forward = torch.compile(compiled.forward, backend="rewrite", options=options)
    prompt, length = torch.randint(3, 256, (1, 1024)), {"min_new_tokens": 64, "max_new_tokens": 64}
    runs = {name: functools.partial(m.generate, **length) for name, m in (("eager", plain), ("form", compiled))}
    agrees = torch.equal(runs["eager"](prompt), runs["form"](prompt))
    times = timing.seconds(runs, (prompt,), rounds)
    speed = times["eager"] / times["form"]
    print(f"64 tokens after 1,024: {stages.count('capturing')} searches, {speed:.2f} of eager's speed, same: {agrees}")
    return agrees and speed >= LEAST_SPEED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=["blocks", "models", "generate"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--backend")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(timing.machine())
    if options.suite == "generate":
        return int(not generate(options.backend, options.rounds))
    models = {name: functools.partial(model, name, options.tokens) for name in MODELS}
    suite: dict[str, Any] = BLOCKS if options.suite == "blocks" else models
    print(timing.table(["name", "eager, ms", "× eager", "search, s", "error", "form"]))
    held = []
    for name in options.names or suite:
        try:
            held.append(compare(name, suite[name], options.backend, options.rounds))
        except (rewrite.RewriteError, ImportError) as error:
            held.append(False)
            print(f"{name}: {error}", flush=True)
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
