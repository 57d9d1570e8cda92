"""GLM-4's tokenizer, from its tiktoken file. Every text starts with the two tokens `[gMASK]<sop>`."""

from pathlib import Path
from typing import Any

import tokenizers

from mindtrain.data.tokenizers.family import WHOLE_FILE, FamilyTokenizer, settings_in, surround, wrapped
from mindtrain.data.tokenizers.tiktoken_files import read_tiktoken_file
from mindtrain.errors import InputError
from mindtrain.registry import register

_END, _START = "<|endoftext|>", ("[gMASK]", "<sop>")
_SPECIAL_TOKENS = (
    _END, "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", "<|system|>", "<|user|>", "<|assistant|>",
    "<|observation|>", "<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>",
)  # fmt: skip
"""Numbered on from the file's last rank."""


@register("tokenizer")
class ChatGLM4Tokenizer(FamilyTokenizer):
    """Reads GLM-4's `tokenizer.model`.

    Args:
        mask_token: The mask token of the saved tokenizer. It must be in the vocabulary.
    """

    file_name = "tokenizer.model"
    usual_tokens = {"eos_token": _END, "pad_token": _END}
    placeholders = {"unk_token": "<unk>", "pad_token": "<pad>"}

    def __init__(self, *arguments: Any, mask_token: str | None = None, **shared: Any) -> None:
        super().__init__(*arguments, **shared)
        if self.add_bos_token is not None:
            raise InputError(f"tokenizer.add_bos_token: every text starts with {''.join(_START)}. Remove the key.")
        self.changes |= {"mask_token": mask_token} if mask_token else {}

    def read_vocabulary(self, path: Path) -> tokenizers.Tokenizer:
        return _read(path, self.file_key)

    @staticmethod
    def is_saved_in(folder: Path) -> bool:
        """The first GLM-4 folders name a class in their own code. They are read here, so that it need not be run."""
        has_only_ranks = (folder / ChatGLM4Tokenizer.file_name).is_file() and not (folder / WHOLE_FILE).exists()
        return has_only_ranks and settings_in(folder).get("tokenizer_class") == "ChatGLM4Tokenizer"

    @staticmethod
    def from_saved(folder: Path, arguments: dict[str, str]) -> Any:
        settings, family = settings_in(folder) | arguments, ChatGLM4Tokenizer
        backend = _read(folder / family.file_name, "its vocabulary")
        for index, token in settings_in(folder).get("added_tokens_decoder", {}).items():
            if backend.token_to_id(token["content"]) != int(index):
                raise InputError(f"its token {index} is {token['content']}, unlike GLM-4's.")
        named = {role: token for role, token in settings.items() if role.endswith("_token") and isinstance(token, str)}
        tokenizer = wrapped(backend, family.usual_tokens | named)
        tokenizer.chat_template = settings.get("chat_template")
        return tokenizer


def _read(path: Path, key: str) -> tokenizers.Tokenizer:
    backend = read_tiktoken_file(path, _SPECIAL_TOKENS, key)
    surround(backend, _START)
    return backend
