"""Model families. Each has a config and a model class, and a table of its weights' names elsewhere."""

from mindtrain.models import mllama
from mindtrain.models.bloom import BloomConfig, BloomForCausalLM, BloomRewardModel
from mindtrain.models.deepseek_v3 import DeepseekV3Config, DeepseekV3ForCausalLM
from mindtrain.models.glm import (
    Glm4Config,
    Glm4ForCausalLM,
    Glm4MoeConfig,
    Glm4MoeForCausalLM,
    GlmConfig,
    GlmForCausalLM,
)
from mindtrain.models.llama import LlamaConfig, LlamaForCausalLM, LlamaRewardModel
from mindtrain.models.mistral import MistralConfig, MistralForCausalLM, MixtralConfig, MixtralForCausalLM
from mindtrain.models.pangu import PANGUALPHAConfig, PanguAlphaForCausalLM, set_parse
from mindtrain.models.qwen2 import Qwen2Config, Qwen2ForCausalLM, Qwen2MoeConfig, Qwen2MoeForCausalLM
from mindtrain.models.qwen3 import Qwen3Config, Qwen3ForCausalLM, Qwen3RewardModel
from mindtrain.models.qwen3_moe import Qwen3MoeConfig, Qwen3MoeForCausalLM

__all__ = [
    "BloomConfig",
    "BloomForCausalLM",
    "BloomRewardModel",
    "DeepseekV3Config",
    "DeepseekV3ForCausalLM",
    "Glm4Config",
    "Glm4ForCausalLM",
    "Glm4MoeConfig",
    "Glm4MoeForCausalLM",
    "GlmConfig",
    "GlmForCausalLM",
    "LlamaConfig",
    "LlamaForCausalLM",
    "LlamaRewardModel",
    "MistralConfig",
    "MistralForCausalLM",
    "MixtralConfig",
    "MixtralForCausalLM",
    "PANGUALPHAConfig",
    "PanguAlphaForCausalLM",
    "Qwen2Config",
    "Qwen2ForCausalLM",
    "Qwen2MoeConfig",
    "Qwen2MoeForCausalLM",
    "Qwen3Config",
    "Qwen3ForCausalLM",
    "Qwen3MoeConfig",
    "Qwen3MoeForCausalLM",
    "Qwen3RewardModel",
    "mllama",
    "set_parse",
]
