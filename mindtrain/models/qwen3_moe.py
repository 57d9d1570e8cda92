"""Qwen3-MoE is Qwen3 with a mixture of experts for some or all of its MLPs."""

from typing import ClassVar

from mindtrain.models.decoder.model import CausalLM
from mindtrain.models.decoder.moe_config import MoeConfig
from mindtrain.models.qwen3 import Qwen3Config
from mindtrain.registry import register


@register("config", "Qwen3MoeConfig", "qwen3_moe")
class Qwen3MoeConfig(MoeConfig, Qwen3Config):
    architecture: ClassVar[str] = "Qwen3MoeForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ()
    hugging_face_type: ClassVar[str] = "qwen3_moe"
    transformers_keys: ClassVar[tuple[str, ...]] = (
        *MoeConfig.transformers_keys,
        "use_sliding_window",
        "sliding_window",
    )

    use_qk_norm: bool = True


@register("model")
class Qwen3MoeForCausalLM(CausalLM[Qwen3MoeConfig]):
    pass
