"""What a data file holds, as far as the choice of a recipe depends on it: its kind, and how long its samples are."""

import glob
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.data.files.file_options import FileOptions
from mindtrain.data.files.formats import format_of
from mindtrain.data.members import whole_length
from mindtrain.data.mindrecord import is_mindrecord
from mindtrain.data.text_for_tokens import INSTRUCTIONS, TOKENS, content_of, text_files
from mindtrain.errors import InputError, MissingInput
from mindtrain.planning.fit import meta_job, silence
from mindtrain.planning.search import without_layout
from mindtrain.training.datasets import TRAIN, build_datasets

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
    """Whether the lengths come from bytes, because the tokenizer is not here."""

    @property
    def tokens(self) -> float:
        return self.samples * self.sides * self.mean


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
    assert recipe.train_dataset
    changes: dict[str, Any] = without_layout(recipe) | {"seq_length": length, "do_eval": False}
    changes |= {f"{TRAIN}.validation_split": 0, "keep_best": None, "early_stopping": None, "eval_samples": None}
    if handlers := recipe.train_dataset.data_loader.options.get("handler"):
        changes[f"{LOADER}.handler"] = [each for each in handlers if each.get("type") != PACKER]
    try:
        return _surveyed(with_overrides(recipe, changes), chip, 1)
    except MissingInput as error:
        if not may_estimate:
            raise
        in_bytes = with_overrides(recipe, changes | {f"{TRAIN}.tokenizer": {"type": "ByteTokenizer"}})
        found = _surveyed(in_bytes, chip, _BYTES_A_TOKEN)
        logger.warning(f"The lengths of the samples are estimated from their bytes. {error}")
        return found


def _surveyed(recipe: Recipe, chip: str, units_a_token: int) -> Survey:
    job = meta_job(recipe, 1, chip)
    job.problems.raise_any()
    # The run says what it cuts and drops, at the length that is chosen for it.
    with silence():
        dataset = build_datasets(recipe, job.choice, job.task, _SAMPLE_SIZE, None)[0][TRAIN]
        dataset.load()
    summary, is_estimated = dataset.source.summary, units_a_token > 1
    if not summary.forms:
        length = dataset.shape.seq_length
        return Survey(whole_length(dataset) // units_a_token, length, length, length, is_estimated=is_estimated)
    _, _, nearly_all, longest = summary.percentiles().values()
    mean = sum(length * count for length, count in summary.lengths.items()) / summary.lengths.total()
    if is_estimated:
        mean, nearly_all, longest = (
            int(each / units_a_token) + _TEMPLATE_TOKENS for each in (mean, nearly_all, longest)
        )
    template = None if is_estimated else "chat" if dataset.loader.tokenizer().chat_template else "alpaca"
    return Survey(whole_length(dataset), mean, nearly_all, longest, dataset.shape.sequences, template, is_estimated)
