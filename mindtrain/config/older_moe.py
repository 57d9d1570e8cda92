"""`moe_config` is MindFormers' older spelling of the keys of a mixture of experts. This translates it."""

from typing import Any

from mindtrain.config.schema import Count, NonNegative, Positive, Section


class OlderMoeKeys(Section):
    expert_num: Count = 1
    num_experts_chosen: Count | None = None
    capacity_factor: Positive | None = None
    aux_loss_factor: NonNegative | None = None


def as_model_settings(older: OlderMoeKeys) -> dict[str, Any]:
    """Return the keys as `model_config` spells them. One expert means a dense model, and leaves the rest unused."""
    if older.expert_num == 1:
        return {}
    translated = {
        "num_experts": older.expert_num,
        "num_experts_per_tok": older.num_experts_chosen,
        "capacity_factor": older.capacity_factor,
        "moe_aux_loss_coeff": older.aux_loss_factor,
    }
    return {key: value for key, value in translated.items() if value is not None}
