"""The checkpoint format, which docs/checkpoints.md describes: shards, and a manifest that completes them."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import xxhash
from pydantic import BaseModel, ValidationError

from mindtrain.checkpoint.outcome import Best
from mindtrain.errors import InputError
from mindtrain.models.adaptation import Adaptation
from mindtrain.parallel.slices import Region

VERSION = 2
MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"


class Piece(BaseModel):
    file: str
    region: Region
    bytes: int
    xxh3_64: str
    largest: float = 0
    """Of a trained weight, the largest magnitude here. A NaN counts as float32's largest number."""


class Entry(BaseModel):
    shape: tuple[int, ...]
    pieces: list[Piece]


class Pace(BaseModel):
    """After the global batch has changed, the schedule goes on counting steps of the first one."""

    first_batch: int
    step_offset: int = 0
    update_offset: int = 0
    """After N steps, or N updates, the run has been through offset + N x global batch rows."""


class Health(BaseModel):
    """What the losses so far say of the run."""

    losses_seen: int = 0
    first_loss: float = 0
    level: float = 0
    best_level: float = 0
    """A running mean of the loss, and its lowest value."""
    raised_since: int | None = None
    """From this step on, the loss has been well above the best level."""
    diverged_since: int | None = None
    """From this step on, the loss has not been finite, or has been far worse than guessing."""


class Ranking(BaseModel):
    """What `keep_best` and `early_stopping` have found in the evaluations so far."""

    figure: str
    greater_is_better: bool
    data: str
    """A fingerprint of the evaluation's rows."""
    since: int = 0
    """The step at which this ranking began. A resumed run begins another if it cannot go on with the last."""
    first: float | None = None
    """The figure of the starting weights."""
    best: Best | None = None
    mark: float | None = None
    evaluations_waited: int = 0
    """The last value that improved by more than `min_delta`, and how many evaluations have followed it."""

    @property
    def measure(self) -> tuple[str, bool, str]:
        """Two evaluations can be compared only if this is the same for both."""
        return self.figure, self.greater_is_better, self.data


class Progress(BaseModel):
    """The seed and these counters fix all that is random, so no generator has a state to save."""

    step: int
    passes: int
    row: int
    """The next step starts at this row of the order for pass number `passes`, both from 0."""
    seed: int
    global_batch: int
    dataset: str
    """A fingerprint of the training rows."""
    scalars: dict[str, float]
    """The update count and the loss scale's state."""
    pace: Pace | None = None
    health: Health = Health()
    ranking: Ranking | None = None


class ModelRecord(BaseModel):
    """What an export needs, so that a checkpoint is enough without its recipe."""

    architecture: str
    config_type: str
    settings: dict[str, Any]
    seq_length: int
    pretrained_model_dir: str = ""
    published: dict[str, Any] = {}
    generation: dict[str, Any] = {}
    special_ids: dict[str, int | None] = {}
    task: dict[str, Any] | None = None
    """The recipe's `task` with its defaults, or None where that follows from the architecture."""
    end_token_ids: list[int] = []
    """Those that ended the taught turns, which need not be the tokenizer's EOS."""
    adaptation: Adaptation = Adaptation()


class Origin(BaseModel):
    """Where a run's starting weights are."""

    key: str = ""
    name: str = ""
    """The recipe's key, and a path or a hub name. Both are empty for random weights."""
    seed: int = 0
    strategy: str = ""
    """The recipe's src_strategy_path_or_dir."""


class BaseRecord(BaseModel):
    """The frozen weights that an adapter's checkpoint leaves out. `identity.py` works out the two checksums."""

    origin: Origin
    fingerprint: str
    total: str


class ReferenceRecord(BaseModel):
    """The reference model of a task such as DPO. Its log-probabilities are the tensors called reference/DATA."""

    fingerprint: str
    place: str
    """Where its weights were when the run began."""


class Manifest(BaseModel):
    format: Literal["mindtrain-checkpoint"] = "mindtrain-checkpoint"
    version: int = VERSION
    run: str
    """Names the run, and stays the same when that is resumed."""
    saved_at: float
    is_interim: bool = False
    """No monitor asked for this step, so the checkpoint is kept only until there is a newer one."""
    progress: Progress
    model: ModelRecord
    optimizer: dict[str, Any] = {}
    base: BaseRecord | None = None
    reference: ReferenceRecord | None = None
    tensors: dict[str, Entry]


class _Versioned(BaseModel):
    format: Literal["mindtrain-checkpoint"]
    version: int
    checksum: str | None = None


def _checksum(text: str | bytes) -> str:
    """Of the values, so that a tool which only reformats the JSON does no damage."""
    values = json.loads(text, parse_int=float)
    values.pop("checksum", None)
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def save_manifest(path: Path, manifest: Manifest) -> None:
    text = manifest.model_dump_json()
    write_atomically(path, f'{text.removesuffix("}")},"checksum":"{_checksum(text)}"}}')


def read_manifest(path: Path) -> Manifest:
    try:
        text = path.read_bytes()
        header = _Versioned.model_validate_json(text)
        if (version := header.version) > VERSION:
            raise NewerFormat(
                f"{path} is in checkpoint format {version}, and this release reads up to {VERSION}. Upgrade mindtrain."
            )
        if (version > 1 or header.checksum) and header.checksum != _checksum(text):
            raise InputError(f"{path} is damaged: it does not match its checksum.")
        return Manifest.model_validate_json(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except ValidationError:
        raise InputError(f"{path} is damaged, or is not a checkpoint's manifest.") from None


class NewerFormat(InputError):
    """Unlike damage, this is no reason to fall back on an older checkpoint."""


def write_atomically(path: Path, text: str) -> None:
    """After a crash, `path` is either absent or whole."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
