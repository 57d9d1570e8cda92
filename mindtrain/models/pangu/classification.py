"""MindFormers' name for PanGu-alpha when it classifies texts by their prompts. The weights are the same."""

from mindtrain.models.pangu.model import PanguAlphaForCausalLM
from mindtrain.registry import register


@register("model")
class PanguAlphaPromptTextClassificationModel(PanguAlphaForCausalLM):
    fixed_task = "prompt_classification"
