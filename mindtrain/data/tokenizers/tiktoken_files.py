"""Reading a tiktoken file, which has a token in base64 and its rank on each line. Llama 3 and GLM-4 come with one."""

import base64
import os
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from mindtrain.errors import InputError

_RANK_LINE = re.compile(rb"((?:[A-Za-z\d+/]{4})*(?:[A-Za-z\d+/]{2}==|[A-Za-z\d+/]{3}=)?) (\d{1,9})\s*")
_LINE_BYTES = 4096
_CACHE_VARIABLE = "TIKTOKEN_CACHE_DIR"


def read_tiktoken_file(path: Path, special_tokens: Sequence[str], key: str) -> tokenizers.Tokenizer:
    """The special tokens are numbered on from the last rank. Both families split words by the converter's default."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    _check(path, key)
    # Unless its cache is off, tiktoken keeps a copy of the file under its path, and never notices a change to it.
    users_cache, os.environ[_CACHE_VARIABLE] = os.environ.get(_CACHE_VARIABLE), ""
    try:
        return TikTokenConverter(str(path), additional_special_tokens=special_tokens).converted()
    finally:
        del os.environ[_CACHE_VARIABLE]
        if users_cache is not None:
            os.environ[_CACHE_VARIABLE] = users_cache


def _check(path: Path, key: str) -> None:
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
