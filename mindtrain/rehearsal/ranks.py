"""Compiling ranks of a job, each in a child process under MindSpore's dry run."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError
from mindtrain.machine import usable_cores
from mindtrain.rehearsal.card.toolkit import compiler_environment
from mindtrain.rehearsal.timeline import recording
from mindtrain.rows import RowShape

_KERNEL_SELECTION_LOG = "13000"
_FALL_BACK_LOG = "{DEVICE:1}"  # an operator's fall-back to the CPU is logged only at INFO
_MAX_PROCESSES = 4


class Request(BaseModel):
    recipe: Recipe
    devices: int
    chip: str
    rows: RowShape
    rates: list[float]
    plans_memory: bool = False
    """Also select kernels and go through a step's allocations, rather than stop after partitioning."""
    records_step: bool = False
    """Also keep what the timeline reads."""


class CompiledRank(BaseModel):
    rank: int
    graph: Path
    log: Path
    evaluation_graph: Path | None = None
    decode_graph: Path | None = None
    launches: Path | None = None
    """The dry run's record of the communication that it launched, if there was any."""
    record: Path | None = None
    """The folder that has a training step's launches and final graphs, for the timeline."""
    notes: list[str] = []
    refusals: list[str] = []


def compile_ranks(request: Request, ranks: Sequence[int], folder: Path) -> list[CompiledRank]:
    environment = {name: value for name, value in compiler_environment().items() if not _is_launcher_variable(name)}
    environment |= {
        "MS_SIMULATION_LEVEL": "1" if request.plans_memory else "0",
        "RANK_SIZE": str(request.devices),
        "GLOG_v": "2",  # the peak is printed as a warning
        "GLOG_logtostderr": "1",
        "VLOG_v": _KERNEL_SELECTION_LOG,
        "MS_OM_PATH": str(folder),
    }
    if request.plans_memory:
        environment["MS_SUBMODULE_LOG_v"] = _FALL_BACK_LOG
    # The dry run puts its record of launches wherever graphs would be saved.
    saved_graphs = folder / environment.setdefault("MS_DEV_SAVE_GRAPHS_PATH", str(folder))
    if request.recipe.context.save_graphs:
        saved_graphs = folder / request.recipe.context.save_graphs_path
    folder.mkdir(parents=True, exist_ok=True)
    adds_graphs = request.records_step and not saves_graphs(request.recipe)

    def compile_rank(rank: int) -> CompiledRank:
        result, log = folder / f"rank_{rank}.json", folder / f"rank_{rank}.log"
        record = recording.rank_folder(saved_graphs, rank, request.devices)
        launches = record / recording.COMMUNICATION
        result.unlink(missing_ok=True)
        if request.plans_memory:
            recording.remove_files(record, recording.COMMUNICATION, recording.ORDER, recording.FINAL_GRAPHS)
        with contextlib.ExitStack() as stack, log.open("wb") as output:
            variables = stack.enter_context(recording.saving_final_graphs(record)) if adds_graphs else {}
            finished = subprocess.run(
                [sys.executable, "-m", "mindtrain.rehearsal.worker", str(result)],
                input=request.model_dump_json(by_alias=True).encode(),
                env=environment | variables | {"RANK_ID": str(rank)},
                stdout=output,
                stderr=output,
            )
        if finished.returncode:
            raise MindtrainError(f"Rank {rank} did not compile: {_cause(log, finished.returncode)} Its log is {log}.")
        compiled = CompiledRank.model_validate_json(result.read_bytes())
        if compiled.refusals:
            raise InputError(*compiled.refusals)
        if request.plans_memory and launches.exists():
            compiled.launches = launches
        if request.records_step and (record / recording.ORDER).exists() and any(record.glob(recording.FINAL_GRAPHS)):
            compiled.record = record
        return compiled

    with ThreadPoolExecutor(min(usable_cores(), _MAX_PROCESSES)) as pool:
        try:
            return list(pool.map(compile_rank, ranks))
        finally:
            pool.shutdown(cancel_futures=True)


def saves_graphs(recipe: Recipe) -> bool:
    """Return whether the user asked for the compiler's graphs. They are then neither filtered nor removed."""
    return bool(recipe.context.save_graphs) or os.environ.get("MS_DEV_SAVE_GRAPHS", "0") != "0"


def _is_launcher_variable(name: str) -> bool:
    return name.startswith(("MS_ROLE", "MS_SCHED_", "MS_WORKER_NUM", "MS_NODE_ID", "RANK_TABLE_FILE"))


def _cause(log: Path, exit_code: int) -> str:
    raised = re.findall(r"^\w+(?:Error|Exception): .*", log.read_text(errors="replace"), re.MULTILINE)
    return raised[-1][:500] if raised else f"it ended with code {exit_code}."
