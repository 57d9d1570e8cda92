"""Files of text, given to a loader that reads tokens. The loader that suits what they hold then takes its place.

MindFormers' recipes name `MindDataset` or Megatron's loader, and expect a script of their own to have tokenised the
data. With `--train_dataset_dir my.json` that step is not needed.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindtrain import registry
from mindtrain.config.schema import Component
from mindtrain.data import fields
from mindtrain.data.corpus.megatron import BlendedMegatronDatasetDataLoader
from mindtrain.data.files.file_options import FileOptions, folded
from mindtrain.data.files.formats import data_files_in, format_of
from mindtrain.data.files.record_files import numbered_records
from mindtrain.data.mindrecord import MindDataset, is_mindrecord
from mindtrain.data.source import DataSource
from mindtrain.errors import InputError
from mindtrain.splits import files_for

logger = logging.getLogger(__name__)

TOKENS, INSTRUCTIONS, RUNNING_TEXT = "tokenised records", "instructions or conversations", "running text"
PAIRS = "pairs of answers"
_OF_INSTRUCTIONS = {"type": "HFDataLoader", "path": "json", "handler": [{"type": "AlpacaInstructDataHandler"}]}
_LOADERS: dict[str, dict[str, Any]] = {
    TOKENS: {"type": "HFDataLoader", "path": "json"},
    PAIRS: _OF_INSTRUCTIONS,
    INSTRUCTIONS: _OF_INSTRUCTIONS,
    RUNNING_TEXT: {"type": "TextCorpusDataLoader"},
}
_FIELDS = {
    TOKENS: ("input_ids",),
    PAIRS: fields.REJECTED,
    INSTRUCTIONS: (*fields.MESSAGES, *fields.QUESTION, *fields.ANSWER, *fields.CHOSEN),
    RUNNING_TEXT: ("text",),
}
"""In this order, because instructions often come with a `text` that repeats them."""


def with_loader_for_text(source: DataSource) -> DataSource:
    """Return the source as it is, unless its loader reads tokens and its `dataset_dir` names text."""
    named, place = source.section.data_loader, f"{source.key}.data_loader"
    if named.type not in (MindDataset.__name__, BlendedMegatronDatasetDataLoader.__name__):
        return source
    key, name = f"{place}.dataset_dir", named.options.get("dataset_dir")
    if not (name and isinstance(name, str) and (files := text_files(Path(name).expanduser(), key))):
        return source
    loader = registry.build("loader", named, place, source=source)
    reading = getattr(loader, "text_keys", {})
    content = content_of(files[0], FileOptions(f"{place}.", **reading), key)
    keys = _LOADERS[content] | reading | {"shuffle": loader.shuffle, "num_samples": loader.num_samples}
    changes: dict[str, Any] = {}
    if isinstance(loader, BlendedMegatronDatasetDataLoader):
        if content != RUNNING_TEXT or loader.part != (0, 1):
            fault = f"holds {content}" if content != RUNNING_TEXT else "is text, which config.split cannot divide"
            raise InputError(
                f"{key}: {files[0]} {fault}, but {named.type} reads Megatron's .bin and .idx files. "
                f"Make {place} a {_LOADERS[content]['type']}, or start from a recipe that has one."
            )
        # Megatron's loader always draws its rows in a random order, and `sizes` says how many.
        keys |= {"seq_length": loader.seq_length, "shuffle": True, "num_samples": loader.num_samples or loader.size}
        changes = {switch: True for switch in ("eod_reset", "eod_mask_loss") if getattr(loader, switch)}
    wording = ", in the alpaca template with one sample a row" * (content in (INSTRUCTIONS, PAIRS))
    logger.warning(
        f"{key}: {name} holds {content}, so {keys['type']} reads it in place of {named.type}{wording}. "
        f"For other settings, write that loader as {place}."
    )
    changes["data_loader"] = Component(**keys, data_files=list(map(str, files)))
    return replace(source, section=source.section.model_copy(update=changes))


def text_files(path: Path, key: str) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() and format_of(path) and not is_mindrecord(path) else []
    if any(file.suffix == ".idx" or is_mindrecord(file) for file in path.rglob("*")):
        return []
    return files_for(key, path, data_files_in(path, key))


def content_of(file: Path, options: FileOptions, key: str) -> str:
    if format_of(file) == "text":
        return RUNNING_TEXT
    _, first = next(iter(numbered_records(file, options)), (0, {}))
    present = {folded(name) for name in first}
    if content := next((content for content, names in _FIELDS.items() if present & set(names)), None):
        return content
    raise InputError(
        f"{key}: the first record of {file} has {sorted(first) or 'nothing'}, so it is not clear how to train on it. "
        "It needs 'instruction' and 'output', 'messages', 'text' or 'input_ids'. Name other columns in the loader's "
        "'columns', as in {instruction: content, output: summary}."
    )
