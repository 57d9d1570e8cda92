"""Corpora as other tools write them, and datasets over them."""

import struct
from pathlib import Path

import numpy as np
from helpers import ready_job, small_recipe
from mindspore.mindrecord import FileWriter

SCHEMA = {"input_ids": {"type": "int32", "shape": [-1]}}


def recipe_of(loader, seq_length, vocab_size=260, **dataset_keys):
    overrides = {"model.model_config.seq_length": seq_length, "model.model_config.vocab_size": vocab_size}
    return small_recipe(".", [], overrides | {"train_dataset": {"data_loader": loader, **dataset_keys}})


def dataset_of(*arguments, **keys):
    return ready_job(recipe_of(*arguments, **keys)).datasets["train_dataset"]


def everything(dataset):
    return dataset.batch(range(len(dataset)), np.arange(len(dataset)))


def upstream_files(rows, name="data/transformed0", shards=1):
    Path(name).parent.mkdir(exist_ok=True)
    writer = FileWriter(name, shards)
    writer.set_header_size(2**14)
    writer.set_page_size(2**15)
    writer.add_schema(SCHEMA)
    writer.write_raw_data([{"input_ids": np.array(row, np.int32)} for row in rows])
    writer.commit()
    return {"type": "MindDataset", "dataset_dir": str(Path(name).parent), "shuffle": False}


def megatron_files(prefix, documents):
    """Megatron-LM's layout: a header, then each sequence's length, its byte offset, and the documents' ends."""
    lengths = np.array([len(document) for document in documents], "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    offsets, ends = 2 * (np.cumsum(lengths) - lengths).astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + ends.tobytes())
    Path(f"{prefix}.bin").write_bytes(np.concatenate(documents).astype("<u2").tobytes())


def numbered_documents(first, count):
    """Documents of 0 to 4 consecutive numbers and a separator, 0, so that every other token is unique."""
    return [[*range(first + 5 * number, first + 5 * number + number % 5), 0] for number in range(count)]


def megatron(sizes=None, phase=None, **config):
    return {"type": "BlendedMegatronDatasetDataLoader", "sizes": sizes, "phase": phase, "config": config}
