"""Bloom's tokenizer, under the keys that MindFormers' recipes give it."""

from pathlib import Path
from typing import Any, Literal

from mindtrain.data.tokenizers.family import WHOLE_FILE, FamilyTokenizer
from mindtrain.registry import register


@register("tokenizer", "BloomTokenizer", "BloomTokenizerFast")
class BloomTokenizer(FamilyTokenizer):
    """Its `vocab_file` is a tokenizer.json, whatever that file is called.

    Args:
        add_prefix_space: No space is ever put before a text.
    """

    file_name = WHOLE_FILE
    usual_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}

    def __init__(self, *arguments: Any, add_prefix_space: Literal[False] = False, **shared: Any) -> None:
        super().__init__(*arguments, **shared)

    def names_whole_file(self, path: Path) -> bool:
        return True
