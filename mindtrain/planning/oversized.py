"""Refusing a CPU job from its settings alone, where even building its meta model would take gigabytes.

A meta model holds no weights, but each layer has small tables: of positions, of a head's frequencies, and of experts.
"""

from collections.abc import Iterator
from typing import Any

from mindtrain import limits
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.models.selection import ModelChoice
from mindtrain.parallel.layout import Layout

_MOST_TABLE_ENTRIES = 2**25
_ENTRIES_AN_EXPERT = 64
"""An expert's weights have names, which are far larger than numbers."""


def oversized_refusal(recipe: Recipe, choice: ModelChoice, layout: Layout, memory_mib: int) -> InputError | None:
    """Return the refusal, if the tables are too large to build and the job certainly could not fit.

    A size past a stated limit is refused as that, before anything is built.
    """
    config, layers = choice.config, choice.config.num_hidden_layers

    def size(key: str, otherwise: int = 0) -> int:
        return getattr(config, key, None) or otherwise

    width, heads, experts = size("hidden_size"), size("num_attention_heads", 1), size("num_experts")
    head_dim = size("head_dim", width // heads)
    section = recipe.train_dataset if recipe.trains or recipe.holds_out else recipe.eval_dataset
    length = (
        0 if recipe.predicts or not section else config.seq_length or min(_lengths(section.model_dump()), default=0)
    )
    tokens = layout.micro_rows * length
    entries = layers * (tokens * size("num_experts_per_tok", 1) + head_dim + experts * _ENTRIES_AN_EXPERT)
    # The query matrices, one layer's experts, each layer's hidden states, and one layer's attention scores.
    weights = width * (layers * heads * head_dim + experts * size("moe_intermediate_size"))
    least_mib = 4 * (weights + tokens * (layers * width + heads * length)) // 2**20
    if entries <= _MOST_TABLE_ENTRIES or least_mib <= memory_mib or length > limits.SEQ_LENGTH:
        return None
    sizes = {"hidden_size": width, "num_experts": experts, "seq_length": length, "batch_size": layout.micro_rows}
    return InputError(
        f"{SETTINGS_KEY}: the job does not fit this machine. {choice.model_class.__name__} needs over {least_mib:,} "
        f"MiB a CPU worker, and the machine has {memory_mib:,}. "
        f"Lower one of {', '.join(f'{key} ({value:,})' for key, value in sizes.items() if value)}."
    )


def _lengths(value: Any) -> Iterator[int]:
    """Yield every seq_length that a dataset's loader or its handlers state."""
    if isinstance(value, dict) and isinstance(value.get("seq_length"), int):
        yield value["seq_length"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _lengths(item)
