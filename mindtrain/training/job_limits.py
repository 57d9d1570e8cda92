"""Refusing sizes that are absurd, or beyond the model, before anything is built or read in proportion to them."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from mindtrain import limits
from mindtrain.errors import InputError
from mindtrain.models.base import ModelConfig
from mindtrain.parallel.layout import Layout
from mindtrain.rows import RowShape

_LIMITS = {
    name: limit
    for limit, names in (
        (limits.SEQ_LENGTH, "seq_length n_positions max_decode_length max_new_tokens"),
        (limits.LAYERS, "num_hidden_layers num_global_layers"),
        (limits.VOCABULARY, "vocab_size"),
        (limits.WIDTH, "hidden_size intermediate_size moe_intermediate_size head_dim"),
        (limits.PARTS_OF_A_LAYER, "num_attention_heads num_experts expand_ratio image_size"),
        (limits.STEPS, "epochs repeat max_steps stop_step"),
        (limits.RANKS, "data_parallel model_parallel context_parallel expert_parallel pipeline_stage"),
        (limits.MICRO_BATCHES, "gradient_accumulation_steps micro_batch_num micro_batch_interleave_num prefetch_size"),
        (limits.BATCH_ROWS, "batch_size predict_batch_size"),
    )
    for name in names.split()
}


def require_within_limits(section: BaseModel, key: str = "") -> None:
    if problems := list(_oversized(section, key)):
        raise InputError(*problems)


def require_batch_within_limits(rows: RowShape, layout: Layout | None) -> None:
    _require_at_most(limits.SEQ_LENGTH, rows.seq_length, "seq_length", "tokens a row")
    if layout:
        key = "runner_config.batch_size"
        _require_at_most(limits.BATCH_ROWS, layout.global_batch, key, "rows a step")
        _require_at_most(limits.BATCH_TOKENS, layout.global_batch * rows.seq_length, key, "tokens a step")


def position_problems(config: ModelConfig, lengths: Iterable[int | None]) -> list[str]:
    """Say so if the longest of the lengths that are known is beyond the model's positions."""
    length, limit = max(filter(None, lengths), default=0), config.position_limit
    if limit is None or length <= limit:
        return []
    return [
        f"seq_length: {length} is more than the model's {limit} positions. Lower it, or {config.how_to_extend(length)}"
    ]


def _require_at_most(limit: int, size: int, key: str, what: str) -> None:
    if size > limit:
        raise InputError(f"{key}: that makes {size:,} {what}, and the limit is {limit:,}.")


def _oversized(section: BaseModel, key: str) -> Iterator[str]:
    for name in type(section).model_fields:
        value, place = getattr(section, name), f"{key}.{name}".lstrip(".")
        if isinstance(value, BaseModel):
            yield from _oversized(value, place)
        elif isinstance(value, int) and value > _LIMITS.get(name, value):
            yield f"{place}: it is {value:,}, and the limit is {_LIMITS[name]:,}."
