"""The `eval_samples` section: what the model is asked at each evaluation."""

from mindtrain.config.schema import Count, Index, Section, Texts

KEY = "eval_samples"


class Samples(Section):
    prompts: Texts = []
    """Prompts to answer at each evaluation, or files of them, as in `predict_data`."""
    count: Index = 0
    """Also answers this many of the evaluation data's own questions, from its start."""
    max_new_tokens: Count = 128
    """The most tokens in a sample's answer."""

    @property
    def are_asked_for(self) -> bool:
        return bool(self.prompts or self.count)
