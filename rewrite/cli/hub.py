"""Models of the transformers library: `hf:ID`, where the ID is a name on the Hugging Face Hub or a folder."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from hypergraph.errors import RewriteError
from rewrite.cli.inputs import Input
from rewrite.cli.python_code import users_code

_DEFAULT_LENGTH = 128
_NOT_PER_LAYER = ("architectures", "_id", "_ids", "_tokens")


def open_pretrained(name: str, sizes: Mapping[str, int], weights: bool) -> tuple[Any, list[Input], set[str]]:
    """The model, its usual inputs, and the sizes that replaced entries of its configuration.

    With no `weights`, only the configuration is read. Code from the repository never runs.
    """
    try:
        import transformers
    except ImportError:
        raise RewriteError("hf: models need the transformers package. Install it: pip install transformers") from None
    import torch

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    attention = "sdpa" if name.endswith(":sdpa") else "eager"
    name = name.removesuffix(f":{attention}")
    with users_code(f"loading hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        used = {name for name, size in sizes.items() if _resize(config, name, size)}
        parts = config, config.get_text_config()
        for part in parts:
            part.use_cache = False
        options: dict[str, Any] = {"attn_implementation": attention}
        if any("experts" in key for part in parts for key in part.to_dict()):
            # The other implementations branch on the router's choices.
            options["experts_implementation"] = "batched_mm"
        cls: Any = getattr(transformers, (config.architectures or [""])[0], None)
        cls = cls or transformers.MODEL_MAPPING[type(config)]
        torch.manual_seed(0)
        if weights:
            model = cls.from_pretrained(name, config=config, **options)
        else:
            with torch.device("meta"):
                model = cls._from_config(config, **options)
    return model.eval(), _usual_inputs(model), used


def _resize(config: Any, name: str, size: int) -> bool:
    """Change an entry of a configuration, of its `text_config`, or of the part that a dotted name leads to."""
    path, _, key = name.rpartition(".")
    parts: list[Any] = [getattr(config, path, None)] if path else [config, config.get_text_config()]
    holders = [part for part in parts if type(getattr(part, key, None)) is int]
    for part in holders:
        layers = getattr(part, "num_hidden_layers", None)
        setattr(part, key, size)
        if layers and part.num_hidden_layers != layers:
            # A list with an entry for each layer, such as their types, is cut short or repeated.
            for entry, value in part.to_dict().items():
                if isinstance(value, list) and len(value) == layers and not entry.endswith(_NOT_PER_LAYER):
                    setattr(part, entry, list(itertools.islice(itertools.cycle(value), part.num_hidden_layers)))
    return bool(holders)


def _usual_inputs(model: Any) -> list[Input]:
    config, dtype = model.config, str(model.dtype).removeprefix("torch.")
    if model.main_input_name == "input_ids":
        longest = getattr(config.get_text_config(), "max_position_embeddings", _DEFAULT_LENGTH)
        shape = (1, min(_DEFAULT_LENGTH, longest))
        keywords = [None, "decoder_input_ids"] if config.is_encoder_decoder else [None]
        return [Input(keyword, "int64", shape) for keyword in keywords]
    if model.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else tuple(side)
        return [Input(None, dtype, (1, getattr(config, "num_channels", 3), *sides))]
    return []
