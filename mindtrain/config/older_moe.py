"""`moe_config` is MindFormers' older spelling of the keys of a mixture of experts. This translates it."""

from typing import Any, Literal

from pydantic import model_validator

from mindtrain.config.schema import Count, Dtype, Index, NonNegative, Number, Positive, Section
from mindtrain.config.upstream import set_aside
from mindtrain.errors import Problems

_BALANCING_CALLBACK = "TopkBiasBalanceCallback"
_RENAMED = {
    "expert_num": "num_experts",
    "num_experts_chosen": "num_experts_per_tok",
    "aux_loss_factor": "moe_aux_loss_coeff",
    "z_loss_factor": "moe_z_loss_coeff",
    "shared_expert_num": "n_shared_experts",
    "balance_via_topk_bias": "moe_router_enable_expert_bias",
    "topk_bias_update_rate": "moe_router_bias_update_rate",
}
_CONVERTED = {"capacity_factor", "use_gmm", "enable_sdrop", "use_gating_sigmoid", "aux_loss_types", "aux_loss_factors"}


class OlderMoeKeys(Section):
    expert_num: Count = 1
    """The experts in a layer. With 1, the rest of this section is unused."""
    num_experts_chosen: Count | None = None
    """The experts that each token goes to, as `num_experts_per_tok`."""
    moe_intermediate_size: Count | None = None
    """The width of each expert."""
    first_k_dense_replace: Index | None = None
    """How many layers, from the first, have a dense MLP in place of experts."""
    shared_expert_num: NonNegative | None = None
    """The width of the MLP that every token also goes to, counted in experts, as `n_shared_experts`."""
    use_shared_expert_gating: bool | None = None
    """Multiplies the shared expert's result by a learned gate."""
    use_gating_sigmoid: bool | None = None
    """Scores the experts by a sigmoid, and not by a softmax, as `scoring_func`."""
    router_dense_type: Dtype | None = None
    """The dtype of the router's matmul."""
    n_group: Count | None = None
    """The number of equal groups that the experts form."""
    topk_group: Count | None = None
    """How many of the best groups a token may choose its experts from."""
    topk_method: Literal["noaux_tc", "group_limited_greedy", "greedy"] | None = None
    """How a group is judged, as by the model's key of this name."""
    norm_topk_prob: bool | None = None
    """Divides the weights of a token's chosen experts by their sum."""
    routed_scaling_factor: Positive | None = None
    """Multiplies the weights of a token's chosen experts."""
    balance_via_topk_bias: bool | None = None
    """Evens the load by a bias on each expert's score, as `moe_router_enable_expert_bias`."""
    topk_bias_update_rate: NonNegative | None = None
    """How far that bias moves after each update, as `moe_router_bias_update_rate`."""
    capacity_factor: Number | None = None
    """An expert keeps at most this times its fair share of a row's tokens. With 0 or less, nothing is dropped."""
    use_gmm: bool = False
    """True drops no token whatever `capacity_factor` is, as MindFormers' grouped matmul does."""
    enable_sdrop: bool | None = None
    """A full expert drops its latest tokens, and not those with the lowest weights."""
    aux_loss_factor: NonNegative | None = None
    """The weight of the load-balancing loss, as `moe_aux_loss_coeff`."""
    aux_loss_types: list[Literal["expert"]] | None = None
    """The balancing losses that `aux_loss_factors` weighs."""
    aux_loss_factors: list[NonNegative] | None = None
    """The weight of each of `aux_loss_types`. It wins over `aux_loss_factor`."""
    z_loss_factor: NonNegative | None = None
    """The weight of the router's z-loss, as `moe_z_loss_coeff`."""

    @model_validator(mode="after")
    def _each_loss_has_a_factor(self) -> "OlderMoeKeys":
        if len(self.aux_loss_types or ()) != len(self.aux_loss_factors or ()):
            raise ValueError("aux_loss_types and aux_loss_factors should be lists of one length")
        return self


def as_model_settings(older: OlderMoeKeys) -> dict[str, Any]:
    """Return the keys as `model_config` spells them. One expert means a dense model, and leaves the rest unused."""
    if older.expert_num == 1:
        return {}
    given = older.model_dump(exclude=_CONVERTED, exclude_none=True)
    settings = {_RENAMED.get(key, key): value for key, value in given.items()}
    if (older.capacity_factor or 0) > 0 and not older.use_gmm:
        settings["capacity_factor"] = older.capacity_factor
    if older.enable_sdrop is not None:
        settings["moe_token_drop_policy"] = "position" if older.enable_sdrop else "probs"
    if older.use_gating_sigmoid is not None:
        settings["scoring_func"] = "sigmoid" if older.use_gating_sigmoid else "softmax"
    if older.aux_loss_factors:
        settings["moe_aux_loss_coeff"] = sum(older.aux_loss_factors)
    return settings


def move_balancing_callback(values: dict[str, Any], problems: Problems) -> None:
    """MindFormers moves the routers' biases in a callback. Here the step does, so its rate becomes the model's."""
    callbacks, older = values.get("callbacks"), values.get("moe_config") or {}
    if not (isinstance(callbacks, list) and isinstance(older, dict)):
        return
    kept = []
    for index, callback in enumerate(callbacks):
        if not (isinstance(callback, dict) and callback.get("type") == _BALANCING_CALLBACK):
            kept.append(callback)
            continue
        keys = set_aside(callback, f"callbacks.{index}", _BALANCING_CALLBACK, problems)
        del keys["type"]
        if str(keys.pop("balance_via_topk_bias", True)).lower() == "false":
            keys["topk_bias_update_rate"] = 0
        if older.get("expert_num", 1) != 1:
            values["moe_config"] = older | keys
        elif keys:
            problems.add(
                f"callbacks.{index}: {_BALANCING_CALLBACK} goes with moe_config. Without that section, "
                "set model.model_config.moe_router_bias_update_rate."
            )
    values["callbacks"] = kept
