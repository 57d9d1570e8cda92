"""`TextCorpusDataLoader`: raw text, tokenised as the run starts. A large corpus is better prepared once."""

import functools
import itertools
import logging
from typing import Any

import numpy as np

from mindtrain.config.schema import Count
from mindtrain.data.corpus.reading import Format, Unit, read_pieces
from mindtrain.data.corpus.tokenising import RowMaker
from mindtrain.data.digests import Digest
from mindtrain.data.file_options import FileOptions
from mindtrain.data.finding import find_files
from mindtrain.data.separators import Separators, count_separators
from mindtrain.data.source import DataSource, Loader, Record
from mindtrain.data.tables import scratch_folder
from mindtrain.data.tokenizers import tokenizer_from
from mindtrain.errors import InputError
from mindtrain.registry import register

logger = logging.getLogger(__name__)

_ROWS_A_BLOCK = 256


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
        blocks = (self._tokens[first : first + _ROWS_A_BLOCK] for first in range(0, len(self), _ROWS_A_BLOCK))
        return count_separators(blocks, eod_id, seq_length)


@register("loader")
class TextCorpusDataLoader(Loader):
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
        sheet: str | None = None,
        shuffle: bool = True,
        num_samples: Count | None = None,
    ) -> None:
        key = f"{source.key}.data_loader"
        self.source, self.shuffle, self.num_samples = source, shuffle, num_samples
        self.seq_length = seq_length or source.seq_length
        if self.seq_length is None:
            raise InputError(f"{key}.seq_length: give it here, or in model.model_config.")
        self.names, self.key = dataset_dir or data_files, f"{key}.{'dataset_dir' if dataset_dir else 'data_files'}"
        options = FileOptions(f"{key}.", encoding, sheet=sheet)
        self._read = functools.partial(
            read_pieces, unit=document, text_field=text_field, file_format=format, options=options
        )
        self._load_tokenizer = functools.cache(tokenizer_from(tokenizer, f"{key}.tokenizer", source).load)

    def load(self) -> _Rows:
        source, files = self.source, find_files(self.names, self.key)
        assert self.seq_length
        maker = RowMaker(self.tokenizer(), self.seq_length, source.section.eod_id, f"{source.key}.eod_id")
        self.eod_id, self.vocab_size = maker.eod_id, len(self.tokenizer())
        rows = maker.rows(self._read(files), source.workers, source.section.python_multiprocessing)
        path = scratch_folder() / "rows.bin"
        with path.open("wb") as file:
            file.writelines(row.tobytes() for row in itertools.islice(rows, self.num_samples))
        if not self.num_samples:
            logger.info(f"{source.key}: {maker.summary()}")
        return _Rows(np.memmap(path, np.int32, "r").reshape(-1, maker.width))

    def tokenizer(self) -> Any:
        return self._load_tokenizer()
