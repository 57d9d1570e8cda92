"""`BlendedMegatronDatasetDataLoader`: Megatron's .bin and .idx files, under MindFormers' keys."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from mindtrain.compat.indexed import IndexedTokens
from mindtrain.config.schema import Count, Index, Integer, NonNegative, Section, parse
from mindtrain.config.spellings import MEGATRON_LOADER_SPELLINGS
from mindtrain.config.upstream import set_aside
from mindtrain.data.corpus.blending import Windows, locate, shares
from mindtrain.data.digests import digest_of_values
from mindtrain.data.documents import find_boundaries
from mindtrain.data.separators import Separators
from mindtrain.data.source import DataSource, Loader, Record
from mindtrain.errors import InputError, Problems
from mindtrain.registry import register
from mindtrain.splits import files_for

logger = logging.getLogger(__name__)

_PHASES = ("train", "valid", "test")
_NONE = -1
Paths = Annotated[list[str], BeforeValidator(lambda paths: [paths] if isinstance(paths, str) else paths)]
Split = Annotated[
    list[NonNegative],
    BeforeValidator(lambda parts: parts if isinstance(parts, list) else re.split(r"[\s,/]+", str(parts).strip(" ,"))),
    Field(min_length=1, max_length=len(_PHASES)),
]


class MegatronKeys(Section):
    spellings: ClassVar[dict[str, str]] = MEGATRON_LOADER_SPELLINGS

    data_path: Paths = []
    """Each dataset's path without `.bin` or `.idx`, after its weight. Paths with no weights are weighted by size."""
    train_data_path: Paths = []
    """The training data alone, written as `data_path` is, in place of that and `split`."""
    valid_data_path: Paths = []
    """The same for the `valid` phase."""
    test_data_path: Paths = []
    """The same for the `test` phase."""
    split: Split = [1.0]
    """The shares of each dataset's sequences, in file order, for the train, valid and test phases."""
    seq_length: Count | None = None
    """The tokens in a row. Unset, it is the model's."""
    seed: Annotated[Index, Field(lt=2**32)] = 1234
    """Fixes the order in which rows are drawn."""
    eod: Annotated[Integer, Field(ge=_NONE)] = _NONE
    """The id of the token that ends a document; -1 leaves it to the section's `eod_id`."""
    pad: Annotated[Integer, Field(ge=_NONE)] = _NONE
    """An id that is never trained on, unless it also ends documents; -1 is none."""
    eod_mask_loss: bool = False
    """Turns on the section's `eod_mask_loss`."""
    reset_position_ids: bool = False
    """Only checked: it needs `eod_reset`, because positions and attention restart together."""
    reset_attention_mask: bool = False
    """Turns on the section's `eod_reset`."""
    create_compressed_eod_mask: bool = False
    """Turns on the section's `eod_reset` too."""
    mmap_bin_files: bool = True
    """Maps the `.bin` files into memory. False reads them with plain file calls."""
    add_extra_token_to_sequence: Literal[True] = True
    """A row is always read with one more token, as its last target."""
    drop_last_partial_validation_sequence: Literal[True] = True
    """Tokens that do not fill a last row are always dropped."""


class _Blend:
    def __init__(self, streams: list[Windows], counts: list[int], limit: int | None, pad_id: int | None) -> None:
        self._streams, self._counts, self._pad_id = streams, counts, pad_id
        self._length = min(sum(counts), limit or sum(counts))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Record:
        stream, number = locate(index, self._counts)
        ids = self._streams[stream].draw(number)
        # These files do not record how much of a sequence is padding, so the pad id is the only way to find it.
        return {"input_ids": ids} if self._pad_id is None else {"input_ids": ids, "loss_mask": ids != self._pad_id}

    def digest(self) -> str:
        return digest_of_values([stream.digest() for stream in self._streams], self._counts, self._pad_id)

    def separators(self, eod_id: int, seq_length: int) -> Separators:
        found = [stream.separators(eod_id) for stream in self._streams]
        return Separators(all(each.are_present for each in found), max(each.most_documents for each in found))


@register("loader")
class BlendedMegatronDatasetDataLoader(Loader):
    """Draws rows from a weighted blend of tokenised corpora.

    Args:
        config: Which of Megatron's `.bin` and `.idx` files are read, and how.
        datasets_type: The kind of Megatron dataset.
        sizes: The rows in an epoch, for the train, valid and test phases. Unset, it is as many as the data holds.
        phase: The part of the data to read. Unset, it is `train`, or in `eval_dataset` `valid` if there is such a part.
    """

    same_length = is_running_text = True

    def __init__(
        self,
        source: DataSource,
        config: dict[str, Any],
        datasets_type: Literal["GPTDataset"] = "GPTDataset",
        sizes: Annotated[list[Index | None], Field(max_length=len(_PHASES))] | None = None,
        phase: Literal["train", "valid", "test"] | None = None,
        dataset_dir: str = "",
        shuffle: bool = False,
        num_samples: Count | None = None,
    ) -> None:
        key, problems = f"{source.key}.data_loader.config", Problems()
        self.keys = keys = parse(MegatronKeys, set_aside(config, key, f"{type(self).__name__}.config", problems), key)
        problems.raise_any()
        self.source, self.shuffle, self.num_samples = source, shuffle, num_samples
        self.seq_length = keys.seq_length or source.seq_length
        if self.seq_length is None:
            raise InputError(f"{key}.seq_length: give it here, or in model.model_config.")
        self.eod_id = None if keys.eod == _NONE else keys.eod
        self.eod_reset = keys.reset_attention_mask or keys.create_compressed_eod_mask
        self.eod_mask_loss = keys.eod_mask_loss
        if keys.reset_position_ids and not (self.eod_reset or source.eod_reset or source.section.eod_reset):
            raise InputError(
                f"{key}.reset_position_ids: positions and attention restart together, so set reset_attention_mask too."
            )
        split = [*keys.split, 0.0, 0.0][: len(_PHASES)]
        can_validate = source.key.startswith("eval") and (keys.valid_data_path or split[1])
        self.phase = phase or ("valid" if can_validate else "train")
        number = _PHASES.index(self.phase)
        self.size = [*(sizes or ()), None, None, None][number]
        own_paths = getattr(keys, f"{self.phase}_data_path")
        if own_paths and keys.data_path:
            raise InputError(f"{key}: give data_path or {self.phase}_data_path, not both.")
        self.key = f"{key}.{self.phase}_data_path" if own_paths else f"{key}.data_path"
        if not own_paths and not split[number]:
            raise InputError(f"{key}.split: it gives nothing to the {self.phase} phase.")
        self.part = (
            (0.0, 1.0) if own_paths else (sum(split[:number]) / sum(split), sum(split[: number + 1]) / sum(split))
        )
        self.prefixes, self.weights = _weighted(own_paths or keys.data_path or [""], self.key)
        if dataset_dir:  # --train_dataset_dir sets this key.
            self.key, folder = f"{source.key}.data_loader.dataset_dir", Path(dataset_dir).expanduser()
            found = files_for(self.key, folder, sorted(folder.rglob("*.idx")), trusts_one_split=True)
            self.prefixes, self.weights = [*map(str, found)] or [dataset_dir], None

    def load(self) -> _Blend:
        streams = [self._stream(prefix) for prefix in self.prefixes]
        if boundaries := find_boundaries(self.source, self):
            for prefix, stream in zip(self.prefixes, streams):
                self._check_separator(prefix, stream, boundaries.eod_id)
        sizes = [stream.count for stream in streams]
        counts = shares(self.weights or sizes, self.size or sum(sizes))
        for prefix, count, size in zip(self.prefixes, counts, sizes):
            logger.info(f"{self.source.key}: {count:,} rows from {prefix}, {count / size:.2f} pass(es) over it.")
        separator = self.source.section.eod_id if self.eod_id is None else self.eod_id
        pad_id = None if self.keys.pad in (_NONE, separator) else self.keys.pad
        return _Blend(streams, counts, self.num_samples, pad_id)

    def _check_separator(self, prefix: str, stream: Windows, eod_id: int) -> None:
        key = f"{self.source.key}.{'eod_id' if self.eod_id is None else 'data_loader.config.eod'}"
        if (ending := stream.common_ending()) not in (None, eod_id):
            raise InputError(
                f"{key}: it is {eod_id}, but the documents of {prefix} end with {ending}. "
                "Give that id, or write the files with a separator after each document."
            )
        if not stream.separators(eod_id).are_present:
            raise InputError(
                f"{key}: {prefix} never holds the token {eod_id}. "
                "Give the id that ends its documents, or write the files with a separator after each."
            )

    def _stream(self, prefix: str) -> Windows:
        sequences = IndexedTokens(prefix, self.keys.mmap_bin_files, self.key)
        first, last = (round(mark * len(sequences.lengths)) for mark in self.part)
        assert self.seq_length
        stream = Windows(sequences, range(first, last), self.seq_length, self.keys.seed)
        if not stream.count:
            raise InputError(
                f"{self.key}: the {self.phase} part of {prefix} has {stream.tokens:,} tokens, "
                f"fewer than the {self.seq_length + 1:,} of one row."
            )
        return stream


def _weighted(items: list[str], key: str) -> tuple[list[str], list[float] | None]:
    """Read `[weight, prefix, ...]`, or prefixes alone, which are then weighted by their sizes."""
    is_weight = [bool(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", item)) for item in items]
    if not any(is_weight):
        return [item.strip() for item in items], None
    if is_weight != [True, False] * (len(items) // 2):
        raise InputError(f"{key}: it should be a weight and then a path for every dataset, or paths alone.")
    weights = [float(item) for item in items[::2]]
    if min(weights) < 0 or not 0 < sum(weights) < np.inf:
        raise InputError(f"{key}: no weight may be negative, and one must be above 0.")
    return [item.strip() for item in items[1::2]], weights
