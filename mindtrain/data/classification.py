"""Rows for prompt classification. Each question makes one row for each of its choices, and those stay together."""

import functools
import os
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from mindtrain import registry
from mindtrain.config.schema import Integer
from mindtrain.data.causal import FILLER
from mindtrain.data.fields import BadRecord
from mindtrain.data.preview import show_sample
from mindtrain.data.samples import Sample, shift
from mindtrain.data.source import DataSource, Loader, Record, each_record, origin_of
from mindtrain.data.token_columns import integers
from mindtrain.data.tokenizers.classes import leading_ids, tokenizer_from
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED, RowShape

_ASSUMED_LENGTH = 4096
_Choice = tuple[np.ndarray, np.ndarray]
"""A choice's tokens, and which of them are scored."""


class ChoiceBatch(NamedTuple):
    """B questions with N choices each, as B x N rows of S tokens. The first six columns are as in `Batch`."""

    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray
    lengths: np.ndarray
    row_weights: np.ndarray
    seeds: np.ndarray
    target_shares: np.ndarray
    """float32 [B x N, S]: 1 / the row's number of targets."""
    right_choice: np.ndarray
    earlier_choices: np.ndarray
    """Both float32 [B x N, N]: 1 at the question's right choice, and 1 at each choice before it."""


class _Question(NamedTuple):
    choices: list[Sample]
    label: int


@registry.register("dataset")
class PromptClassificationDataset:
    """A record has `prompt`, `choices` and `label`; or, tokenised, `input_ids`, `attention_mask` and `labels`.

    Args:
        num_labels: The choices that each question has. Unset, it is the model's `num_labels`.
    """

    columns = ChoiceBatch._fields

    def __init__(self, source: DataSource, num_labels: Annotated[Integer, Field(ge=2)] | None = None) -> None:
        if not source.key.startswith("eval_dataset"):
            raise InputError(
                f"{source.key}: prompt classification only evaluates. Use run_mode: eval and eval_dataset."
            )
        of_model = getattr(source.model, "num_labels", None)
        if num_labels and of_model and num_labels != of_model:
            raise InputError(f"eval_dataset_task.num_labels: it is {num_labels}, but the model's is {of_model}.")
        if not (count := num_labels or of_model):
            raise InputError("eval_dataset_task.num_labels: give the number of choices that each question has.")
        self.source, self.choice_count = source, count
        self.loader: Loader = registry.build(
            "loader", source.section.data_loader, f"{source.key}.data_loader", source=source
        )
        self._tokenizer_maker = tokenizer_from(None, f"{source.key}.tokenizer", source)
        self._has_text = False
        self.shape = RowShape(source.seq_length or _ASSUMED_LENGTH, sequences=count)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._tokenizer_maker.load()

    def load(self) -> None:
        source, records = self.source, self.loader.load()
        self._questions: list[_Question] = []
        for index, record in enumerate(each_record(records, f"Checking {source.key}")):
            try:
                self._questions.append(self._read(record))
            except BadRecord as problem:
                raise InputError(f"{origin_of(records, index, source)}: {problem}.") from None
        if not self._questions:
            raise InputError(f"{source.key}: it has no records.")
        samples = [sample for question in self._questions for sample in question.choices]
        lengths, summary = [len(sample.input_ids) for sample in samples], source.summary
        self.shape = RowShape(source.seq_length or max(lengths), sequences=self.choice_count)
        summary.records, summary.rows, summary.seq_length = len(self), len(samples), self.shape.seq_length
        summary.tokens, summary.targets = sum(lengths), sum(sample.target_count for sample in samples)
        summary.log(source.key)

    def _read(self, record: Record) -> _Question:
        is_tokenised = record.get("input_ids") is not None
        choices = self._stored_choices(record) if is_tokenised else self._written_choices(record)
        name = "labels" if is_tokenised else "label"
        label = integers(record, name)
        if len(label) != 1 or not 0 <= label[0] < self.choice_count:
            raise BadRecord(f"{name} should be the right choice's place, from 0 to {self.choice_count - 1}")
        return _Question([self._sample(number, *choice) for number, choice in enumerate(choices)], int(label[0]))

    def _stored_choices(self, record: Record) -> list[_Choice]:
        ids, is_scored = integers(record, "input_ids"), integers(record, "attention_mask") != 0
        if len(ids) % self.choice_count or len(is_scored) != len(ids):
            raise BadRecord(
                f"input_ids and attention_mask should each hold num_labels ({self.choice_count}) rows of one length, "
                f"but they have {len(ids)} and {len(is_scored)} values"
            )
        return list(zip(np.split(ids, self.choice_count), np.split(is_scored, self.choice_count)))

    def _written_choices(self, record: Record) -> list[_Choice]:
        """Either field may be one text that all choices share, or a list with one for each."""
        fields = []
        for name in ("prompt", "choices"):
            texts = [value] * self.choice_count if isinstance(value := record.get(name), str) else value
            if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
                raise BadRecord(f"'{name}' should be a text or a list of texts, and the record has {sorted(record)}")
            if len(texts) != self.choice_count:
                raise BadRecord(f"'{name}' has {len(texts)} texts, but num_labels is {self.choice_count}")
            fields.append(texts)
        self._has_text, start, choices = True, leading_ids(self._tokenizer), []
        for prompt, choice in zip(*fields):
            # A choice is tokenised with its prompt, as the model would meet it. A token that spans both is scored.
            alone, whole = self._tokenizer([prompt, prompt + choice], add_special_tokens=False, verbose=False).input_ids
            shared = len(start) + len(os.path.commonprefix([alone, whole]))
            choices.append((np.array(start + whole, int), np.arange(len(start + whole)) >= shared))
        return choices

    def _sample(self, number: int, ids: np.ndarray, is_scored: np.ndarray) -> Sample:
        source, length = self.source, int(np.flatnonzero(is_scored).max(initial=0)) + 1
        if length == 1:
            raise BadRecord(f"choice {number} has no token to score after its first")
        if length > (source.seq_length or length):
            raise BadRecord(f"choice {number} has {length} tokens, but the model's seq_length is {source.seq_length}")
        ids = ids[:length]
        if len(outside := ids[(ids < 0) | (ids >= source.vocab_size)]):
            raise BadRecord(f"it holds the token {outside[0]}, outside the model's vocab_size of {source.vocab_size}")
        return Sample(ids, shift(np.where(is_scored[:length], ids, IGNORED)), np.arange(length))

    def __len__(self) -> int:
        return len(self._questions)

    def show(self, row: int) -> str:
        tokenizer, (choices, label) = (
            self._tokenizer if self._has_text else self.loader.tokenizer(),
            self._questions[row],
        )
        marks = ("right:" if number == label else "wrong:" for number in range(len(choices)))
        return "\n".join(f"  {mark}{show_sample(sample, tokenizer)}" for mark, sample in zip(marks, choices))

    def count(self, rows: np.ndarray) -> tuple[int, int]:
        """Return how many questions, and how many tokens, these rows hold."""
        return len(rows), sum(len(sample.input_ids) for row in rows for sample in self._questions[row].choices)

    def batch(self, rows: Sequence[int], step_rows: np.ndarray, step: int | None = None) -> ChoiceBatch:
        count, length = self.choice_count, self.shape.seq_length
        input_ids = np.zeros((len(rows), count, length), np.int32)
        labels = np.full(input_ids.shape, IGNORED, np.int32)
        lengths = np.zeros((len(rows), count, 1), np.int32)
        right, earlier = np.zeros((2, len(rows), count, count), np.float32)
        for slot, row in enumerate(rows):
            if row != FILLER:
                choices, label = self._questions[row]
                right[slot, :, label] = earlier[slot, :, :label] = 1
                for number, (ids, targets, _) in enumerate(choices):
                    lengths[slot, number] = len(ids)
                    input_ids[slot, number, : len(ids)], labels[slot, number, : len(ids)] = ids, targets
        is_target = labels != IGNORED
        shares = (is_target / is_target.sum(2, keepdims=True).clip(1)).astype(np.float32)
        weights = ((lengths > 0) / (count * max(len(step_rows), 1))).astype(np.float32)
        positions = np.tile(np.arange(length, dtype=np.int32), (len(rows), count, 1))
        columns = (input_ids, labels, positions, lengths, weights, np.zeros_like(lengths), shares, right, earlier)
        return ChoiceBatch(*(column.reshape(len(rows) * count, -1) for column in columns))
