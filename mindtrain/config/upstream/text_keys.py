"""MindFormers' keys for tokenizers, processors and metrics."""

from mindtrain.config.upstream.pending import Pending

WITHOUT_EFFECT = {
    "TextProcessor.return_tensors": "Prompts always reach the model as MindSpore tensors.",
    "MllamaProcessor.add_special_tokens": "A conversation always has one begin-of-text token.",
    "MllamaProcessor.ignore_token_id": "Labels go straight to the model, so their marker is never seen.",
    "MllamaProcessor.output_columns": "The dataset class decides which columns the model gets.",
}

PENDING: dict[str, Pending] = {}
