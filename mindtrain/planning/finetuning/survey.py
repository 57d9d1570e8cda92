"""What a data file holds, as far as the choice of a recipe depends on it: its kind, and how long its samples are."""

import glob
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.formats import format_of
from mindtrain.data.members import is_sampled, whole_length
from mindtrain.data.mindrecord import is_mindrecord
from mindtrain.data.templates.base import taught_with
from mindtrain.data.text_for_tokens import INSTRUCTIONS, TOKENS, content_of, text_files
from mindtrain.errors import InputError, MissingInput
from mindtrain.planning.fit import meta_job, silence
from mindtrain.planning.search import without_layout
from mindtrain.training.datasets import EVAL, TRAIN, build_datasets

logger = logging.getLogger(__name__)

LOADER = f"{TRAIN}.data_loader"
PACKER = "PackingHandler"
_SAMPLE_SIZE = 20_000
_BYTES_A_TOKEN = 3
"""Fewer than tokenizers usually manage, so that a length which is estimated from bytes errs on the long side."""
_TEMPLATE_TOKENS = 32
"""An allowance for what a real chat template adds, such as a default system prompt."""


@dataclass(frozen=True)
class Survey:
    """For running text, the samples are the rows that it was cut into for counting."""

    samples: int
    mean: float
    nearly_all: int
    """The length that 99% of the samples do not exceed. The two sides of a pair are measured apart."""
    longest: int
    sides: int = 1
    template: str | None = None
    """What the template `auto` stands for with this tokenizer, if that is known."""
    is_estimated: bool = False
    """Whether only some of the records were read, or the lengths come from bytes."""

    @property
    def tokens(self) -> float:
        return self.samples * self.sides * self.mean


def is_packer(handler: object) -> bool:
    return isinstance(handler, dict) and handler.get("type") == PACKER


def kind_of(recipe: Recipe) -> str:
    """Return what the training data holds, going by its first record. Remote data is not looked at."""
    assert recipe.train_dataset
    keys, key = recipe.train_dataset.data_loader.options, "DATA"
    if "://" in keys["dataset_dir"]:
        return INSTRUCTIONS
    path = Path(keys["dataset_dir"]).expanduser()
    files = text_files(path, key) if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not files and (format_of(path) or path.is_absolute()) and not path.exists():
        raise MissingInput(f"{key}: there is no file '{path}'.")
    options = FileOptions(f"{LOADER}.", keys.get("encoding"), keys.get("columns") or {}, keys.get("sheet"))
    inside = [path] if path.is_file() else list(path.glob("*"))
    is_prepared = not files and any(file.suffix == ".idx" or is_mindrecord(file) for file in inside)
    if not files and path.is_file() and not is_prepared:
        files = [path]  # Our reader tells a file with an unusual ending by its content.
    kind = TOKENS if is_prepared else content_of(files[0], options, key) if files else INSTRUCTIONS
    if kind == TOKENS:
        raise InputError(
            f"{key}: {path} is tokenised already, and finetune chooses its settings from text. Give the text; or write "
            "a recipe as docs/data.md shows, and start it with `mindtrain run`."
        )
    return kind


def survey(recipe: Recipe, length: int, chip: str, may_estimate: bool) -> Survey:
    """Tokenise a sample of the data, unpacked. Lengths are those before any cut to `length`."""
    changes: dict[str, Any] = without_layout(recipe) | {"seq_length": length, f"{TRAIN}.validation_split": 0}
    changes |= dict.fromkeys(("keep_best", "early_stopping", "eval_samples", "metric"))
    keys = [TRAIN, EVAL] if recipe.has_eval_data and recipe.evaluates else [TRAIN]
    changes["do_eval"] = EVAL in keys
    for key in keys:
        if isinstance(handlers := getattr(recipe, key).data_loader.options.get("handler"), list):
            changes[f"{key}.data_loader.handler"] = [each for each in handlers if not is_packer(each)]
    try:
        return _surveyed(with_overrides(recipe, changes), chip, in_bytes=False)
    except MissingInput as error:
        if not may_estimate:
            raise
        changes |= {f"{key}.tokenizer": {"type": "ByteTokenizer"} for key in keys}
        found = _surveyed(with_overrides(recipe, changes), chip, in_bytes=True)
        logger.warning(f"The lengths of the samples are estimated from their bytes. {error}")
        return found


def _surveyed(recipe: Recipe, chip: str, in_bytes: bool) -> Survey:
    """The rows must hold the evaluation's samples too, so its longest count. The rest is of the training data."""
    job = meta_job(recipe, 1, chip)
    job.problems.raise_any()
    # The run says what it cuts and drops, at the length that is chosen for it.
    with silence():
        datasets = build_datasets(recipe, job.choice, job.task, _SAMPLE_SIZE, None)[0]
        found = [_measured(dataset, in_bytes) for dataset in datasets.values()]
    longest = {name: max(getattr(each, name) for each in found) for name in ("nearly_all", "longest")}
    return replace(found[0], **longest)


def _measured(dataset: Any, in_bytes: bool) -> Survey:
    dataset.load()
    summary, is_estimated = dataset.source.summary, in_bytes or is_sampled(dataset)
    if not summary.forms:
        length, rows = dataset.shape.seq_length, whole_length(dataset) // (_BYTES_A_TOKEN if in_bytes else 1)
        return Survey(rows, length, length, length, is_estimated=is_estimated)
    _, _, nearly_all, longest = summary.percentiles().values()
    mean = sum(length * count for length, count in summary.lengths.items()) / summary.lengths.total()
    if in_bytes:
        lengths = mean, nearly_all, longest
        mean, nearly_all, longest = (int(each / _BYTES_A_TOKEN) + _TEMPLATE_TOKENS for each in lengths)
    template = None if in_bytes else taught_with(dataset.loader.tokenizer()).get("template")
    return Survey(whole_length(dataset), mean, nearly_all, longest, dataset.shape.sequences, template, is_estimated)
