"""MindFormers' keys for tokenizers, processors and metrics."""

from mindtrain.config.upstream.pending import Pending, when_set

_TENSORS = "Prompts always reach the model as MindSpore tensors."
_PADDING = "It only says how prompts are padded. Here they are padded as they are batched, and never cut."
_UNREAD = "MindFormers never reads it either."

WITHOUT_EFFECT = {
    "TextProcessor.return_tensors": _TENSORS,
    "BaseXModalToTextProcessor.return_tensors": _TENSORS,
    "TextProcessor.max_length": _PADDING,
    "TextProcessor.padding": _PADDING,
    "BaseXModalToTextProcessor.max_length": _PADDING,
    "BaseXModalToTextProcessor.padding": _PADDING,
    "MllamaProcessor.context_length": _PADDING,
    "MllamaProcessor.pad_token_id": _PADDING,
    "MllamaProcessor.add_special_tokens": "A conversation always has one begin-of-text token.",
    "MllamaProcessor.ignore_token_id": "Labels go straight to the model, so their marker is never seen.",
    "MllamaProcessor.image_token_id": "The image token comes from the tokenizer.",
    "MllamaProcessor.output_columns": "The dataset class decides which columns the model gets.",
    "MllamaProcessor.signal_type": _UNREAD,
    "ChatGLM4Tokenizer.encode_special_tokens": _UNREAD,
    "ChatGLM4Tokenizer.end_token": _UNREAD,
    "ChatGLM4Tokenizer.gmask_token": _UNREAD,
}

PENDING: dict[str, Pending] = {
    "LlamaTokenizer.sp_model_kwargs": when_set("passing options to SentencePiece, such as subword sampling"),
}
