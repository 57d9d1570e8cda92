"""A handler that needs no tokenizer and notes what it is given, and datasets that need no model."""

import json
from pathlib import Path

import numpy as np

from mindtrain import registry
from mindtrain.config.sections import Dataset
from mindtrain.data import CausalLanguageModelDataset
from mindtrain.data.samples import Sample
from mindtrain.data.source import DataSource, each_record, origin_of
from mindtrain.data.tables import SAMPLE_COLUMNS, Ragged, table_of_blocks
from mindtrain.data.workers import in_groups
from mindtrain.errors import InputError

SPELL = {"type": "Spelling"}


def table_of_samples(samples):
    groups = in_groups(samples, 256)
    return table_of_blocks(dict(zip(SAMPLE_COLUMNS, map(Ragged.of, zip(*group)))) for group in groups)


@registry.register("handler")
class Spelling:
    """Each character of `word` is a token. A record with no word is dropped, and the word "!" is an error."""

    seen = []
    meanwhile = staticmethod(lambda: None)

    def __init__(self, source, end: int = 0):
        self.source, self.end = source, end

    def cache_key(self):
        return str(self.end)

    def __call__(self, records):
        table = table_of_samples(self._samples(records))
        Spelling.meanwhile()
        return table

    def _samples(self, records):
        for index, record in enumerate(each_record(records, "Spelling")):
            self.source.summary.records += 1
            Spelling.seen.append(word := str(record.get("word") or ""))
            if word == "!":
                raise InputError(f"{origin_of(records, index, self.source)}: it shouts.")
            if word:
                ids = np.array([*word.encode(), self.end])
                yield Sample(ids[:-1], ids[1:], np.arange(len(ids) - 1))
            else:
                self.source.summary.drop("they are empty", origin_of(records, index, self.source))


def write_words(words, path="words.jsonl"):
    Path(path).write_text("".join(json.dumps({"word": word}) + "\n" for word in words))


def unloaded(*handlers, loader=None, section=None, **of_source):
    keys = {"type": "HFDataLoader", "path": "json", "data_files": "words.jsonl", "handler": list(handlers)}
    section = Dataset(data_loader=keys | (loader or {}), **section or {})
    return CausalLanguageModelDataset(
        DataSource("train_dataset", section, **{"vocab_size": 256, "seq_length": 64} | of_source)
    )


def loaded(*handlers, **keys):
    """Afterwards, `Spelling.seen` holds the words that this start tokenised."""
    Spelling.seen = []
    dataset = unloaded(*handlers, **keys)
    dataset.load()
    return dataset


def words_of(dataset):
    return [bytes(dataset.sample(row).input_ids.tolist()).decode() for row in range(len(dataset))]
