"""The data pipeline's interfaces: `DataSource`, which its classes are given, and `Loader`, which returns `Records`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from tqdm import tqdm

from mindtrain.config.conversations import ConversationKeys
from mindtrain.config.sections import Dataset
from mindtrain.data.summary import Summary
from mindtrain.rows import IGNORED

Record = Mapping[str, Any]
PairUse = Literal["taught", "scored"]
"""Whether a task reads the probability of each answer's tokens, or a score at the last token of each side."""


@dataclass(frozen=True)
class DataSource:
    key: str
    """`train_dataset` or `eval_dataset`."""
    section: Dataset
    vocab_size: int
    seq_length: int | None = None
    """The model's `seq_length`, if the recipe gives one."""
    ignore_token_id: int = IGNORED
    pretrained_model_dir: str = ""
    trust_remote_code: bool = False
    seed: int = 0
    workers: int = 1
    eod_reset: bool = False
    """Whether the model's config asks for document boundaries."""
    lengths_vary: bool = False
    """Whether the recipe says that stored rows differ in length, so that none may be taken to be like the first."""
    model: Any = None
    """The model's config, for datasets whose rows depend on more of it."""
    conversations: ConversationKeys = ConversationKeys()
    reads_pairs: bool = False
    """Whether each record is a better and a worse answer."""
    pair_use: PairUse | None = None
    """If this is set, a tokenised pair is one sample: its two sides, end to end. MindRLHF's pairs are not joined."""
    sample_size: int | None = None
    """`check` sets this.

    A loader with more records than this may prepare only this many, unless they are already cached.
    """
    summary: Summary = field(default_factory=Summary)
    new_tokens: Mapping[str, int] = field(default_factory=dict)
    """What the recipe adds to every tokenizer, with the ids."""
    is_length_fixed: bool = False
    """Whether the top-level `seq_length` is set. Rows that are stored at another length are then refused."""

    @property
    def uses_processes(self) -> bool:
        """Whether the workers are processes, and not threads."""
        return bool(self.section.python_multiprocessing)


class Records(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Record: ...


class Loader:
    """The base class of every loader. Its constructor only checks keys, and `load` reads the data.

    These keys mean the same in every loader that takes them.

    Args:
        dataset_dir: The path of the data, which `--train_dataset_dir` and `--eval_dataset_dir` set. It wins over the
            loader's other paths.
        shuffle: Takes the training rows in a new random order each epoch.
        num_samples: Uses only the first so many records or rows, counted after any handlers.
        encoding: The encoding of text files that are not Unicode, such as `gbk`.
        columns: Maps a field, such as `instruction`, to the column that holds it in the files.
        sheet: The sheet to read from a workbook.
    """

    shuffle = True
    seq_length: int | None = None
    """The row length that the loader's own keys ask for."""
    packs = False
    same_length = False
    """Whether every record is taken to be as long as the first, so that counting tokens needs no pass."""
    is_running_text = False
    """Whether that is assumed even of records with a `loss_mask`. Their targets are then counted at each step."""
    eod_id: int | None = None
    """The id that ends each document, if the loader's keys or files say."""
    wrote_separators = False
    """Whether mindtrain itself wrote the separators. `eod_id` is then known to be right, even if no row holds it."""
    eod_reset = False
    eod_mask_loss = False
    vocab_size: int | None = None
    """The size of the vocabulary that the records were tokenised with, if `load` found it out."""

    def load(self) -> Records:
        raise NotImplementedError

    def tokenizer(self) -> Any | None:
        """Return the tokenizer that `load` used, if it needed one."""
        return None


def origin_of(records: Records, index: int, source: DataSource) -> str:
    """Say where a record is, for an error message."""
    return records.origin(index) if hasattr(records, "origin") else f"{source.key}, record {index + 1}"


def drop_records(records: Records, indices: np.ndarray, reason: str, source: DataSource) -> None:
    if len(indices):
        source.summary.drop(reason, origin_of(records, int(indices[0]), source), len(indices))


def walk(records: Records) -> Iterator[Record]:
    return iter(records) if hasattr(records, "__iter__") else (records[index] for index in range(len(records)))


def is_streamed(records: Records) -> bool:
    """Whether counting the records would take a pass over their files."""
    return getattr(records, "is_streamed", False)


def is_empty(records: Records) -> bool:
    return next(walk(records), None) is None if is_streamed(records) else not len(records)


def each_record(records: Records, activity: str) -> Iterator[Record]:
    """Walk the records, with a progress bar if that takes long."""
    total = None if is_streamed(records) else len(records)
    yield from tqdm(walk(records), activity, total, unit=" records", delay=2, mininterval=1)
