"""Prove published models against each other, unedited and at small sizes, and find a fault planted in each pair.

    make ports [ARGS="llama swin"]      installs litgpt, timm and peft into an environment of their own, and runs this

It prints a Markdown table, and fails unless every pair is proved and every fault is located in the right module.
"""

import argparse
import copy
import dataclasses
import re
import sys
import time
from collections.abc import Callable

import torch
import transformers
from torch import nn

import rewrite

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "use_cache": False}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16, "rms_norm_eps": 1e-5}


@dataclasses.dataclass
class Port:
    """`place` is part of the path of the module in which the planted fault first shows."""

    left: nn.Module
    right: nn.Module
    args: tuple
    fault: str
    place: str
    weights: Callable | None = None


class Called(nn.Module):
    """A model as `call(model, *args)` uses it. The two sides of a pair must take and return the same."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *args):
        return self.call(self.model, *args)


def inner(convert):
    """A conversion between two models, as one between their `Called`s."""

    def converted(state):
        new = convert({name.removeprefix("model."): x for name, x in state.items()})
        return {f"model.{name}": x for name, x in new.items()}

    return converted


def logits(model, tokens):
    return model(tokens).logits


def llama(faulty):
    """transformers' Llama and litgpt's, through litgpt's own conversion."""
    import litgpt
    from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama

    sizes = {"block_size": 16, "padded_vocab_size": 64, "n_layer": 2, "n_embd": 32, "n_head": 4, "n_query_groups": 2}
    config = litgpt.Config.from_name(
        "Llama-2-7b-hf", **sizes, intermediate_size=48, rope_base=5000 if faulty else 10000
    )

    def convert(state):
        new = {}
        copy_weights_hf_llama(config, {}, new, state)
        return new

    left = Called(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)), logits)
    right = Called(litgpt.GPT(config), lambda model, tokens: model(tokens))
    return Port(left, right, (torch.randint(64, (2, 6)),), "another rotary base", "h.0.attn", inner(convert))


SWIN_NAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.norm": "patch_embed.norm",
    r"encoder\.layers\.0\.downsample": "layers.1.downsample",
    r"^encoder\.": "",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.o_proj": "attn.proj",
    r"attention\.relative_position_bias\.": "attn.",
    r"attention\.": "attn.",
}


def swin(faulty):
    """transformers' Swin and timm's: two stages, shifted windows and patch merging."""
    import timm

    shared = {"patch_size": 2, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 2, "mlp_ratio": 2}
    reference = transformers.SwinModel(transformers.SwinConfig(image_size=8, **shared), add_pooling_layer=False)
    port = timm.models.SwinTransformer(img_size=8, num_classes=0, **shared)

    def convert(state):
        new = {}
        for name, x in state.items():
            for old, replacement in SWIN_NAMES.items():
                name = re.sub(old, replacement, name)
            new[name] = x
        for name in [name for name in new if "q_proj" in name]:
            order = "kqv" if faulty and "blocks.1" in name else "qkv"
            parts = [new.pop(name.replace("q_proj", f"{letter}_proj")) for letter in order]
            new[name.replace("q_proj", "qkv")] = torch.cat(parts)
        return new

    left = Called(reference, lambda model, image: model(image).last_hidden_state)
    right = Called(port, lambda model, image: model.forward_features(image).flatten(1, 2))
    return Port(left, right, (torch.randn(1, 3, 8, 8),), "q and k swapped", "blocks.1.attn", inner(convert))


def mixtral(faulty):
    """Mixtral's loop over its experts, and its grouped matrix products."""

    def build(experts, **more):
        options = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": experts} | more
        return Called(transformers.MixtralForCausalLM(transformers.MixtralConfig(**options)), logits)

    left, right = build("eager"), build("grouped_mm", hidden_act="gelu" if faulty else "silu")
    right.load_state_dict(left.state_dict())
    return Port(left, right, (torch.randint(64, (1, 5)),), "another activation", "layers.0.mlp")


def lora(faulty):
    """A peft LoRA model, and what its `merge_and_unload()` makes of it."""
    import peft

    def adapted(alpha):
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)), config).eval()

    model, to_merge = adapted(4), adapted(2 if faulty else 4)

    def convert(state):
        merging = copy.deepcopy(to_merge)
        merging.load_state_dict(state)
        return merging.merge_and_unload().state_dict()

    right = Called(copy.deepcopy(model).merge_and_unload(), logits)
    tokens = torch.randint(64, (2, 6))
    return Port(
        Called(model, logits), right, (tokens,), "merged at half the scale", "layers.0.self_attn", inner(convert)
    )


def padding(faulty):
    """Two rows of different lengths run alone, and as one batch that is padded on the left."""

    def alone(model, long, short):
        return logits(model, long), logits(model, short)

    def batched(model, long, short):
        gap = long.shape[1] - short.shape[1]
        tokens = torch.cat([long, nn.functional.pad(short, (gap, 0))])
        mask = (torch.arange(long.shape[1]) >= torch.tensor([[0], [gap]])).long()
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        both = model(tokens, attention_mask=torch.ones_like(mask) if faulty else mask, position_ids=positions).logits
        return both[:1], both[1:, gap:]

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    rows = torch.randint(64, (1, 6)), torch.randint(64, (1, 4))
    return Port(Called(model, alone), Called(model, batched), rows, "padding not masked", "layers.0.self_attn")


PORTS = {build.__name__: build for build in (llama, swin, mixtral, lora, padding)}


def run(build, faulty, options):
    """Whether the outcome is the right one, and a table cell."""
    torch.manual_seed(0)
    port, start = build(faulty), time.perf_counter()
    try:
        verdict = rewrite.prove(port.left, port.right, port.args, weights=port.weights, timeout=options.timeout)
    except rewrite.RewriteError as error:
        print(error, file=sys.stderr)
        return False, "refused"
    seconds = f"{time.perf_counter() - start:.0f} s"
    if options.verbose:
        print(verdict, file=sys.stderr)
    if not faulty:
        return verdict.status == "equal", f"{verdict.status}, {seconds}"
    where = verdict.counterexample and verdict.counterexample.where
    places = [origin.module.removeprefix("model.") for origin in (where.left, where.right)] if where else []
    found = " and ".join(f"`{place}`" for place in dict.fromkeys(places)) or "no module"
    return any(port.place in place for place in places), f"{port.fault}: {verdict.status}, in {found}, {seconds}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="|".join(PORTS))
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--verbose", action="store_true", help="print the verdicts too")
    options = parser.parse_args()
    if unknown := set(options.names) - PORTS.keys():
        parser.error(f"there is no port called {unknown.pop()}")
    print("| pair | as published | with a fault |\n|---|---|---|")
    outcomes = []
    for name in options.names or PORTS:
        rights, cells = zip(*(run(PORTS[name], faulty, options) for faulty in (False, True)), strict=True)
        outcomes += rights
        print(f"| {PORTS[name].__doc__.rstrip('.')} | {' | '.join(cells)} |", flush=True)
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
