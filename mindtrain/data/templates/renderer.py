"""Turning conversations into tokens.

Fine-tuning, preference pairs, vision data and prediction all use this renderer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.fields import BadRecord, text_of
from mindtrain.data.long_texts import SHORT_CHARACTERS, enough_of_text
from mindtrain.data.templates.base import Piece, Span, Template, Written
from mindtrain.data.templates.special_tokens import BREAK, KEY, SpecialTokenGuard
from mindtrain.data.templates.token_spans import Encoded, SpanEncoder
from mindtrain.errors import InputError


class Rendered(NamedTuple):
    ids: list[int]
    taught: list[Span]
    """The supervised spans of `ids`.

    If a long text was only partly tokenised, a span may reach past the end of `ids`.
    """
    length: int
    """The number of tokens in the whole conversation. It is an estimate if a text was only partly tokenised."""


class Renderer:
    """`most_tokens` is how many tokens the caller can use. A very long text is tokenised only a little beyond that."""

    def __init__(self, template: Template, special_tokens_in_text: str, most_tokens: int | None) -> None:
        self.template, self.tokenizer, self.most_tokens = template, template.tokenizer, most_tokens
        self._guard = SpecialTokenGuard(
            self.tokenizer, special_tokens_in_text, template.end_tokens, template.own_tokens
        )
        backend = _backend_of(self.tokenizer, spells_out=special_tokens_in_text == "text")
        self._encoder = SpanEncoder(backend) if backend else None

    def render(self, conversation: Conversation, prompts: bool = False) -> Rendered:
        return self.tokenise([self.write(conversation, prompts)])[0]

    def write(self, conversation: Conversation, prompts: bool = False) -> Written:
        try:
            written = self.template.write(self._guard.applied_to(conversation), prompts)
        except RecursionError:
            raise BadRecord("it is nested too deeply") from None
        for piece in written.pieces:
            if isinstance(piece.content, str):
                text_of(piece.content, "tools")  # The reader has already checked every text but the tools'.
        return written

    def write_plain(self, conversations: Sequence[Conversation]) -> list[Written | None]:
        """Write many at once, which is quicker. Each one that gets None needs `write`."""
        plain = {index: each for index, each in enumerate(conversations) if self._guard.is_plain(each)}
        written = dict(zip(plain, self.template.write_plain(list(plain.values())))) if plain else {}
        return list(map(written.get, range(len(conversations))))

    def tokenise(self, batch: Sequence[Written], finds_taught: bool = True) -> list[Rendered]:
        """Tokenise a batch, which is much faster than tokenising each conversation alone."""
        kept = [self._within_reach(written.pieces) for written in batch]
        pieces = [piece for own in kept for piece in own if isinstance(piece.content, str)]
        spans = [piece.taught if finds_taught and isinstance(piece.taught, list) else () for piece in pieces]
        encodings = iter(self._encode([piece.content for piece in pieces], spans))
        results = []
        for written, own in zip(batch, kept):
            ids: list[int] = []
            taught: list[Span] = []
            for content, marks in own:
                start = len(ids)
                if isinstance(content, int):
                    ids.append(content)
                else:
                    ids += (encoding := next(encodings)).ids
                    taught += [(start + first, start + stop) for first, stop in encoding.spans]
                if marks is True:
                    taught.append((start, len(ids)))
            length = len(ids)
            if own is not written.pieces:
                length = length * _characters(written.pieces) // _characters(own)
                taught += [(len(ids), length + 1)] * any(piece.taught for piece in written.pieces[len(own) :])
            results.append(Rendered(ids, taught, length))
        return results

    def _within_reach(self, pieces: list[Piece]) -> list[Piece]:
        if self.most_tokens is None or _characters(pieces) <= SHORT_CHARACTERS:
            return pieces
        kept, tokens = [], 0
        for piece in pieces:
            text = piece.content if isinstance(piece.content, int) else self._enough(piece.content)
            kept.append(piece._replace(content=text))
            tokens += 1 if isinstance(text, int) else self._count(text)
            if tokens > self.most_tokens + 1:
                break
        return pieces if kept == pieces else kept

    def _enough(self, text: str) -> str:
        return enough_of_text(text, self._count, self.most_tokens)

    def _count(self, text: str) -> int:
        return len(self._encode([text], [()])[0].ids)

    def _encode(self, texts: list[Any], spans: Sequence[Sequence[Span]]) -> list[Encoded]:
        if self._encoder:
            return self._encoder.encode(texts, spans)
        if any(spans):
            raise InputError(
                f"{self.template.key}: the {self.template.name} template needs a tokenizer with a tokenizer.json, "
                "which tracks where each token comes from."
            )
        return list(map(self._encode_slowly, texts))

    def _encode_slowly(self, text: str) -> Encoded:
        options = {"split_special_tokens": True} if BREAK in text else {}
        encoded = self.tokenizer(text.replace(BREAK, ""), add_special_tokens=False, verbose=False, **options)
        return Encoded(encoded.input_ids)


def _characters(pieces: list[Piece]) -> int:
    return sum([1 if isinstance(piece.content, int) else len(piece.content) for piece in pieces])


def _backend_of(tokenizer: Any, spells_out: bool) -> tokenizers.Tokenizer | None:
    """Return the Rust tokenizer inside a fast one.

    It is called directly, because transformers' wrapper would double the time.
    """
    if not getattr(tokenizer, "is_fast", False):
        return None
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if not spells_out:
        return backend
    if late := [
        token.content for token in tokenizer.added_tokens_decoder.values() if token.special and token.normalized
    ]:
        raise InputError(f"{KEY}: this tokenizer cannot read {late[0]} as plain text. Take it out of the data.")
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    steps = [tokenizers.normalizers.Replace(BREAK, ""), *filter(None, [backend.normalizer])]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    return backend
