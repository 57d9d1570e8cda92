"""`AlpacaInstructDataHandler`: instruction records and conversations become tokenised samples."""

import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from mindtrain.config.schema import Count
from mindtrain.data.conversations import turns_of
from mindtrain.data.fields import BadRecord
from mindtrain.data.long_texts import enough_of_turns
from mindtrain.data.samples import Sample, shift
from mindtrain.data.source import DataSource, Record, Records, each_record, origin_of
from mindtrain.data.tables import table_of_samples
from mindtrain.data.templates import AlpacaTemplate, ChatTemplate
from mindtrain.data.tokenizers import tokenizer_from
from mindtrain.data.workers import in_groups, map_in_order
from mindtrain.errors import InputError
from mindtrain.registry import register
from mindtrain.rows import IGNORED

logger = logging.getLogger(__name__)

_RECORDS_A_TASK = 512


def _encode(
    template: AlpacaTemplate | ChatTemplate, seq_length: int | None, records: list[Record]
) -> tuple[list[Sample | BadRecord], int]:
    """Also return how many of the records were instructions, which the template words, and not conversations."""
    results: list[Sample | BadRecord] = []
    instructions = 0

    def phrase(instruction: str, extra: str) -> str:
        nonlocal instructions
        instructions += 1
        return template.phrase(instruction, extra)

    for record in records:
        try:
            ids, learnt = template.encode(enough_of_turns(turns_of(record, phrase), template.tokenizer, seq_length))
            results.append(Sample(ids, shift(np.where(learnt, ids, IGNORED)), np.arange(len(ids))))
        except BadRecord as problem:
            results.append(problem)
    return results, instructions


@register("handler")
class AlpacaInstructDataHandler:
    def __init__(
        self,
        source: DataSource,
        key_in_recipe: str,
        seq_length: Count | None = None,
        template: Literal["alpaca", "chat"] = "alpaca",
        tokenizer: dict[str, Any] | None = None,
    ) -> None:
        self.source, self.key = source, key_in_recipe
        self.seq_length = seq_length or source.seq_length
        self.template: type[AlpacaTemplate | ChatTemplate] = ChatTemplate if template == "chat" else AlpacaTemplate
        self._tokenizer = tokenizer_from(tokenizer, f"{key_in_recipe}.tokenizer", source)
        keys = source.section.tokenizer if tokenizer is None else tokenizer
        self._names_chat_template = bool(keys and keys.get("chat_template"))

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer.load()

    def __call__(self, records: Records) -> Records:
        table = table_of_samples(self._within_length(self._samples(records), len(records)))
        if not len(table):
            raise InputError(
                f"{self.key}.seq_length: all {len(records)} records were dropped, "
                f"because their prompts leave no room for an answer in {self.seq_length} tokens."
            )
        return table

    def _samples(self, records: Records) -> Iterator[Sample]:
        template = self.template(self.tokenizer, self.key)
        encode = functools.partial(_encode, template, self.seq_length)
        tasks = in_groups(each_record(records, f"Tokenising {self.source.key}"), _RECORDS_A_TASK)
        workers = min(self.source.workers, 1 + len(records) // _RECORDS_A_TASK)
        indices, instructions = itertools.count(), 0
        for results, count in map_in_order(encode, tasks, workers, self.source.section.python_multiprocessing):
            instructions += count
            for result, index in zip(results, indices):
                if isinstance(result, BadRecord):
                    raise InputError(f"{origin_of(records, index, self.source)}: {result}.")
                yield result
        # Checkpoints and exports carry this tokenizer, and must prompt the model as it was taught.
        if isinstance(template, AlpacaTemplate) and not self._names_chat_template:
            self.tokenizer.chat_template = template.as_chat_template(words_questions=2 * instructions >= len(records))

    def _within_length(self, samples: Iterator[Sample], total: int) -> Iterator[Sample]:
        dropped = cut = 0
        for sample in samples:
            kept = sample.cut(0, self.seq_length or len(sample.input_ids))
            if kept.target_count:
                cut += kept.target_count < sample.target_count
                yield kept
            else:
                dropped += 1
        if dropped:
            logger.warning(f"{self.source.key}: dropped {dropped} of {total} records, whose prompts fill a whole row.")
        if cut:
            logger.warning(
                f"{self.source.key}: cut the answers of {cut} of {total} records at seq_length {self.seq_length}."
            )
