"""Encoding texts, and converting spans of characters to spans of tokens. A token that overlaps a span belongs to it."""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from mindtrain.data.templates.base import Span


class Encoded(NamedTuple):
    ids: list[int]
    spans: Sequence[Span] = ()


class SpanEncoder:
    """Tracking offsets takes a fifth of a tokenizer's time, so a byte-level one's are computed from token sizes."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def encode(self, texts: list[str], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        """Return each text's ids, and its spans of characters as spans of those."""
        if any(spans) and self._bytes_of_token is None:
            encodings = self._backend.encode_batch(texts, add_special_tokens=False)
            return list(map(_by_offsets, texts, spans, encodings))
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._by_sizes(text, own, encoding.ids) for text, own, encoding in zip(texts, spans, encodings)]

    @functools.cached_property
    def _bytes_of_token(self) -> list[int] | None:
        """The size of each token in bytes.

        It is None unless the tokenizer is byte-level, and adds nothing to a text.
        """
        backend = self._backend
        is_byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        if not is_byte_level or not isinstance(backend.normalizer, tokenizers.normalizers.NFC | None):
            return None
        if backend.encode("a", add_special_tokens=False).tokens != ["a"]:
            return None
        # Such a vocabulary writes each byte as one character, but an added token is plain text.
        sizes = {index: len(token) for token, index in backend.get_vocab(with_added_tokens=False).items()}
        sizes |= {index: len(token.content.encode()) for index, token in backend.get_added_tokens_decoder().items()}
        return [sizes.get(index, 0) for index in range(max(sizes) + 1)]

    def _by_sizes(self, text: str, spans: Sequence[Span], ids: list[int]) -> Encoded:
        if not spans or (sizes := self._bytes_of_token) is None:
            return Encoded(ids)
        ends = list(itertools.accumulate(map(sizes.__getitem__, ids)))
        # A normaliser may change the text, an added token may swallow spaces, and a vocabulary may lack a byte.
        if ends[-1:] != [len(text.encode())] or not unicodedata.is_normalized("NFC", text):
            return _by_offsets(text, spans, self._backend.encode(text, add_special_tokens=False))
        found = []
        for first, stop in spans:
            start = bisect.bisect_right(ends, len(text[:first].encode()))
            last = bisect.bisect_left(ends, len(text[:stop].encode()), start)
            found.append((start, last + 1) if first < stop else (0, 0))
        return Encoded(ids, found)


def _by_offsets(text: str, spans: Sequence[Span], encoding: tokenizers.Encoding) -> Encoded:
    return Encoded(encoding.ids, [_in_tokens(span, encoding, len(text)) for span in spans])


def _in_tokens(span: Span, encoding: tokenizers.Encoding, characters: int) -> Span:
    first, stop = span
    if first >= characters:
        return len(encoding), len(encoding) + 1
    start, last = encoding.char_to_token(first), encoding.char_to_token(stop - 1)
    if start is not None and last is not None:
        # Several tokens may share the last character's bytes.
        while last + 1 < len(encoding) and encoding.token_to_chars(last + 1)[0] < stop:
            last += 1
        return start, last + 1
    inside = [index for index, (begin, end) in enumerate(encoding.offsets) if end > first and begin < stop]
    return (inside[0], inside[-1] + 1) if inside else (0, 0)
