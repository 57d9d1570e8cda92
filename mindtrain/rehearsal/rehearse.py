"""Compiling a job for Ascend, one rank a pipeline stage, and reporting what the compiler planned."""

import logging
from pathlib import Path
from typing import Any

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import MindtrainError
from mindtrain.parallel.device import missing_speed_up_file
from mindtrain.rehearsal.aicpu import aicpu_operators
from mindtrain.rehearsal.card.toolkit import real_toolkit
from mindtrain.rehearsal.cost import count_graph, count_host_reads, count_runs_of_host_reads, read_compiler_log
from mindtrain.rehearsal.graph import RankGraph
from mindtrain.rehearsal.pairing import Transfer, by_graph, pairing_problems, read_transfers
from mindtrain.rehearsal.ranks import CompiledRank, Request, compile_ranks, saves_graphs
from mindtrain.rehearsal.timeline.estimate import estimate_step
from mindtrain.rehearsal.timeline.recording import FINAL_GRAPHS, remove_files
from mindtrain.training.job import Job
from mindtrain.training.run_folder import make_output_dir

logger = logging.getLogger(__name__)

# The dry run stops at the first allocation past its cap, so it gets one that nothing reaches.
_NO_CAP = "8000GB"


def for_ascend(recipe: Recipe) -> Recipe:
    if recipe.context.device_target != "Ascend" or recipe.context.mode != 0:
        logger.warning("Compiling for Ascend in graph mode, whatever the recipe's context says.")
    return with_overrides(recipe, {"context.device_target": "Ascend", "context.mode": 0})


def for_dry_run(recipe: Recipe, folder: Path) -> Recipe:
    """Send the compiler's files to `folder`, and set aside what cannot be compiled without a card."""
    changes: dict[str, Any] = {"output_dir": str(folder), "context.max_device_memory": _NO_CAP}
    changes["context.enable_compile_cache"] = False  # a cached graph's log does not say which kernels were selected
    paths = {
        "context.save_graphs_path": recipe.context.save_graphs_path,
        "context.ascend_config.parallel_speed_up_json_path": recipe.context.ascend_config.parallel_speed_up_json_path,
        "parallel.strategy_ckpt_config.load_file": recipe.parallel.strategy_to_load,
    }
    changes |= {key: str(Path(path).resolve()) for key, path in paths.items() if path}  # ranks work in `folder`
    if missing := missing_speed_up_file(recipe.context):
        logger.warning(f"Skipped parallel_speed_up_json_path: there is no file '{missing}'.")
        changes["context.ascend_config.parallel_speed_up_json_path"] = None
    if (level := recipe.context.jit_config.jit_level) != "O0" and not real_toolkit():
        logger.warning(f"Skipped jit_level {level}: the stand-in toolkit compiles only at O0.")
        changes["context.jit_config.jit_level"] = "O0"
    return with_overrides(recipe, changes)


def _graph_files(compiled: CompiledRank, recipe: Recipe) -> dict[str, Path]:
    """Return a rank's graphs by name, in the order in which the dry run calls them."""
    if recipe.predicts:
        files = {"prefill" if compiled.decode_graph else "predict": compiled.graph, "decode": compiled.decode_graph}
    else:
        files = {"train": compiled.graph if recipe.trains else None, "eval": compiled.evaluation_graph}
    return {name: path for name, path in files.items() if path}


def _pair_transfers(job: Job, planned: list[CompiledRank]) -> dict[int, dict[str, int]]:
    """Raise unless the stages' Sends and Receives pair up. Return how many were paired, by stage and graph."""
    layout = job.layout
    if len(planned) < 2:
        return {}
    stages: dict[int, dict[str, list[Transfer]]] = {}
    for compiled in planned:
        if not compiled.launches:
            logger.warning(f"Sends and Receives were not paired: rank {compiled.rank} left no record of launching any.")
            return {}
        graphs = {name: RankGraph(path).operations() for name, path in _graph_files(compiled, job.recipe).items()}
        stages[layout.stage_of(compiled.rank)] = by_graph(read_transfers(compiled.launches, layout.stage_ranks), graphs)
    problems = [
        problem
        for name in _graph_files(planned[0], job.recipe)
        for problem in pairing_problems(name, {stage: transfers[name] for stage, transfers in stages.items()})
    ]
    if problems:
        raise MindtrainError(*problems)
    return {
        stage: {name: sum(each.peer in stages for each in transfers) for name, transfers in own.items()}
        for stage, own in stages.items()
    }


def _estimate(job: Job, chip: str, planned: list[CompiledRank], trace: Path) -> dict[str, Any] | None:
    trace.unlink(missing_ok=True)
    records = {compiled.rank: compiled.record for compiled in planned if compiled.record}
    if len(records) < len(planned):
        logger.warning("The step's time was not estimated: the dry run left no record of its launches and graphs.")
        return None
    try:
        return estimate_step(job, chip, records, trace)
    except MindtrainError as error:  # the compiler's own figures still stand
        logger.warning(f"The step's time was not estimated. {error}")
        return None
    finally:
        for record in () if saves_graphs(job.recipe) else records.values():
            remove_files(record, FINAL_GRAPHS)


def rehearse(job: Job, chip: str, stages: list[int] | None = None) -> list[dict[str, Any]]:
    """Return the figures of each stage's first rank, without the cost of a timeline."""
    return _rehearse(job, chip, stages, estimates=False)["ranks"]


def rehearse_and_estimate(job: Job, chip: str, stages: list[int] | None = None) -> dict[str, Any]:
    """Return those figures as `ranks`, and a training step's timeline as `estimated_step`."""
    return _rehearse(job, chip, stages, estimates=job.recipe.trains)


def _rehearse(job: Job, chip: str, stages: list[int] | None, estimates: bool) -> dict[str, Any]:
    layout = job.layout
    folder = (make_output_dir(job.recipe) / "rehearsal").resolve()
    rates = job.rates().tolist() if job.recipe.trains else []
    request = Request(
        recipe=for_dry_run(job.recipe, folder), devices=layout.ranks, chip=chip, rows=job.rows, rates=rates
    )
    ranks = [stage * layout.stage_ranks for stage in sorted(set(stages or range(layout.pp)))]
    has_varying_sizes = layout.ep > 1
    planning = request.model_copy(update={"plans_memory": True, "records_step": estimates})
    planned = compile_ranks(planning, ranks, folder / "balanced" if has_varying_sizes else folder)
    # Only this compile goes through the back end. Experts' loads do not change what crosses between stages.
    paired = _pair_transfers(job, planned)
    estimate = _estimate(job, chip, planned, folder / "estimated_timeline.json") if estimates else None
    waits = {stage["stage"]: stage.pop("host_waits") for stage in estimate["stages"]} if estimate else {}
    offloaded = {stage["stage"]: stage.pop("offloaded_mib") for stage in estimate["stages"]} if estimate else {}
    figures = []
    for compiled, real in zip(planned, compile_ranks(request, ranks, folder) if has_varying_sizes else planned):
        for note in compiled.notes:
            logger.warning(note)
        logged = read_compiler_log(compiled.log.read_text(errors="replace"))
        on_aicpu = aicpu_operators(logged["slow_operators"], chip)
        # With evenly loaded experts there are no sizes to read back, so this is counted in the real graph.
        host_reads = count_host_reads(RankGraph(real.graph))
        host_waits = waits.get(layout.stage_of(compiled.rank))
        if host_waits is not None and has_varying_sizes:
            with_sizes, without = (count_runs_of_host_reads(RankGraph(each.graph)) for each in (real, compiled))
            host_waits += with_sizes - without
        figures.append(
            {
                "rank": compiled.rank,
                "stage": layout.stage_of(compiled.rank),
                **logged,
                **count_graph(RankGraph(compiled.graph)),
                "slow_operators": [name for name in logged["slow_operators"] if name not in on_aicpu],
                "aicpu_operators": on_aicpu,
                "host_operators": sorted({*logged["host_operators"], *host_reads}),
                "host_reads": host_reads,
                "host_waits": host_waits,
                "offloaded_mib": offloaded.get(layout.stage_of(compiled.rank)),
                "paired_transfers": paired.get(layout.stage_of(compiled.rank), {}),
                "graph": str(real.graph),
            }
        )
        if real.decode_graph:
            figures[-1]["decode"] = count_graph(RankGraph(real.decode_graph)) | {"graph": str(real.decode_graph)}
    return {"ranks": figures, "estimated_step": estimate}
