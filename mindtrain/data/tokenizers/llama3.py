"""Llama 3's tokenizer, from Meta's tiktoken file. The file is the same in every version, and names no special token."""

from pathlib import Path
from typing import Annotated, Any, Literal

import tokenizers
from pydantic import Field

from mindtrain.config.schema import Integer
from mindtrain.data.tokenizers.family import FamilyTokenizer
from mindtrain.data.tokenizers.tiktoken_files import read_tiktoken_file
from mindtrain.errors import InputError
from mindtrain.registry import register

BEGIN, END, END_OF_TURN = "<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"
HEADER_OPENS, HEADER_CLOSES, PAD = "<|start_header_id|>", "<|end_header_id|>", "<|finetune_right_pad_id|>"
NAMED_IN_3 = {0: BEGIN, 1: END, 6: HEADER_OPENS, 7: HEADER_CLOSES, 9: END_OF_TURN}
"""The special tokens that have a meaning, by their place after the file's last rank."""
NAMED_IN_3_1 = NAMED_IN_3 | {4: PAD, 8: "<|eom_id|>", 10: "<|python_tag|>"}
SpecialCount = Annotated[Integer, Field(ge=11, le=65536)]


def with_reserved(named: dict[int, str], count: int) -> list[str]:
    """Return `count` special tokens. Those with no name are numbered in order."""
    reserved = (f"<|reserved_special_token_{number}|>" for number in range(count))
    return [named.get(place) or next(reserved) for place in range(count)]


@register("tokenizer")
class Llama3Tokenizer(FamilyTokenizer):
    """Reads Meta's `tokenizer.model`, and adds the special tokens after its last rank.

    Args:
        version: 3 or 3.1, which names three more special tokens and also serves later releases. Unset, it is 3.
        special_tokens: The whole list of special tokens, in the order of their ids, in place of that of `version`.
        num_reserved_special_tokens: How many special tokens follow the vocabulary, named and reserved together.
        num_reserved_start_pos: MindFormers' key for where the reserved tokens start. Only its usual value is accepted.
        special_tokens_used_num: MindFormers' count of the named special tokens. Only its usual value is accepted.
    """

    file_name = "tokenizer.model"
    usual_tokens = {"bos_token": BEGIN, "eos_token": END, "pad_token": "<|reserved_special_token_0|>"}
    adds_bos = True

    def __init__(
        self,
        *arguments: Any,
        version: float | None = None,
        special_tokens: list[str] | None = None,
        num_reserved_special_tokens: SpecialCount = 256,
        num_reserved_start_pos: Literal[5] = 5,
        special_tokens_used_num: Literal[5] = 5,
        **shared: Any,
    ) -> None:
        super().__init__(*arguments, **shared)
        if version not in (None, 3, 3.1):
            raise InputError(f"tokenizer.version: should be 3 or 3.1, not {version}. Later versions use that of 3.1.")
        if special_tokens and len(set(special_tokens)) < len(special_tokens):
            raise InputError("tokenizer.special_tokens: a token is listed twice.")
        named = NAMED_IN_3_1 if version == 3.1 else NAMED_IN_3
        self.added_tokens = special_tokens or with_reserved(named, num_reserved_special_tokens)
        self.conversion_keys = {
            "version": version,
            "special_tokens": special_tokens,
            "num_reserved_special_tokens": None if num_reserved_special_tokens == 256 else num_reserved_special_tokens,
        }

    def read_vocabulary(self, path: Path) -> tokenizers.Tokenizer:
        return read_tiktoken_file(path, self.added_tokens, self.file_key)
