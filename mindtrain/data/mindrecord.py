"""`MindDataset`: the loader for MindRecord files, which it reads by index."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mindtrain.config.schema import Count
from mindtrain.data.corpus.prepared import TOKENIZER_FOLDER, Description, read_description
from mindtrain.data.digests import digest_of_files
from mindtrain.data.mindrecord_layout import holds_only_tokens, shards_of, token_blocks
from mindtrain.data.samples import LABEL_COLUMNS
from mindtrain.data.separators import Separators, cached_separators, count_separators, one_by_one
from mindtrain.data.source import DataSource, Loader, Record
from mindtrain.data.tokenizers.classes import AutoTokenizer, tokenizer_from
from mindtrain.errors import InputError, MissingInput
from mindtrain.registry import register
from mindtrain.splits import files_for

logger = logging.getLogger(__name__)

_ROWS_READ_ONE_BY_ONE = 4096


class _MindRecords:
    def __init__(
        self, files: list[Path], with_siblings: bool, columns: list[str] | None, limit: int | None, key: str
    ) -> None:
        import mindspore.dataset

        try:
            self._dataset = mindspore.dataset.MindDataset(
                str(files[0]) if with_siblings else list(map(str, files)), shuffle=False, num_parallel_workers=1
            )
            self._columns = self._dataset.get_col_names()
            self._count = min(self._dataset.get_dataset_size(), limit or 2**63)
        except RuntimeError as error:
            lines = (line.strip() for line in str(error).splitlines())
            reason = next((line for line in lines if "Invalid" in line), "not a MindRecord file")
            raise InputError(
                f"{key}: cannot read {files[0]}{' and its neighbours' * (len(files) > 1)}: {reason}"
            ) from None
        # Masks and positions that the files lack are derived; the tokens and labels cannot be.
        self._wanted = set(columns or self._columns)
        for names in (("input_ids",), LABEL_COLUMNS):
            asked = [name for name in columns or () if name in names]
            if asked and not set(names) & set(self._columns):
                raise InputError(
                    f"{key}: input_columns asks for '{asked[0]}', but {files[0]} has only {self._columns}."
                )
            if not set(asked) <= set(self._columns):
                self._wanted |= set(names)
        if "target_ids" in self._wanted & set(self._columns):
            self._wanted.add("attention_mask")  # That column repeats the padding too, and only the mask shows it.
        self._files = shards_of(files[0]) if with_siblings else files
        self.descriptions: dict[Path, Description] = {}
        """The `corpus.json` of each folder that holds a prepared corpus."""

    def digest(self) -> str:
        return digest_of_files(self._files)

    def separators(self, eod_id: int, seq_length: int) -> Separators:
        if recorded := self._recorded_most_documents(seq_length):
            return Separators(True, recorded)

        def count() -> Separators:
            if len(self) <= _ROWS_READ_ONE_BY_ONE or not all(map(holds_only_tokens, self._files)):
                return count_separators(one_by_one(self), eod_id, seq_length)
            width = np.size(self[0]["input_ids"])
            files = tqdm(self._files, "Counting documents", unit=" files", delay=2, mininterval=1)
            blocks = (block for file in files for block in token_blocks(file, width))
            return count_separators(blocks, eod_id, seq_length)

        return cached_separators(self._files, (eod_id, seq_length, len(self)), count)

    def _recorded_most_documents(self, seq_length: int) -> int | None:
        most = 0
        for file in self._files:
            said = self.descriptions.get(file.parent)
            if not (said and said.most_documents and said.seq_length == seq_length and file.name in said.files):
                return None
            most = max(most, said.most_documents)
        return most

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Record:
        return {name: values for name, values in zip(self._columns, self._dataset[index]) if name in self._wanted}


def is_mindrecord(path: Path) -> bool:
    """Some tools give MindRecord files arbitrary names, so any file with a `.db` index beside it counts too."""
    return path.is_file() and (bool(re.search(r"mindrecord\d*$", path.name)) or Path(f"{path}.db").is_file())


@register("loader")
class MindDataset(Loader):
    """Reads tokenised rows from MindRecord files, MindSpore's own format for data.

    Args:
        dataset_files: The MindRecord files or folders to read. A single file brings the shards that were written with
            it.
    """

    same_length = True

    def __init__(
        self,
        source: DataSource,
        dataset_dir: str = "",
        dataset_files: str | list[str] = "",
        shuffle: bool = True,
        num_samples: Count | None = None,
        encoding: str | None = None,
        columns: dict[str, str] | None = None,
        sheet: str | None = None,
    ) -> None:
        given = {"encoding": encoding, "columns": columns, "sheet": sheet}
        self.text_keys = {name: value for name, value in given.items() if value is not None}
        """A recipe may point this loader at files of text, and these keys say how those are written."""
        self.source, self.shuffle, self.num_samples = source, shuffle, num_samples
        paths = dataset_dir or dataset_files
        self.paths = [paths] if isinstance(paths, str) else paths
        self.key = f"{source.key}.data_loader.{'dataset_files' if dataset_files and not dataset_dir else 'dataset_dir'}"
        self.packs = bool({"position_ids", "position_id"} & set(source.section.input_columns or ()))
        self._tokenizers = [tokenizer_from(None, self.key, source)] if source.section.tokenizer else []
        self._tokenizer = None

    def load(self) -> _MindRecords:
        if self.text_keys:
            key = f"{self.source.key}.data_loader.{min(self.text_keys)}"
            raise InputError(f"{key}: it is for files of text, not MindRecord files.")
        files = [file for path in self.paths for file in self._files(path)]
        descriptions = self._read_descriptions(files)
        # Given one file by name, MindSpore reads every shard that was written with it.
        is_one_name = len(self.paths) == 1 and Path(self.paths[0]).expanduser().is_file()
        records = _MindRecords(files, is_one_name, self.source.section.input_columns, self.num_samples, self.key)
        records.descriptions = descriptions
        return records

    def _read_descriptions(self, files: list[Path]) -> dict[Path, Description]:
        """Read each prepared corpus's `corpus.json`, which gives its separator, its tokenizer and its files."""
        folders = dict.fromkeys(file.parent for file in files)
        described = {folder: found for folder in folders if (found := read_description(folder))}
        for folder, description in described.items():
            is_named_by_file = any(Path(path).expanduser().parent == folder for path in self.paths)
            for name in () if is_named_by_file else description.files:
                if not (folder / name).exists():
                    raise InputError(f"{self.key}: {folder / name} is missing from the prepared corpus.")
        if len(kinds := {(each.seq_length, each.eod_id, each.vocab_size) for each in described.values()}) > 1:
            raise InputError(
                f"{self.key}: {' and '.join(map(str, described))} differ in seq_length, separator or tokenizer."
            )
        if kinds:
            _, self.eod_id, self.vocab_size = kinds.pop()
            self.wrote_separators = len(described) == len(folders)
        saved = (folder / TOKENIZER_FOLDER for folder in described)
        self._tokenizers += [AutoTokenizer(self.source, str(folder)) for folder in saved if folder.is_dir()]
        return described

    def tokenizer(self) -> Any | None:
        """Return a tokenizer if one can be loaded.

        The rows need none, but `check` shows text with it, and checkpoints save it.
        """
        while self._tokenizer is None and self._tokenizers:
            try:
                self._tokenizer = self._tokenizers.pop(0).load()
            except InputError as error:
                logger.warning(f"{self.source.key}: going on without a tokenizer. {error}")
        return self._tokenizer

    def _files(self, name: str) -> list[Path]:
        path = Path(name).expanduser()
        if not name or not path.exists():
            raise MissingInput(f"{self.key}: there is no file or folder '{name}'.")
        found = [path] if path.is_file() else sorted(filter(is_mindrecord, path.rglob("*")))
        if not found:
            raise MissingInput(f"{self.key}: '{name}' holds no *.mindrecord file.")
        if path.is_dir():
            found = files_for(self.key, path, found, trusts_one_split=True)
        for file in found:
            if not Path(f"{file}.db").exists():
                raise InputError(f"{self.key}: {file} needs its index, {file.name}.db, beside it.")
        return found
