from mindtrain.models.pangu.classification import PanguAlphaPromptTextClassificationModel
from mindtrain.models.pangu.config import PANGUALPHAConfig
from mindtrain.models.pangu.model import PanguAlphaForCausalLM
from mindtrain.models.pangu.presets import set_parse

__all__ = ["PANGUALPHAConfig", "PanguAlphaForCausalLM", "PanguAlphaPromptTextClassificationModel", "set_parse"]
