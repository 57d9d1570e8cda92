"""Bloom's tokenizer, under the keys that MindFormers' recipes give it."""

from pathlib import Path
from typing import Any

from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.classes import AutoTokenizer
from mindtrain.data.tokenizers.keys import require_tokens
from mindtrain.errors import InputError, MissingInput
from mindtrain.registry import register

_BLOOM_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


@register("tokenizer")
class BloomTokenizer(AutoTokenizer):
    """Loads `vocab_file`, which is Bloom's tokenizer.json, or else the tokenizer in the pretrained folder."""

    def __init__(
        self,
        vocab_file: str = "",
        unk_token: str | None = None,
        bos_token: str | None = None,
        pad_token: str | None = None,
        *,
        source: DataSource,
        **shared: Any,
    ) -> None:
        super().__init__(source, **shared)
        self.vocab_file = vocab_file
        named = {"unk_token": unk_token, "bos_token": bos_token, "pad_token": pad_token}
        self.changes |= {role: token for role, token in named.items() if token}

    def load(self) -> Any:
        path = Path(self.vocab_file).expanduser()
        if not self.vocab_file:
            if not self.name:
                raise MissingInput(
                    "tokenizer.vocab_file: name Bloom's tokenizer.json, or a pretrained_model_dir that has it."
                )
            return super().load()
        if not path.is_file():
            raise MissingInput(f"tokenizer.vocab_file: there is no file '{path}'.")

        import tokenizers
        import transformers

        arguments = self.arguments()
        try:
            vocabulary = tokenizers.Tokenizer.from_file(str(path)).get_vocab()
            usual = {role: token if token in vocabulary else None for role, token in _BLOOM_TOKENS.items()}
            tokenizer = transformers.BloomTokenizerFast(tokenizer_file=str(path), **usual | arguments)
        except Exception as error:
            raise InputError(f"tokenizer.vocab_file: {path} is not a tokenizer.json: {error}") from None
        require_tokens(self.special_tokens, vocabulary)
        return tokenizer
