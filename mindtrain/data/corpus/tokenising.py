"""Tokenising pieces of text into rows of S + 1 tokens, with a separator token after each document."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from mindtrain.data.corpus.reading import PIECE_CHARACTERS, Piece
from mindtrain.data.separators import count_separators
from mindtrain.data.tokenizers.classes import leading_ids
from mindtrain.data.workers import map_in_order
from mindtrain.errors import InputError

_PIECE_OVERHEAD_CHARACTERS = 32


class RowMaker:
    """Concatenates documents and cuts them into rows. The tokens left over after the last full row are dropped."""

    def __init__(
        self, tokenizer: Any, seq_length: int, eod_id: int | None, eod_key: str, spells_out_tokens: bool = False
    ) -> None:
        self.tokenizer, self.width = tokenizer, seq_length + 1
        self._options = {"split_special_tokens": True} if spells_out_tokens else {}
        self.eod_id = tokenizer.eos_token_id if eod_id is None else eod_id
        if self.eod_id is None:
            raise InputError(f"{eod_key}: the tokenizer has no EOS token to end documents with, so give an id.")
        if self.eod_id >= len(tokenizer):
            raise InputError(f"{eod_key}: {self.eod_id} is outside the tokenizer's {len(tokenizer)} tokens.")
        self._start = leading_ids(tokenizer)
        self.documents = self.tokens = self.unknown_tokens = 0
        self.most_documents = 1

    def rows(self, pieces: Iterable[Piece], workers: int, processes: bool) -> Iterator[np.ndarray]:
        tail = np.zeros(0, np.int32)
        with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, mininterval=1) as progress:
            for ids in map_in_order(self._encode, self._tasks(pieces), workers, processes):
                progress.update(len(ids))
                self.tokens += len(ids)
                if self.tokenizer.unk_token_id not in (None, self.eod_id, *self._start):
                    self.unknown_tokens += int(np.count_nonzero(ids == self.tokenizer.unk_token_id))
                ids = np.concatenate([tail, ids])
                whole = len(ids) - len(ids) % self.width
                if whole:
                    block = ids[:whole].reshape(-1, self.width)
                    separators = count_separators([block], self.eod_id, self.width - 1)
                    self.most_documents = max(self.most_documents, separators.most_documents)
                    yield from block
                tail = ids[whole:]
        if self.tokens < self.width:
            raise InputError(
                f"The corpus has {self.tokens:,} tokens, fewer than the {self.width:,} of one row. "
                "Add text, or lower seq_length."
            )

    def summary(self) -> str:
        unknown = f" {self.unknown_tokens:,} tokens are unknown to the tokenizer." * bool(self.unknown_tokens)
        return (
            f"{self.documents:,} documents make {self.tokens // self.width:,} rows of {self.width:,} tokens; "
            f"the last {self.tokens % self.width:,} tokens fill no row.{unknown}"
        )

    def _tasks(self, pieces: Iterable[Piece]) -> Iterator[list[tuple[Piece, bool]]]:
        """Group the pieces into tasks for the workers, and pair each piece with whether it ends its document."""
        task: list[tuple[Piece, bool]] = []
        remaining, size = iter(pieces), 0
        following = next(remaining, None)
        while (piece := following) is not None:
            following = next(remaining, None)
            self.documents += piece.starts_document
            task.append((piece, following is None or following.starts_document))
            size += len(piece.text) + _PIECE_OVERHEAD_CHARACTERS
            if size >= PIECE_CHARACTERS or following is None:
                yield task
                task, size = [], 0

    def _encode(self, task: list[tuple[Piece, bool]]) -> np.ndarray:
        texts = [piece.text for piece, _ in task]
        encoded = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **self._options
        )
        ids: list[int] = []
        for (piece, ends_document), tokens in zip(task, encoded["input_ids"]):
            # A text that was saved with its special tokens already has BOS and the separator.
            needs_start = piece.starts_document and tokens[: len(self._start)] != self._start
            needs_end = ends_document and tokens[-1:] != [self.eod_id]
            ids += self._start * needs_start + tokens + [self.eod_id] * needs_end
        return np.array(ids, np.int32)
