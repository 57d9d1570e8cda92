"""Comparing the sizes in a model's config with those in the config.json of its pretrained folder."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from mindtrain.config.schema import Section

LAYERS = "num_hidden_layers"
WIDTHS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "head_dim",
    "num_key_value_heads",
    "num_experts",
    "moe_intermediate_size",
)
"""Weights that were saved with another value of one of these have other shapes."""
COMMON_SIZES = (
    *WIDTHS,
    LAYERS,
    "num_attention_heads",
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "num_experts_per_tok",
    "decoder_sparse_step",
    "mlp_only_layers",
)
"""The keys that transformers uses across families. A family adds its own to its config's `size_keys`."""


class SizeChange(NamedTuple):
    key: str
    """For a part of a model that has a config of its own, this is `part.key`."""
    recipe: Any
    pretrained: Any

    @property
    def is_of_width(self) -> bool:
        return self.key.rpartition(".")[2] in WIDTHS

    def __str__(self) -> str:
        return f"{self.key} is {self.recipe}, not {self.pretrained}"


def changed_sizes(
    config: Section, published: dict[str, Any], keys: Iterable[str], prefix: str = ""
) -> list[SizeChange]:
    """Compare those of `keys` that the config has. A size that is absent from `published`, or null, is no change."""
    stated = {config.spellings.get(key, key): value for key, value in published.items()}
    return [
        SizeChange(prefix + key, getattr(config, key), stated[key])
        for key in keys
        if key in type(config).model_fields
        and isinstance(stated.get(key), int | list)
        and getattr(config, key) not in (None, stated[key])
    ]
