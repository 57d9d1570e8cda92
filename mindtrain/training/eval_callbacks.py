"""`eval_callbacks`: what is called before and after each evaluation, whether or not the run trains."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mindtrain import registry
from mindtrain.checkpoint.mirror import upload_address
from mindtrain.config.schema import Component
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, Problems
from mindtrain.parallel.host_group import HostGroup

if TYPE_CHECKING:
    from mindtrain.training.job import Job

_UPLOADER = "ObsMonitor"


@dataclass(frozen=True)
class EvalRun:
    """What a callback is told of an evaluation."""

    job: "Job"
    rank: int
    step: int
    """The number of steps that this run has trained, which is 0 with `run_mode: eval`."""

    @property
    def output_dir(self) -> Path:
        return self.job.recipe.output_path

    @property
    def answers_file(self) -> Path:
        """Where the generated answers go, if a metric needs any."""
        return self.output_dir / (f"answers/step_{self.step}.jsonl" if self.job.recipe.trains else "answers.jsonl")


class EvalCallback:
    """Every rank calls these hooks."""

    def on_eval_begin(self, run: EvalRun) -> None:
        """Called once the weights are in place, before the first batch."""

    def on_eval_end(self, run: EvalRun, figures: Mapping[str, float]) -> None:
        """Called once rank 0 has written the figures, which are named as in eval.json."""


class EvalCallbacks(list[EvalCallback]):
    """The recipe's, in order. `ObsMonitor` is not among them, because the run's one uploader does its work."""

    def __init__(self, recipe: Recipe) -> None:
        sections = _sections(recipe) if recipe.evaluates or recipe.predicts else {}
        super().__init__(registry.build("callback", own, key) for key, own in sections.items() if own.type != _UPLOADER)
        self.uploads = len(self) < len(sections)

    def begin(self, run: EvalRun, hosts: HostGroup) -> None:
        for callback in self:
            with hosts.together():
                callback.on_eval_begin(run)

    def end(self, run: EvalRun, figures: Mapping[str, float], hosts: HostGroup) -> None:
        for callback in self:
            hosts.wait_for_all()  # Rank 0 may still be writing the figures.
            with hosts.together():
                callback.on_eval_end(run, figures)


def eval_callback_problems(recipe: Recipe) -> list[str]:
    problems = Problems()
    for key, section in _sections(recipe).items():
        with problems.collect():
            registry.options("callback", section, key)
            if recipe.evaluates:
                _require_usable(recipe, key, section)
    return problems.found


def _sections(recipe: Recipe) -> dict[str, Component]:
    return {f"eval_callbacks.{index}": section for index, section in enumerate(recipe.eval_callbacks)}


def _require_usable(recipe: Recipe, key: str, section: Component) -> None:
    if section.type != _UPLOADER:
        if not issubclass(registry.lookup("callback", section.type, key), EvalCallback):
            raise InputError(
                f"{key}.type: {section.type} has no hook for an evaluation, so it would never be called. Move it to "
                "callbacks, or derive it from mindtrain.training.eval_callbacks.EvalCallback."
            )
        return
    _, address = upload_address(recipe) or ("", "")
    for name, value in section.options.items():
        if value and not (name == "target_dir" and str(value).rstrip("/") == address.rstrip("/")):
            raise InputError(
                f"{key}.{name}: here {_UPLOADER} uploads after each evaluation, to the run's one address. "
                f"Give this key to the {_UPLOADER} in callbacks."
            )
