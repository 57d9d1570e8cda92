"""Mistral is the shared decoder with a sliding window. Mixtral has experts in place of every MLP."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import model_validator

from mindtrain.config.schema import Positive
from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.decoder.model import CausalLM
from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.models.decoder.moe_weights import MoeWeights
from mindtrain.models.weight_table import Export
from mindtrain.registry import register


@register("config", "MistralConfig", "mistral")
class MistralConfig(DecoderConfig):
    architecture: ClassVar[str] = "MistralForCausalLM"
    hugging_face_type: ClassVar[str] = "mistral"
    transformers_keys: ClassVar[tuple[str, ...]] = ("sliding_window",)
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mistral": {"num_key_value_heads": 8, "sliding_window": 4096}
    }

    use_sliding_window: bool = True


@register("config", "MixtralConfig", "mixtral")
class MixtralConfig(MoeConfig):
    architecture: ClassVar[str] = "MixtralForCausalLM"
    hugging_face_type: ClassVar[str] = "mixtral"
    transformers_keys: ClassVar[tuple[str, ...]] = ("sliding_window", "num_local_experts", "router_aux_loss_coef")
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mixtral": {"num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2}
    }
    lacking_keys: ClassVar[dict[str, Any]] = MoeConfig.lacking_keys | {"router_jitter_noise": 0}

    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    use_sliding_window: bool = True
    norm_topk_prob: bool = True

    @model_validator(mode="before")
    @classmethod
    def _experts_have_the_mlps_width(cls, keys: Any) -> Any:
        return {"moe_intermediate_size": keys.get("intermediate_size")} | keys if isinstance(keys, dict) else keys


class MixtralWeights(MoeWeights):
    block = "block_sparse_moe"
    matrices: ClassVar[dict[str, str]] = {"gate": "w1", "up": "w3", "down": "w2"}

    def export(self) -> Export:
        plan = super().export()
        return replace(plan, config=plan.config | {"intermediate_size": self.config.moe_intermediate_size})


@register("model")
class MistralForCausalLM(CausalLM[MistralConfig]):
    pass


@register("model")
class MixtralForCausalLM(CausalLM[MixtralConfig]):
    weight_table_class = MixtralWeights
