"""Llama is the shared decoder as it stands."""

from typing import Any, ClassVar

from mindtrain.models.decoder.config import DecoderConfig
from mindtrain.models.decoder.model import CausalLM
from mindtrain.registry import register


@register("config", "LlamaConfig", "llama")
class LlamaConfig(DecoderConfig):
    architecture: ClassVar[str] = "LlamaForCausalLM"
    other_architectures: ClassVar[tuple[str, ...]] = ("LlamaRewardModel",)
    hugging_face_type: ClassVar[str] = "llama"
    same_maths_as: ClassVar[tuple[str, ...]] = ("mistral",)
    transformers_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mistral": {"num_key_value_heads": 8, "use_sliding_window": True, "sliding_window": 4096}
    }

    @classmethod
    def keys_that_transformers_ignores(cls, published: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
        of_mistral = {"use_sliding_window": (True,)} if published.get("model_type") == "mistral" else {}
        return super().keys_that_transformers_ignores(published) | of_mistral


@register("model")
class LlamaForCausalLM(CausalLM[LlamaConfig]):
    pass


@register("model")
class LlamaRewardModel(LlamaForCausalLM):
    fixed_task = "reward"
