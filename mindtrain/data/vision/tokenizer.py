"""Llama 3.2 Vision's tokenizer, from a Hugging Face folder or from Meta's tiktoken file."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from mindtrain import registry
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.classes import AutoTokenizer
from mindtrain.data.tokenizers.keys import nearest_marker
from mindtrain.data.vision.annotations import IMAGE
from mindtrain.errors import InputError, MissingInput

BEGIN, HEADER_OPENS, HEADER_CLOSES = "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"
END_OF_TURN, PAD = "<|eot_id|>", "<|finetune_right_pad_id|>"
SPECIAL_TOKENS = (
    BEGIN, "<|end_of_text|>", "<|reserved_special_token_0|>", "<|reserved_special_token_1|>", PAD, "<|step_id|>",
    HEADER_OPENS, HEADER_CLOSES, "<|eom_id|>", END_OF_TURN, "<|python_tag|>",
    *(f"<|reserved_special_token_{number}|>" for number in range(2, 247)), IMAGE,
)  # fmt: skip
"""Numbered on from the file's last rank."""
_RANK_LINE = re.compile(rb"((?:[A-Za-z\d+/]{4})*(?:[A-Za-z\d+/]{2}==|[A-Za-z\d+/]{3}=)?) (\d{1,9})\s*")
_LINE_BYTES = 4096
_CACHE_VARIABLE = "TIKTOKEN_CACHE_DIR"


@registry.register("tokenizer")
class MllamaTokenizer:
    """With no `vocab_file`, it is the tokenizer of `pretrained_model_dir`."""

    def __init__(
        self, source: DataSource, vocab_file: str = "", pad_token: str | None = None, add_bos_token: bool = True
    ) -> None:
        self.source, self.vocab_file = source, vocab_file
        self.pad_token, self.adds_bos = pad_token, add_bos_token

    def load(self) -> Any:
        key, path = f"{self.source.key}.tokenizer", Path(self.vocab_file).expanduser()
        if not self.vocab_file and not self.source.pretrained_model_dir:
            raise MissingInput(f"{key}.vocab_file: name a tokenizer.model file, or a Hugging Face folder.")
        if self.vocab_file and not path.exists():
            raise MissingInput(f"{key}.vocab_file: there is no file or folder '{self.vocab_file}'.")
        if path.is_file() and path.name != "tokenizer.json":
            _check_tiktoken_file(path, f"{key}.vocab_file")
            tokenizer = _from_tiktoken_file(path, self.adds_bos)
        else:
            folder = str(path.parent if path.is_file() else path) if self.vocab_file else ""
            try:
                tokenizer = AutoTokenizer(self.source, folder).load()
            except InputError as error:
                named = f"{key}.vocab_file:" if folder else "pretrained_model_dir:"
                raise type(error)(str(error).replace("pretrained_model_dir:", named, 1)) from None
        if self.pad_token:
            if self.pad_token not in tokenizer.get_vocab():
                advice = nearest_marker(self.pad_token, tokenizer.get_vocab())
                raise InputError(f"{key}.pad_token: the tokenizer has no token '{self.pad_token}'. {advice}".strip())
            tokenizer.pad_token = self.pad_token
        return tokenizer


def _check_tiktoken_file(path: Path, key: str) -> None:
    """tiktoken names no bad line, and accepts a file that was cut short."""
    ranks = {}
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LINE_BYTES), b""), 1):
                if (found := _RANK_LINE.fullmatch(line)) and found[1]:
                    ranks[base64.b64decode(found[1])] = int(found[2])
                elif line.strip(b"\r\n"):
                    raise InputError(f"{key}: {path}, line {number}: a tiktoken file has a base64 token and a rank.")
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(f"{key}: {path} is incomplete: it needs all 256 bytes, and each rank from 0 once.")


def _from_tiktoken_file(path: Path, adds_bos: bool) -> Any:
    """Convert the file, so that checkpoints and exports carry a tokenizer that transformers reads."""
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # Unless its cache is off, tiktoken keeps a copy of the file under its path, and never notices a change to it.
    users_cache, os.environ[_CACHE_VARIABLE] = os.environ.get(_CACHE_VARIABLE), ""
    try:
        backend = TikTokenConverter(str(path), additional_special_tokens=SPECIAL_TOKENS).converted()
    finally:
        del os.environ[_CACHE_VARIABLE]
        if users_cache is not None:
            os.environ[_CACHE_VARIABLE] = users_cache
    with_bos = tokenizers.processors.TemplateProcessing(
        single=f"{BEGIN} $A", special_tokens=[(BEGIN, backend.token_to_id(BEGIN))]
    )
    backend.post_processor = with_bos if adds_bos else None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BEGIN,
        eos_token=END_OF_TURN,
        pad_token=PAD,
        model_input_names=["input_ids", "attention_mask"],
    )
