"""`TextCorpusDataLoader`: raw text, tokenised as the run starts. The rows are cached."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain.config.schema import Count
from mindtrain.data.cache.cache_keys import key_of_tokenizer
from mindtrain.data.corpus.reading import Format, Piece, Unit, read_pieces
from mindtrain.data.corpus.tokenising import RowMaker
from mindtrain.data.digests import Digest
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.finding import find_files
from mindtrain.data.preparing import built_from_files, with_all_cores
from mindtrain.data.separators import Separators, count_separators
from mindtrain.data.source import DataSource, Loader, Record
from mindtrain.data.summary import Summary
from mindtrain.data.tables import Ragged, Table, table_of_blocks
from mindtrain.data.tokenizers.classes import tokenizer_from, tokenizer_keys
from mindtrain.data.workers import in_groups
from mindtrain.errors import InputError
from mindtrain.registry import register

_ROWS_PER_BLOCK = 256
_CHARACTERS_SAMPLED = 2**21
_SAMPLED_CHARACTERS_PER_TOKEN = 64
"""The sample grows with the row's length, so that it always fills several rows."""


class _Rows:
    def __init__(self, tokens: np.ndarray) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> Record:
        return {"input_ids": self._tokens[index]}

    def digest(self) -> str:
        digest = Digest()
        digest.add(self._tokens)
        return str(digest)

    def separators(self, eod_id: int, seq_length: int) -> Separators:
        blocks = (self._tokens[first : first + _ROWS_PER_BLOCK] for first in range(0, len(self), _ROWS_PER_BLOCK))
        return count_separators(blocks, eod_id, seq_length)


@register("loader")
class TextCorpusDataLoader(Loader):
    """Joins documents end to end, with a separator after each, and cuts them into full rows.

    Args:
        data_files: The files, folders or patterns that hold the text.
        tokenizer: The [tokenizer](#tokenizers). Unset, it is that of the dataset section.
        seq_length: The tokens in a row. Unset, it is the model's.
        document: What a document is in plain text. Unset, it is a paragraph, and a file of lines with no blank one
            between them is refused.
        text_field: The field that holds a record's text. Each record is one document.
        format: Whether the files are plain `text` or `records`. `auto` goes by a file's name and first characters.
    """

    same_length = wrote_separators = True

    def __init__(
        self,
        source: DataSource,
        data_files: str | list[str] = "",
        dataset_dir: str = "",
        tokenizer: dict[str, Any] | None = None,
        seq_length: Count | None = None,
        document: Unit | None = None,
        text_field: str = "text",
        format: Format = "auto",
        encoding: str | None = None,
        columns: dict[str, str] | None = None,
        sheet: str | None = None,
        shuffle: bool = True,
        num_samples: Count | None = None,
    ) -> None:
        key = f"{source.key}.data_loader"
        self.source, self.shuffle, self.num_samples = with_all_cores(source), shuffle, num_samples
        self.seq_length = seq_length or source.seq_length
        if self.seq_length is None:
            raise InputError(f"{key}.seq_length: give it here, or in model.model_config.")
        self.names, self.key = dataset_dir or data_files, f"{key}.{'dataset_dir' if dataset_dir else 'data_files'}"
        options = FileOptions(f"{key}.", encoding, columns or {}, sheet)
        self._reading = document, text_field, format, options
        self._tokenizer_keys = tokenizer_keys(tokenizer, source)
        self._load_tokenizer = functools.cache(tokenizer_from(tokenizer, f"{key}.tokenizer", source).load)

    def load(self) -> _Rows:
        source, files = self.source, find_files(self.names, self.key)
        assert self.seq_length
        spells_out = source.conversations.special_tokens_in_text == "text"
        maker = RowMaker(self.tokenizer(), self.seq_length, source.section.eod_id, f"{source.key}.eod_id", spells_out)
        self.eod_id, self.vocab_size = maker.eod_id, len(self.tokenizer())
        if source.sample_size and not self.num_samples:
            table = self._tokenised(maker, self._sampled(files, maker.width))
        else:
            settings = self._reading, maker.width, maker.eod_id, self.num_samples, spells_out, self._tokenizer_keys
            pieces = read_pieces(files, *self._reading, source.summary)
            table = built_from_files(
                files, (settings, key_of_tokenizer(self.tokenizer())), source, lambda: self._tokenised(maker, pieces)
            )
        return _Rows(table.columns["input_ids"].values.reshape(-1, maker.width))

    def _tokenised(self, maker: RowMaker, pieces: Iterable[Piece]) -> Table:
        source = self.source
        rows = maker.rows(pieces, source.workers, source.uses_processes)
        groups = in_groups(itertools.islice(rows, self.num_samples), _ROWS_PER_BLOCK)
        table = table_of_blocks({"input_ids": Ragged.of(group)} for group in groups)
        if not self.num_samples:
            source.summary.description = maker.summary()
        return table

    def _sampled(self, files: list[Path], row_tokens: int) -> Iterator[Piece]:
        """Yield the start of the text. The rest is only measured, which is far quicker than tokenising it."""
        most, kept, total = max(_CHARACTERS_SAMPLED, _SAMPLED_CHARACTERS_PER_TOKEN * row_tokens), 0, 0
        source = self.source
        for piece in read_pieces(files, *self._reading, whole := Summary()):
            total += len(piece.text)
            if kept < most:
                kept = total
                yield piece
        whole.require_few_dropped(source.key, source.section.max_dropped_share)
        whole.log(source.key)
        source.summary.share_read = kept / total if total else 1

    def tokenizer(self) -> Any:
        return self._load_tokenizer()
