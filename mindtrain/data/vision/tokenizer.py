"""Llama 3.2 Vision's tokenizer, from a Hugging Face folder or from Meta's tiktoken file."""

import base64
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
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_RANK_LINE = re.compile(rb"((?:[A-Za-z\d+/]{4})*(?:[A-Za-z\d+/]{2}==|[A-Za-z\d+/]{3}=)?) (\d{1,9})\s*")
_LINE_BYTES = 4096
# Byte-level vocabularies spell each byte that has no visible character as one from U+0100 on.
_STAND_INS = {byte: 256 + place for place, byte in enumerate([*range(33), *range(127, 161), 173])}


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
            tokenizer = _from_ranks(_read_ranks(path, f"{key}.vocab_file"), self.adds_bos)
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


def _read_ranks(path: Path, key: str) -> dict[bytes, int]:
    ranks = {}
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LINE_BYTES), b""), 1):
                if found := _RANK_LINE.fullmatch(line):
                    ranks[base64.b64decode(found[1])] = int(found[2])
                elif line.strip():
                    raise InputError(f"{key}: {path}, line {number}: a tiktoken file has a base64 token and a rank.")
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(f"{key}: {path} is incomplete: it needs all 256 bytes, and each rank from 0 once.")
    return ranks


def _from_ranks(ranks: dict[bytes, int], adds_bos: bool) -> Any:
    """Restate the ranks as merges, so that checkpoints and exports carry a tokenizer that transformers reads."""
    import tokenizers
    import transformers
    from tokenizers import pre_tokenizers

    vocabulary = {token.decode("latin-1").translate(_STAND_INS): rank for token, rank in ranks.items()}
    ways_to_make = sorted(
        (rank, vocabulary[left], vocabulary[right], left, right)
        for token, rank in vocabulary.items()
        for cut in range(1, len(token))
        if (left := token[:cut]) in vocabulary and (right := token[cut:]) in vocabulary
    )
    merges = [way[-2:] for way in ways_to_make]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{BEGIN} $A", special_tokens=[(BEGIN, len(ranks))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BEGIN,
        eos_token=END_OF_TURN,
        pad_token=PAD,
        model_input_names=["input_ids", "attention_mask"],
    )
