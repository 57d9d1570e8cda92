"""Reading a run's output files.

The run may have finished, be still going, or have been killed in the middle of a line.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from mindtrain.checkpoint import run_files
from mindtrain.checkpoint.description import Description, read_description
from mindtrain.checkpoint.outcome import Outcome, read_outcome
from mindtrain.errors import InputError
from mindtrain.report.samples import Sample, read_samples, sample_files
from mindtrain.report.series import Points, Series
from mindtrain.training.operator_times import SUMMARY, Profile

_LARGEST_STEP = 2**53
"""The charts hold steps as floats."""


@dataclass
class Run:
    name: str
    is_latest: bool = True
    """Whether the folder is still this run's. An earlier run's files have a number."""
    model: Description | None = None
    outcome: Outcome | None = None
    series: dict[str, Series] = field(default_factory=dict)
    expert_load: tuple[int, dict[str, list[float]]] | None = None
    """The last step that logged the experts' loads, and those loads for each layer."""
    evaluation: dict[str, float] = field(default_factory=dict)
    """The results of `run_mode: eval`."""
    recipe: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    profiles: list[Profile] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def points(self, name: str) -> Points:
        return self.series.get(name, Series()).points()

    @property
    def last_step(self) -> int:
        return max((int(self.points(name).steps[-1]) for name in self.series), default=0)


def read_run(place: Path) -> Run:
    """`place` is an output_dir, or one of its metrics files."""
    metrics = place if place.is_file() else place / run_files.METRICS
    folder, is_latest = metrics.parent, metrics.name == run_files.METRICS
    if not metrics.is_file() and not (folder / "eval.json").is_file():
        raise InputError(f"{place}: there is no {run_files.METRICS} here. Give a run's output_dir.")
    run = Run(str(folder if is_latest else place), is_latest)
    try:
        if (first := _beside(metrics, run_files.FIRST_EVALUATION)).is_file():
            _add(run, 0, _parsed(first.read_bytes()))
        if metrics.is_file():
            _read_metrics(metrics, run)
        run.recipe = _read_recipe(_beside(metrics, run_files.RECIPE), run)
        if (sizes := _beside(metrics, run_files.SIZES)).is_file():
            run.sizes = _numbers(_parsed(sizes.read_bytes()))
            run.model = read_description(sizes)
        if (outcome := _beside(metrics, run_files.OUTCOME)).is_file():
            run.outcome = read_outcome(outcome)
        if is_latest and (folder / "eval.json").is_file():
            run.evaluation = _numbers(_parsed((folder / "eval.json").read_bytes()))
        if is_latest:
            _read_profiles(folder, run)
        _read_samples(metrics, run)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    if any([run.series.pop("virtual", None), run.evaluation.pop("virtual", None)]):
        run.notes.append("It ran on virtual cards, so its times are the host's, and say nothing of an NPU's.")
    if not (run.series or run.evaluation or run.outcome):
        raise InputError(f"{metrics} has no steps yet.")
    return run


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except ValueError:
        return {}
    return values if isinstance(values, dict) else {}


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    numbers = {name: value for name, value in values.items() if value is None or isinstance(value, int | float)}
    return {name: float(v) if v is not None and abs(v) < 1e300 else math.nan for name, v in numbers.items()}


def _beside(metrics: Path, name: str) -> Path:
    """Return another of the same run's files. Those of an earlier run all have one number before their suffix."""
    file = metrics.with_name(name)
    return file.with_suffix("".join(metrics.suffixes[:-1]) + file.suffix)


def _read_metrics(path: Path, run: Run) -> None:
    skipped = 0
    with path.open("rb") as lines:
        for values in map(_parsed, filter(bytes.strip, lines)):
            if not isinstance(step := values.pop("step", None), int) or abs(step) > _LARGEST_STEP:
                skipped += 1
                continue
            _add(run, step, values)
            if isinstance(load := values.get("expert_load"), dict) and load and all(map(_is_row, load.values())):
                run.expert_load = (step, load)
    if skipped:
        run.notes.append(f"{skipped} line(s) of {path.name} could not be read, and are left out.")


def _add(run: Run, step: int, values: dict[str, Any]) -> None:
    for name, value in _numbers(values).items():
        if name not in run.series:
            run.series[name] = Series()
        run.series[name].add(step, value)


def _read_samples(metrics: Path, run: Run) -> None:
    evaluated = {int(step) for name in run.series if name.startswith("eval_") for step in run.points(name).steps}
    best = run.outcome.best.step if run.outcome and run.outcome.best else None
    files = sample_files(_beside(metrics, "samples"), evaluated, best)
    if run.evaluation and (of_evaluation := metrics.with_name("samples.jsonl")).is_file():
        files[None] = of_evaluation
    run.samples = read_samples(files, run.notes)


def _is_row(values: Any) -> bool:
    return (
        isinstance(values, list) and bool(values) and all(isinstance(v, int | float) and 0 <= v < 1e9 for v in values)
    )


def _read_recipe(path: Path, run: Run) -> dict[str, str]:
    try:
        return dict(_flattened(yaml.safe_load(path.read_bytes()))) if path.is_file() else {}
    except (yaml.YAMLError, RecursionError):
        run.notes.append(f"{path.name} could not be read.")
        return {}


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, str(value)


def _read_profiles(folder: Path, run: Run) -> None:
    """Read the run's profiles, and skip any that an earlier run left in the same folder."""
    run_id = (folder / "run_id").read_text(errors="replace").strip() if (folder / "run_id").is_file() else ""
    root = Path(run.recipe.get("profile_output") or folder).expanduser()
    for path in root.glob(f"profile/rank_*/{SUMMARY}"):
        try:
            profile = Profile.model_validate_json(path.read_bytes())
        except ValidationError:
            run.notes.append(f"{path} could not be read.")
            continue
        if profile.run == run_id and profile.operators:
            run.profiles.append(profile)
    run.profiles.sort(key=lambda profile: profile.rank)
