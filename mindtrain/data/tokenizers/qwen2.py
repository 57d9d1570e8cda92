"""The tokenizer of Qwen2 and its successors, from vocab.json and merges.txt. Those files name no special token."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from mindtrain.data.tokenizers.family import WHOLE_FILE, FamilyTokenizer, settings_in
from mindtrain.data.tokenizers.folders import SETTINGS_FILE
from mindtrain.errors import InputError, MissingInput
from mindtrain.registry import register

_END = "<|endoftext|>"
_SPECIAL_TOKENS = (
    _END, "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>",
    "<|quad_start|>", "<|quad_end|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>",
    "<|video_pad|>",
)  # fmt: skip
_TAGS = (
    "<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>",
    "<|file_sep|>", "<tool_response>", "</tool_response>", "<think>", "</think>",
)  # fmt: skip
"""These follow the special tokens. Each is one token too, but it stays in a decoded answer."""
_ADDED_BY_VERSION = {2: 3, 2.5: 22, 3: 26}


@register("tokenizer", "Qwen2Tokenizer", "Qwen2TokenizerFast")
class Qwen2Tokenizer(FamilyTokenizer):
    """Reads `vocab.json` and `merges.txt`, and adds the special tokens.

    Args:
        merges_file: The file of BPE merges. Unset, it is the `merges.txt` beside `vocab_file`.
        version: 2, 2.5 or 3: the Qwen whose special tokens are added. Unset, they are those of a
            `tokenizer_config.json` beside the files, or else those of 2.5.
    """

    file_name = "vocab.json"
    usual_tokens = {"eos_token": _END, "pad_token": _END}

    def __init__(self, *arguments: Any, merges_file: str = "", version: float | None = None, **shared: Any) -> None:
        super().__init__(*arguments, **shared)
        if version not in (None, *_ADDED_BY_VERSION):
            raise InputError(f"tokenizer.version: should be 2, 2.5 or 3, not {version}.")
        if merges_file and not self.file:
            raise InputError("tokenizer.vocab_file: merges_file is named, so name the vocab.json that goes with it.")
        self.merges_file, self.version = merges_file, version
        self.conversion_keys = {"version": version}

    def names_whole_file(self, path: Path) -> bool:
        return self.is_whole_file or path.name == WHOLE_FILE

    def read_vocabulary(self, path: Path) -> tokenizers.Tokenizer:
        from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

        merges = Path(self.merges_file).expanduser() if self.merges_file else path.with_name("merges.txt")
        if not merges.is_file():
            raise MissingInput(f"tokenizer.merges_file: there is no file '{merges}'.")
        try:
            backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(path), str(merges)))
        except Exception as error:
            raise InputError(f"{self.file_key}: {path} and {merges} are not a BPE vocabulary: {error}") from None
        if not set(pre_tokenizers.ByteLevel.alphabet()) <= backend.get_vocab().keys():
            raise InputError(f"{self.file_key}: {path} is incomplete: it needs a token for each of the 256 bytes.")
        backend.normalizer = tokenizers.normalizers.NFC()
        words = pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZE_REGEX), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.Sequence([words, as_bytes]),
            tokenizers.decoders.ByteLevel(),
        )
        if self.version or not _add_listed_tokens(backend, path.parent):
            names = (*_SPECIAL_TOKENS, *_TAGS)[: _ADDED_BY_VERSION[self.version or 2.5]]
            backend.add_tokens([AddedToken(name, special=name not in _TAGS, normalized=False) for name in names])
        return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, folder: Path) -> bool:
    """Add the tokens that the folder's settings list, and return whether there are any."""
    listed = settings_in(folder).get("added_tokens_decoder") or {}
    try:
        by_id = {int(index): AddedToken(**token) for index, token in listed.items()}
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"tokenizer: {folder / SETTINGS_FILE} has a damaged added_tokens_decoder.") from None
    backend.add_tokens([by_id[index] for index in sorted(by_id)])
    if any(backend.token_to_id(token.content) != index for index, token in by_id.items()):
        raise InputError(
            f"tokenizer.version: the tokens in {folder / SETTINGS_FILE} do not follow on from vocab_file. "
            "Give this key, so that those settings are not read."
        )
    return bool(by_id)
