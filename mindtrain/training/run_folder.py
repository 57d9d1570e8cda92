"""What a run keeps in `output_dir`, apart from its checkpoints."""

import contextlib
import fcntl
import itertools
import json
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import SoftFileLock, Timeout

from mindtrain.checkpoint import run_files, store
from mindtrain.checkpoint.manifest import write_atomically
from mindtrain.checkpoint.results import step_of
from mindtrain.config.recipe import dump_recipe
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError

logger = logging.getLogger(__name__)

_BY_STEP = ("answers", "samples")
"""The folders that get a file at each evaluation."""


def make_output_dir(recipe: Recipe) -> Path:
    try:
        recipe.output_path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output_dir: cannot create '{recipe.output_dir}': {error.strerror}.") from None
    return recipe.output_path


def output_dir_problems(recipe: Recipe) -> list[str]:
    """Check that `output_dir` can be written, by making a temporary file.

    Permission bits do not show a read-only mount.
    """
    output = recipe.output_path.absolute()
    for folder in [output, output / store.FOLDER][: 1 + recipe.trains]:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            return [f"output_dir: '{recipe.output_dir}' cannot be a folder, because a file is in the way."]
        try:
            tempfile.TemporaryFile(dir=nearest, prefix=".").close()
        except OSError as error:
            return [f"output_dir: cannot write to {nearest}: {error.strerror}."]
    return []


def as_json(values: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so those are written as null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()})


class RunFolder:
    """A run's `output_dir`.

    Any rank may read it. Only rank 0 writes to it, except that the run's id is written on every disk.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.path = recipe, recipe.output_path
        self.metrics, self._recipe_file = self.path / run_files.METRICS, self.path / run_files.RECIPE
        self._run_file, self._lock_file = self.path / store.RUN_ID, self.path / ".lock"

    @contextlib.contextmanager
    def locked(self, only_looking: bool = False) -> Iterator[None]:
        """Lock the folder against other runs. The system releases the lock however the process ends.

        With `only_looking`, the lock is shared, so that all ranks can check at once that no run holds the folder. This
        calls flock itself, because filelock's FileLock has no shared mode.
        """
        if problems := output_dir_problems(self.recipe):
            raise InputError(*problems)
        make_output_dir(self.recipe)
        with self._lock_file.open("a+") as file, contextlib.ExitStack() as held:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if only_looking else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"output_dir: another run is using '{self.path}' right now.") from None
            except OSError:
                if not only_looking:
                    held.enter_context(self._claim())
            yield

    def _claim(self) -> contextlib.AbstractContextManager[object]:
        """Lock the folder on a file system without flock, by creating a file that names this process and its host.

        If the process dies, only a run on the same host can tell, and so take the lock over.
        """
        claim = self.path / ".claim"
        try:
            return SoftFileLock(claim).acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"output_dir: another run is using '{self.path}'. If it has ended, on another node, delete {claim}."
            ) from None

    @property
    def last_run(self) -> str | None:
        """The id of the run that the metrics here belong to."""
        return store.last_run(self.path)

    def begin(self, run: str, step: int, sizes: dict[str, Any]) -> None:
        """Prepare the folder for `run` to go on after `step`.

        Metrics of later steps are removed. If the metrics are another run's, they and its other records are
        renamed with a number.
        """
        lines = self.metrics.read_text(encoding="utf-8", errors="replace").splitlines() if self.metrics.exists() else []
        if lines and self.last_run != run:
            number = next(n for n in itertools.count(1) if not self.metrics.with_suffix(f".{n}.jsonl").exists())
            for file in filter(Path.exists, (self.path / name for name in (*run_files.RECORDS, *_BY_STEP))):
                file.rename(file.with_suffix(f".{number}{file.suffix}"))
            logger.info(f"An earlier run's metrics are kept as {self.metrics.with_suffix(f'.{number}.jsonl')}.")
            lines = []
        if step == 0:
            (self.path / run_files.FIRST_EVALUATION).unlink(missing_ok=True)
        for file in [file for name in _BY_STEP for file in (self.path / name).glob("step_*.jsonl")]:
            if (its_step := file.stem.removeprefix("step_")).isdecimal() and (step == 0 or int(its_step) > step):
                file.unlink()
        write_atomically(self.metrics, "".join(f"{line}\n" for line in lines if step_of(line) <= step))
        self.name_run(run)
        write_atomically(self._recipe_file, dump_recipe(self.recipe))
        self.write(run_files.SIZES, as_json(sizes))

    def write(self, name: str, line: str) -> None:
        write_atomically(self.path / name, f"{line}\n")

    def name_run(self, run: str) -> None:
        write_atomically(self._run_file, f"{run}\n")

    def append(self, values: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(as_json(values) + "\n")
