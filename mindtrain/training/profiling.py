"""MindSpore's profiler, switched on for the recipe's steps and no others."""

import contextlib
import csv
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindspore import profiler

from mindtrain import internals
from mindtrain.config.sections import Recipe
from mindtrain.heartbeat import phase
from mindtrain.training.job import Job
from mindtrain.training.operator_times import SUMMARY, Profile, read_operators

logger = logging.getLogger(__name__)

_REFUSED_IN_A_PATH = re.compile(r"[^./_\-\s~0-9a-zA-Z\u4e00-\u9fa5]")


def _profile_folder(recipe: Recipe) -> Path:
    return Path(recipe.profile_output or recipe.output_dir).expanduser() / "profile"


def profile_problems(job: Job) -> list[str]:
    recipe, found = job.recipe, []
    if recipe.profile and recipe.trains and not job.is_estimated and recipe.profile_start_step > job.total_steps:
        found.append(f"profile_start_step: it is {recipe.profile_start_step}, but the run has {job.total_steps} steps.")
    if recipe.profile and recipe.profile_rank_ids and min(recipe.profile_rank_ids) >= job.layout.ranks:
        found.append(f"profile_rank_ids: none of them is among the job's {job.layout.ranks} rank(s).")
    # MindSpore would raise only at the first profiled step.
    folder = _profile_folder(recipe).resolve()
    if recipe.profile and not recipe.predicts and (refused := _REFUSED_IN_A_PATH.search(str(folder))):
        found.append(
            f"profile_output: MindSpore's profiler cannot write to {folder}, because of the '{refused[0]}'. "
            "Name a folder whose path has only letters, digits, spaces and . _ - ~ in it."
        )
    return found


class StepProfiler:
    """Steps count from 1 here, as in the recipe. `done` of `total` steps were run before this process started."""

    def __init__(self, job: Job, rank: int, done: int, total: int) -> None:
        recipe, self.layout = job.recipe, job.layout
        self.recipe, self.rank = recipe, rank
        self.on_ascend = recipe.context.device_target == "Ascend"
        last = min(recipe.profile_stop_step, total) if recipe.profile else 0
        self.steps = range(max(recipe.profile_start_step, done + 1), last + 1)
        if recipe.profile and not self.steps:
            logger.warning(f"profile: the run goes on after step {done}, so none of the chosen steps is left.")
        stage_leads = range(0, self.layout.ranks, self.layout.stage_ranks) if recipe.profile_pipeline else ()
        chosen = {*recipe.profile_rank_ids, *stage_leads}
        self.records = bool(self.steps) and (rank in chosen or not chosen)
        self.folder = _profile_folder(recipe) / f"rank_{rank}"
        self._recording: Any = None
        self._earlier = set(self.folder.glob("*_ascend_ms"))

    def needs_pause_at(self, step: int) -> bool:
        """Profiled steps run one at a time, because steps that are queued together look like one in the trace."""
        return step in self.steps or step + 1 in self.steps

    @contextlib.contextmanager
    def from_start_up(self) -> Iterator[None]:
        """Wrap the whole run. With `init_start_profile`, compiling and loading are recorded as step 0."""
        if self.records and self.recipe.init_start_profile:
            if self.recipe.profile_start_step == 1:
                self._start(self.steps.start - 1)
            else:
                logger.warning("init_start_profile only takes effect with profile_start_step 1.")
        try:
            yield
        finally:
            self._stop()

    @contextlib.contextmanager
    def around(self, step: int) -> Iterator[None]:
        if not (self.records and step in self.steps):
            yield
            return
        if self._recording is None:
            self._start(step)
        else:
            self._recording.step()
        self._last = step
        yield
        if step == self.steps[-1]:
            self._stop()

    def _start(self, first: int) -> None:
        recipe, layout = self.recipe, self.layout
        level = max(recipe.profile_level, int(recipe.profile_communication))  # Level 0 has no communication data.
        self._last = first
        self._recording = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.NPU] * self.on_ascend],
            with_stack=recipe.with_stack,
            profile_memory=recipe.profile_memory,
            start_profile=False,
            schedule=profiler.schedule(wait=0, active=self.steps.stop - first, repeat=1, skip_first=first),
            on_trace_ready=profiler.tensorboard_trace_handler(str(self.folder.absolute())),
            # Despite its name, this class is in MindSpore's public API.
            experimental_config=internals.ProfilerOptions(
                profiler_level=profiler.ProfilerLevel[f"Level{level}"],
                aic_metrics=profiler.AicoreMetrics.PipeUtilization if level else profiler.AicoreMetrics.AiCoreNone,
                data_simplification=recipe.data_simplification,
                mstx=recipe.mstx,
            ),
        )
        self._recording.start()
        for _ in range(first):  # This makes the trace number its steps as the metrics do.
            self._recording.step()
        # MindStudio Insight groups the ranks by these.
        degrees = {
            "tensor_model": layout.mp,
            "pipeline_model": layout.pp,
            "expert_model": layout.ep,
            "data": layout.dp,
            "context": layout.cp,
        }
        sizes = {f"{name}_parallel_size": degree for name, degree in degrees.items()}
        described = sizes | {"sequence_parallel": layout.sequence_parallel, "world_size": layout.ranks}
        self._recording.add_metadata_json("distributed_args", json.dumps(described))

    def _stop(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            with phase("analysing the profile"):
                recording.stop()

    def summarise(self, run: str) -> None:
        """Write the operators' times beside the trace, and log the slowest."""
        self._stop()
        if not self.records:
            return
        recorded = set(self.folder.glob("*_ascend_ms")) - self._earlier
        try:
            operators = [found for folder in recorded for found in read_operators(folder, self.on_ascend)]
        except (OSError, csv.Error, KeyError, ValueError) as error:  # This must not prevent the last save.
            logger.warning(f"profile: cannot read the operator times in {self.folder}: {error!r}.")
            return
        if not operators:
            logger.warning(f"profile: MindSpore's profiler left no operator times in {self.folder}.")
            return
        steps = {"first_step": self.steps.start, "last_step": self._last}
        summary = Profile(run=run, rank=self.rank, operators=operators, **steps)
        (self.folder / SUMMARY).write_text(summary.model_dump_json())
        logger.info(
            f"Top operators of steps {self.steps.start} to {self._last}, from {self.folder}:\n{summary.table()}"
        )
