"""Loading an annotation file as tokenised records. Every image is checked here, but none is kept in memory."""

import filecmp
import itertools
import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindtrain import registry
from mindtrain.config.schema import Component, Count
from mindtrain.config.sections import USUAL_TRANSFORM
from mindtrain.data.conversations.reading import Reader, Reading
from mindtrain.data.fields import BadRecord, Dropped
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.file_records import FileRecords
from mindtrain.data.samples import shift
from mindtrain.data.source import DataSource, Loader, Record, each_record
from mindtrain.data.templates.base import Written
from mindtrain.data.templates.renderer import Renderer
from mindtrain.data.tokenising import Account
from mindtrain.data.tokenizers.classes import tokenizer_from
from mindtrain.data.vision.annotations import with_images
from mindtrain.data.vision.chat import ChatTokenizer
from mindtrain.data.vision.images import check_image
from mindtrain.data.vision.processor import MllamaProcessor
from mindtrain.errors import InputError, MissingInput
from mindtrain.rows import IGNORED

_RECORDS_AT_ONCE = 256
_PROBLEMS_SHOWN = 10


def require_vision_model(source: DataSource, key: str) -> None:
    if source.model is None:
        raise InputError()  # The model's config failed and has its own errors. Nothing here can be checked without it.
    if not hasattr(source.model, "vision"):
        raise InputError(f"{key}: a model of {type(source.model).__name__} takes no images.")


@registry.register("transform")
class BaseXModalToTextTransform:
    """Says how records with images become rows.

    Args:
        max_length: The tokens in a row. Unset, it is the model's `seq_length`, with which it must agree.
        model_transform_template: The [template](#templates) that prepares the images.
    """

    def __init__(
        self,
        source: DataSource,
        max_length: Count | None = None,
        model_transform_template: Component = Component(type="MllamaProcessor"),  # noqa: B008
    ) -> None:
        key = f"{source.key}.modal_to_text_transform"
        if max_length and source.seq_length and max_length != source.seq_length:
            raise InputError(
                f"{key}.max_length: it is {max_length}, but model.model_config.seq_length is {source.seq_length}."
            )
        self.max_length, key = max_length, f"{key}.model_transform_template"
        provided = {"model": source.model, "found_at": key, "pretrained_model_dir": source.pretrained_model_dir}
        self.processor: MllamaProcessor = registry.build(
            "template", model_transform_template, key, source=source, **provided
        )
        if self.processor.mode != "train":
            raise InputError(f"{key}.mode: '{self.processor.mode}' makes prompts with no labels. Use 'train'.")


class RecordImages(NamedTuple):
    """Where a record is written, and its images."""

    origin: str
    paths: list[Path]


@registry.register("loader")
class BaseMultiModalDataLoader(Loader):
    """Conversations about images.

    Args:
        annotation_file: The file of records, each with a conversation and the paths of its images.
        image_dir: The folder that relative image paths start from. Unset, it is the annotation file's or the working
            folder.
        text_only: Accepts a file in which no record has an image, and refuses any other.
    """

    def __init__(
        self,
        source: DataSource,
        annotation_file: str = "",
        dataset_dir: str = "",
        image_dir: str = "",
        shuffle: bool = True,
        num_samples: Count | None = None,
        text_only: bool = False,
        encoding: str | None = None,
        columns: dict[str, str] | None = None,
        sheet: str | None = None,
    ) -> None:
        require_vision_model(source, f"{source.key}.data_loader.type")
        self.source, self.shuffle, self.limit = source, shuffle, num_samples
        self.key = f"{source.key}.data_loader"
        self._file_options = FileOptions(f"{self.key}.", encoding, columns or {}, sheet)
        self._reader = Reader.ignoring(source.conversations.ignore_fields, sees_images=True)
        # --train_dataset_dir sets dataset_dir, so that wins.
        self.file_key = "dataset_dir" if dataset_dir else "annotation_file"
        self.file = Path(dataset_dir or annotation_file).expanduser()
        self.image_dir = Path(image_dir).expanduser() if image_dir else None
        transform = source.section.modal_to_text_transform or Component(type=USUAL_TRANSFORM)
        built = registry.build("transform", transform, f"{source.key}.modal_to_text_transform", source=source)
        self.processor: MllamaProcessor = built.processor
        self.seq_length = built.max_length
        self._tokenizer_maker = tokenizer_from(None, f"{source.key}.tokenizer", source, "MllamaTokenizer")
        self.most_images, self.is_text_only = 0, text_only
        self.has_image_reader = False
        """The dataset class that reads the images sets this. Any other class would silently train on the text alone."""

    def tokenizer(self) -> ChatTokenizer:
        return self._tokenizer

    def load(self) -> "BaseMultiModalDataLoader":
        if not self.has_image_reader:
            raise InputError(f"{self.source.key}_task.type: to read images, it should be ModalToTextSFTDataset.")
        if not self.file.is_file():
            raise MissingInput(f"{self.key}.{self.file_key}: there is no file '{self.file}'.")
        if self.image_dir and not self.image_dir.is_dir():
            raise MissingInput(f"{self.key}.image_dir: there is no folder '{self.image_dir}'.")
        self._tokenizer = self.processor.chat_tokenizer(self._tokenizer_maker.load(), f"{self.source.key}.tokenizer")
        if (vocab_size := self.source.model.vocab_size) < (needed := self._tokenizer.image_token_id):
            raise InputError(f"{self.source.key}.tokenizer: it needs a vocab_size of {needed}, not {vocab_size}.")
        meaning, length = self.source.conversations.special_tokens_in_text, self.seq_length or self.source.seq_length
        self._renderer = Renderer(self._tokenizer.template, meaning, length)
        self._records = FileRecords([self.file], self._file_options)
        self._check_records()
        if len(self) and not self.most_images and not self.is_text_only:
            raise InputError(
                f"{self.key}.text_only: no record of {self.file} names an image. Give each picture's path in a field "
                f"called 'image' (the first record has {sorted(self._records[0])}), or set this key to True."
            )
        if self.most_images and self.is_text_only:
            raise InputError(f"{self.key}.text_only: it is True, but {self.file} names images. Remove the key.")
        return self

    def _check_records(self) -> None:
        walk = itertools.islice(enumerate(each_record(self._records, "Checking images")), self.limit)
        account = Account()
        problems: list[str] = []
        self._kept: list[int] = []
        with ThreadPoolExecutor(self.source.workers) as pool:
            while len(problems) <= _PROBLEMS_SHOWN and (chunk := list(itertools.islice(walk, _RECORDS_AT_ONCE))):
                account.summary.records += len(chunk)
                for (index, record), result in zip(chunk, pool.map(self._check, (record for _, record in chunk))):
                    if isinstance(result, Dropped):
                        account.dropped.append((index, str(result)))
                    elif isinstance(result, BadRecord):
                        problems.append(f"{self._origin(index, record)}: {result}.")
                    else:
                        (conversation, form, unused), written = result
                        account.note(form, [name for name in unused if name != "id"], [written])
                        self.most_images = max(self.most_images, len(conversation.images))
                        self._kept.append(index)
        if problems:
            more = [f"{self.file} has more bad records than these."] * (len(problems) > _PROBLEMS_SHOWN)
            raise InputError(*problems[:_PROBLEMS_SHOWN], *more)
        account.add_to(self.source.summary, self._records, self.source)
        self.source.summary.require_few_dropped(self.source.key, self.source.section.max_dropped_share)

    def _read(self, record: Record) -> Reading:
        reading = self._reader.training_example(record)
        return reading._replace(conversation=with_images(reading.conversation))

    def _check(self, record: Record) -> tuple[Reading, Written] | BadRecord:
        try:
            reading = self._read(record)
            self.processor.require_room(len(reading.conversation.images))
            for name in reading.conversation.images:
                check_image(self._find(name))
            return reading, self._renderer.write(reading.conversation)
        except BadRecord as problem:
            return problem

    def _origin(self, index: int, record: Record) -> str:
        return self._records.origin(index) + (f" (id {record['id']!r:.60})" if "id" in record else "")

    def _find(self, name: str) -> Path:
        roots = [self.image_dir] if self.image_dir else [self.file.parent, Path()]
        # Windows writes backslashes, and macOS stores an accent apart from its letter.
        tidy = name.strip().replace("\\", "/")
        spellings = dict.fromkeys((name, tidy, *(unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))))
        tried = [[root / os.path.expanduser(spelling) for spelling in spellings] for root in roots]
        found = [place for places in tried for place in itertools.islice(filter(os.path.isfile, places), 1)]
        if len(found) > 1 and not (found[0].samefile(found[1]) or filecmp.cmp(found[0], found[1], shallow=False)):
            raise BadRecord(f"its image could be '{found[0]}' or './{found[1]}'. Set {self.key}.image_dir")
        return found[0] if found else tried[0][0]

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids, taught, _ = self._renderer.render(self._read(self._records[self._kept[index]]).conversation)
        labels = np.full(len(ids), IGNORED)
        for first, stop in taught:
            labels[first:stop] = ids[first:stop]
        return {"input_ids": np.array(ids), "targets": shift(labels)}

    def origin(self, index: int) -> str:
        return self._origin(self._kept[index], self._records[self._kept[index]])

    def images_of(self, index: int) -> RecordImages:
        names = self._read(self._records[self._kept[index]]).conversation.images
        return RecordImages(self.origin(index), list(map(self._find, names)))
