"""Llama 3.2 Vision's tokenizer, from a Hugging Face folder or from Meta's tiktoken file."""

from pathlib import Path
from typing import Any, Literal

import tokenizers

from mindtrain import registry
from mindtrain.data.tokenizers.family import FamilyTokenizer
from mindtrain.data.tokenizers.llama3 import BEGIN, END_OF_TURN, NAMED_IN_3_1, PAD, with_reserved
from mindtrain.data.tokenizers.tiktoken_files import read_tiktoken_file
from mindtrain.data.vision.annotations import IMAGE

SPECIAL_TOKENS = (*with_reserved(NAMED_IN_3_1 | {5: "<|step_id|>"}, 256), IMAGE)
"""Numbered on from the file's last rank."""


@registry.register("tokenizer")
class MllamaTokenizer(FamilyTokenizer):
    """The keys that count reserved tokens are fixed, because any other value would move the image token.

    Args:
        num_reserved_special_tokens: How many special tokens come before the image token.
        num_reserved_start_pos: MindFormers' key for where the reserved tokens start. Only its usual value is accepted.
        special_tokens_used_num: MindFormers' count of the named special tokens. Only its usual value is accepted.
    """

    file_name = "tokenizer.model"
    usual_tokens = {"bos_token": BEGIN, "eos_token": END_OF_TURN, "pad_token": PAD}
    adds_bos = True

    def __init__(
        self,
        *arguments: Any,
        num_reserved_special_tokens: Literal[256] = 256,
        num_reserved_start_pos: Literal[2] = 2,
        special_tokens_used_num: Literal[9] = 9,
        **shared: Any,
    ) -> None:
        super().__init__(*arguments, **shared)

    def read_vocabulary(self, path: Path) -> tokenizers.Tokenizer:
        return read_tiktoken_file(path, SPECIAL_TOKENS, self.file_key)
