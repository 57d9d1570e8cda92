"""The `eval_samples` section: what the model is asked at each evaluation."""

from mindtrain.config.schema import Section


class Samples(Section):
    prompts: list[str] = []
    """The prompts to answer."""
