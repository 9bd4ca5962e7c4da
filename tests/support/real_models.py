"""Tiny transformers models, built from their configurations."""

import torch
import transformers

TEXT = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "pad_token_id": 0}
DENSE = TEXT | {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "GPT2Model": TEXT,
    "BertModel": TEXT | {"intermediate_size": 24},
    "LlamaModel": DENSE,
    "MistralModel": DENSE | {"sliding_window": 3},
    "BloomModel": TEXT,
    "MixtralModel": DENSE | {"num_local_experts": 4, "experts_implementation": "batched_mm"},
    "T5EncoderModel": {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4},
}


def build(name, attention="eager", config=None, **options):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    options = {"use_cache": False, **(config or CONFIGS[name]), **options}
    return cls(cls.config_class(attn_implementation=attention, **options)).eval()


def tokens(*shape):
    return torch.randint(1, 32, shape, generator=torch.Generator().manual_seed(sum(shape)))
