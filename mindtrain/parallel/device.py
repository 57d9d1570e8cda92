"""Handing a recipe's `context` and `parallel` sections to MindSpore, and joining the other ranks."""

import contextlib
import json
import logging
import os
import tempfile
from pathlib import Path

import mindspore as ms
from mindspore import communication

from mindtrain import cann, internals
from mindtrain.config.offload import memory_optimize_level
from mindtrain.config.parallelism import DATA_PARALLEL, SEMI_AUTO_PARALLEL
from mindtrain.config.sections import Context, Recipe
from mindtrain.errors import InputError
from mindtrain.heartbeat import phase, waiting_for_ranks
from mindtrain.machine import usable_cores
from mindtrain.parallel.cards import CardMemory, full_chip_name
from mindtrain.parallel.host_group import ALONE, HostGroup
from mindtrain.parallel.layout import Layout, launched_ranks, plan_layout
from mindtrain.parallel.leaving import leave_cluster_at_exit
from mindtrain.parallel.overlap import own_options, speed_up_options
from mindtrain.parallel.slices import CompiledSplit

logger = logging.getLogger(__name__)


def ascend_count() -> int:
    return ms.device_context.ascend.device_count() if ms.device_context.ascend.is_available() else 0


def has_ascend() -> bool:
    return ascend_count() > 0


def ascend_name() -> str:
    """Return the chip's full name, such as Ascend910B3. The dry run has no chip, and so no name."""
    return ms.hal.get_device_name(0, "Ascend") if has_ascend() else ""


def known_chip() -> str | None:
    """Return the name of this machine's chip, if it has one whose memory is known."""
    with contextlib.suppress(InputError):
        return full_chip_name(ascend_name())
    return None


def device_problems(context: Context) -> list[str]:
    if context.device_target != "Ascend":
        return []
    if not has_ascend():
        # Without CANN, MindSpore cannot see the cards that a machine does have.
        advice = cann.advice()
        finding = f"MindSpore finds no Ascend NPU. {advice}" if advice else "this machine has no Ascend NPU."
        return [
            f"context.device_target: {finding} Train here with --device_target CPU, "
            "run a small job on virtual cards with --virtual, or compile one of any size with `mindtrain rehearse`."
        ]
    return speed_up_problems(context)


def speed_up_problems(context: Context) -> list[str]:
    if missing := missing_speed_up_file(context):
        return [f"context.ascend_config.parallel_speed_up_json_path: there is no file '{missing}'."]
    try:
        own_options(context)
    except InputError as error:
        return list(error.problems)
    return []


def missing_speed_up_file(context: Context) -> str | None:
    path = context.ascend_config.parallel_speed_up_json_path
    return path if path and not Path(path).is_file() else None


_has_joined = False


def join_ranks(recipe: Recipe, layout: Layout) -> int:
    """Open this process's device, wait for the job's other processes, and return its rank. A process joins once."""
    global _has_joined
    context = recipe.context
    on_ascend = context.device_target == "Ascend"
    ms.set_context(mode=context.mode, jit_config={"jit_level": context.jit_config.jit_level if on_ascend else "O0"})
    ms.set_recursion_limit(context.max_call_depth)
    _set_compiler_variables(context)
    if not _has_joined:
        if on_ascend:
            _start_ascend(recipe, _pool_size(recipe, layout), alone=layout.ranks == 1)
        else:
            _start_cpu(layout.ranks)
        if layout.ranks > 1 or "MS_ROLE" in os.environ:
            with phase("waiting for the other ranks to join"), waiting_for_ranks():
                communication.init()
            _has_joined = True
            # GE, which O2 selects, must drop its graphs before the groups go, and only MindSpore's own exit does that.
            if not (on_ascend and context.jit_config.jit_level == "O2"):
                leave_cluster_at_exit()
    return communication.get_rank() if layout.ranks > 1 and os.environ.get("MS_ROLE") != "MS_SCHED" else 0


def joined_hosts() -> HostGroup:
    """Return the ranks that this process has joined. Until it has, it is alone."""
    return HostGroup(communication.get_rank(), communication.get_group_size()) if _has_joined else ALONE


def start_device(recipe: Recipe, layout: Layout, chip: str | None = None) -> tuple[int, str | None]:
    """Configure MindSpore to compile the job; return this process's rank, and the Ascend chip's name if there is one.

    A dry run has no card to ask, so it names the `chip` that it compiles for.
    """
    on_ascend = recipe.context.device_target == "Ascend"
    rank = join_ranks(recipe, layout)
    if on_ascend:
        _set_speed_up_options(speed_up_options(recipe, layout, chip or known_chip()))
    if layout.partitioned:
        ms.set_auto_parallel_context(**_parallel_options(recipe, layout, rank))
    elif layout.ranks > 1:
        ms.set_auto_parallel_context(parallel_mode=DATA_PARALLEL, device_num=layout.ranks)
    return rank, internals.ascend_chip() if on_ascend else None


def serve_as_scheduler(recipe: Recipe) -> None:
    """msrun starts one extra process, which only introduces the workers to each other. It writes nothing."""
    if problems := device_problems(recipe.context):
        raise InputError(*problems)
    join_ranks(recipe, plan_layout(recipe, launched_ranks()))


_replaced_variables: dict[str, str | None] = {}


def _set_compiler_variables(context: Context) -> None:
    """The variables that the last recipe set are restored first, because one process may run several."""
    while _replaced_variables:
        name, earlier = _replaced_variables.popitem()
        os.environ.pop(name, None)
        os.environ.update({} if earlier is None else {name: earlier})
    variables = {}
    if context.save_graphs:
        variables["MS_DEV_SAVE_GRAPHS"] = "2" if context.save_graphs is True else str(context.save_graphs)
        variables["MS_DEV_SAVE_GRAPHS_PATH"] = context.save_graphs_path
    if context.graph_kernel_flags and context.device_target == "Ascend":
        variables["MS_DEV_GRAPH_KERNEL_FLAGS"] = context.graph_kernel_flags
    _replaced_variables.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


_cpu_is_started = False


def _start_cpu(workers: int) -> None:
    global _cpu_is_started
    if _cpu_is_started:  # MindSpore refuses a second call, and one process may run several recipes
        return
    try:
        ms.set_device("CPU")
        ms.device_context.cpu.op_tuning.threads_num(max(1, min(usable_cores() // workers, 16)))
    except RuntimeError:
        if ms.get_context("device_target") != "CPU":  # otherwise the calling program has started it already
            raise
    _cpu_is_started = True


def _pool_size(recipe: Recipe, layout: Layout) -> str | None:
    """MindSpore refuses a cap above the card's free memory, and one just below it leaves HCCL no room."""
    chip = known_chip()
    if chip is None or not (card := CardMemory.of(recipe, chip, layout)).lowers_the_cap:
        return recipe.context.max_device_memory
    logger.info(f"The memory pool is capped at {card.cap_mib:,.0f} MiB on this {chip}: {card.reason}.")
    return f"{card.cap_mib / 1024:.3f}GB"


def _start_ascend(recipe: Recipe, pool_size: str | None, alone: bool) -> None:
    context = recipe.context
    # Under a launcher, each worker's card comes from its environment.
    ms.set_device("Ascend", context.device_id if alone else None)
    memory = {
        "max_size": pool_size,
        "increase_size": context.mempool_block_size,
        "optimize_level": memory_optimize_level(recipe),
    }
    ms.runtime.set_memory(**{name: value for name, value in memory.items() if value})
    if context.deterministic:
        ms.set_deterministic(True)
    options = context.ascend_config
    if options.precision_mode:
        ms.device_context.ascend.op_precision.precision_mode(options.precision_mode)


def _set_speed_up_options(options: dict[str, object]) -> None:
    """MindSpore takes these only from a file, which it reads at once."""
    if not any(options.values()):
        return
    with tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8") as file:
        json.dump(options, file)
        file.flush()
        try:
            ms.set_context(ascend_config={"parallel_speed_up_json_path": file.name})
        except ValueError as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"context.ascend_config.parallel_speed_up_json_path: {reason}") from None


def _parallel_options(recipe: Recipe, layout: Layout, rank: int) -> dict[str, object]:
    parallel = recipe.parallel
    options: dict[str, object] = {
        "parallel_mode": SEMI_AUTO_PARALLEL if parallel.parallel_mode == DATA_PARALLEL else parallel.parallel_mode,
        "device_num": layout.ranks,
        "pipeline_stages": layout.pp,
        "gradients_mean": False,
        "loss_repeated_mean": parallel.loss_repeated_mean,
        "search_mode": parallel.search_mode,
        "enable_alltoall": parallel.enable_alltoall,
        "enable_parallel_optimizer": layout.sharded_optimizer,
    }
    if layout.pp_chunks > 1:
        options["pipeline_config"] = {"pipeline_interleave": True, "pipeline_scheduler": layout.pp_schedule}
    if layout.sharded_optimizer:
        sharding = parallel.parallel_optimizer_config.model_dump()
        if layout.regathers_weights:
            # MindSpore's current name for gathering a weight again in the backward pass. It shards the sums too.
            sharding |= {"optimizer_level": "level3", "gradient_accumulation_shard": -1}
        options["parallel_optimizer_config"] = {key: value for key, value in sharding.items() if value != -1}
    files = parallel.strategy_ckpt_config
    saved = Path(parallel.strategy_to_save)
    folder = recipe.output_path / "strategy"
    folder.mkdir(parents=True, exist_ok=True)
    options["strategy_ckpt_config"] = {
        "save_file": str(folder / f"{saved.stem}_rank_{rank}{saved.suffix}"),
        "load_file": parallel.strategy_to_load,
        "only_trainable_params": files.only_trainable_params,
    }
    return options


def compiled_splits(cell: ms.nn.Cell) -> dict[str, CompiledSplit]:
    """Return how the compiler split each of this stage's parameters."""
    return {name: CompiledSplit(*layout) for name, layout in internals.parameter_layouts(cell).items()}


def declare_inputs(ranks_of_columns: list[int], layout: Layout) -> None:
    """Tell the compiler whether each rank is fed the whole batch or only its data shard's rows."""
    strategy = tuple((layout.dp,) + (1,) * (rank - 1) for rank in ranks_of_columns)
    ms.set_auto_parallel_context(dataset_strategy="full_batch" if layout.full_batch else strategy)
