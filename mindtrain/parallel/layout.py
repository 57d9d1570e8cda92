"""How a recipe's model and global batch are spread over ranks. Plain arithmetic: no MindSpore here."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from mindtrain.config.parallelism import AUTO_PARALLEL, DATA_PARALLEL, GPIPE, ONE_F_ONE_B, ZERO_BUBBLE_V
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, Problems

CARDS_A_SERVER = 8
_MOST_LAYERS_WITH_SHARDED_SUMS = 8
PARTITION_RULE = "MindSpore splits a model or its optimiser only over 2 or 4 devices, or a multiple of 8."


def can_partition(devices: int) -> bool:
    return devices in (1, 2, 4) or devices % CARDS_A_SERVER == 0


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered by (stage, data, context, tensor), with the last changing fastest."""

    global_batch: int
    micro_batches: int
    micro_rows: int
    """The number of rows that one data shard computes at once."""
    dp: int = 1
    cp: int = 1
    mp: int = 1
    pp: int = 1
    ep: int = 1
    pp_chunks: int = 1
    """How many separate runs of layers each pipeline stage holds."""
    pp_schedule: str = ONE_F_ONE_B
    micro_interleave: int = 1
    """How many micro-batches are interleaved as one, so that one computes while another communicates."""
    sequence_parallel: bool = False
    sharded_optimizer: bool = False
    regathers_weights: bool = False
    shards_frozen: bool = False
    full_batch: bool = False
    """Whether every rank reads all of a step's rows, rather than its data shard's."""
    whole_embedding: bool = True
    row_slices: int = 1
    """The recipe's context_parallel x model_parallel, which a CPU keeps for the losses that depend on it."""
    partitioned: bool = False
    """Whether MindSpore's compiler splits the graph. Otherwise every rank holds the whole model."""

    @property
    def stage_ranks(self) -> int:
        return self.dp * self.cp * self.mp

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pp

    @property
    def shard_rows(self) -> int:
        """The number of rows that a data shard is given each step. Filler rows make up any shortfall."""
        return self.micro_batches * self.micro_interleave * self.micro_rows

    @property
    def loss_stage(self) -> int:
        """The stage that holds the head. A V-shaped pipeline ends where it began."""
        return 0 if self.pp_schedule == ZERO_BUBBLE_V else self.pp - 1

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_ranks

    def data_shard_of(self, rank: int) -> int:
        return rank % self.stage_ranks // (self.cp * self.mp)

    def indivisible(self, split_by_mp: dict[str, int], heads: int, has_experts: bool) -> list[str]:
        """Say which of a model's sizes this layout cannot split."""
        found = [
            f"parallel_config.model_parallel: {self.mp} does not divide {name} {size}."
            for name, size in split_by_mp.items()
            if size % self.mp
        ]
        if self.cp > 1 and heads % (self.cp * self.mp):
            found.append(
                f"parallel_config.context_parallel: {self.cp} x model_parallel {self.mp} "
                f"does not divide num_attention_heads {heads}."
            )
        if self.ep > 1 and not has_experts:
            found.append(f"parallel_config.expert_parallel: it is {self.ep}, but the model has no experts.")
        return found

    def __str__(self) -> str:
        degrees = {"dp": self.dp, "cp": self.cp, "mp": self.mp, "pp": self.pp}
        split = " x ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1) or "one device"
        chunks = f" ({self.pp_chunks} chunks a stage, {self.pp_schedule})" if self.pp_chunks > 1 else ""
        experts = f", ep {self.ep}" if self.ep > 1 else ""
        batches = (
            f"{self.micro_batches * self.micro_interleave} micro-batch(es) of {self.micro_rows} row(s) a data shard"
        )
        return f"{split}{chunks}{experts}; global batch {self.global_batch}, as {batches}"


def can_shard_sums(layout: Layout, layers: int) -> bool:
    """Outside a pipeline, MindSpore takes a time to compile sharded gradient sums that is exponential in the depth."""
    return layout.pp > 1 or layers <= _MOST_LAYERS_WITH_SHARDED_SUMS


def launched_ranks() -> int | None:
    """Return how many workers a launcher started, or None outside any launcher."""
    count = os.environ.get("MS_WORKER_NUM") or os.environ.get("RANK_SIZE")
    return int(count) if count else None


def plan_layout(recipe: Recipe, devices: int | None) -> Layout:
    """Lay the recipe out on `devices` ranks of its device target; None means as many as it asks for."""
    if recipe.predicts:
        return _for_prediction(recipe, devices)
    if recipe.context.device_target == "CPU":
        return _folded(recipe, devices or 1)
    layout = as_written(recipe, devices)
    if not recipe.trains:
        layout = replace(layout, pp_chunks=1, pp_schedule=ONE_F_ONE_B)  # MindSpore interleaves only in training.
    _check(recipe, layout, devices or layout.ranks, layout.partitioned, _schedule_problems(recipe, layout))
    return layout


def as_written(recipe: Recipe, devices: int | None) -> Layout:
    runner, degrees = recipe.runner_config, recipe.parallel_config
    rows, accumulation = runner.batch_size, runner.gradient_accumulation_steps
    if not recipe.use_parallel:
        return Layout(rows * accumulation, accumulation, rows)
    if recipe.parallel.parallel_mode == DATA_PARALLEL:
        replicas = devices or degrees.data_parallel
        # Only the compiler's partitioning can shard the optimiser.
        sharded = recipe.parallel.enable_parallel_optimizer and replicas > 1
        global_batch = rows * accumulation * replicas
        layout = Layout(global_batch, accumulation, rows, dp=replicas, sharded_optimizer=sharded)
        shards_frozen = recipe.parallel.shard_frozen_weights and replicas > 1
        return replace(layout, shards_frozen=shards_frozen, partitioned=sharded or shards_frozen)
    micro_batches = degrees.micro_batch_num if degrees.pipeline_stage > 1 else accumulation
    interleave = recipe.micro_batch_interleave_num
    global_batch = rows * micro_batches * interleave * degrees.data_parallel
    if degrees.data_parallel * degrees.context_parallel * degrees.model_parallel * degrees.pipeline_stage == 1:
        return Layout(global_batch, micro_batches * interleave, rows, ep=degrees.expert_parallel)
    # Keeping a recomputed layer's input in slices is just what sequence parallelism does, at no extra traffic.
    recompute = recipe.recompute_config
    slices_kept_activations = recompute.recompute_slice_activation and bool(recompute.recompute)
    chunks, schedule = _chunks_and_schedule(recipe)
    return Layout(
        global_batch,
        micro_batches,
        rows,
        dp=degrees.data_parallel,
        cp=degrees.context_parallel,
        mp=degrees.model_parallel,
        pp=degrees.pipeline_stage,
        ep=degrees.expert_parallel,
        pp_chunks=chunks,
        pp_schedule=schedule,
        micro_interleave=interleave,
        sequence_parallel=(degrees.use_seq_parallel or slices_kept_activations) and degrees.model_parallel > 1,
        sharded_optimizer=recipe.parallel.enable_parallel_optimizer,
        regathers_weights=recompute.parallel_optimizer_comm_recompute and bool(recompute.recompute),
        shards_frozen=recipe.parallel.shard_frozen_weights,
        # The strategy search finds no way to take inputs that arrive already split.
        full_batch=recipe.parallel.full_batch or recipe.parallel.parallel_mode == AUTO_PARALLEL,
        whole_embedding=degrees.vocab_emb_dp and degrees.pipeline_stage == 1,
        row_slices=degrees.context_parallel * degrees.model_parallel,
        partitioned=True,
    )


def _chunks_and_schedule(recipe: Recipe) -> tuple[int, str]:
    """Either key turns interleaving on. Like `micro_batch_num`, they mean nothing without a pipeline."""
    if recipe.parallel_config.pipeline_stage == 1:
        return 1, ONE_F_ONE_B
    schedule = recipe.parallel.pipeline_config.schedule
    return recipe.model.pp_interleave_num or (2 if schedule == ZERO_BUBBLE_V else 1), schedule


def _schedule_problems(recipe: Recipe, layout: Layout) -> Iterator[str]:
    chunks, schedule = layout.pp_chunks, layout.pp_schedule
    is_v = schedule == ZERO_BUBBLE_V
    if is_v and chunks != 2:
        yield f"model.model_config.pp_interleave_num: it is {chunks}, but {schedule} gives each stage 2 chunks."
    elif schedule == GPIPE and chunks == 1:
        yield (
            f"parallel.pipeline_config.pipeline_scheduler: {schedule} needs a pp_interleave_num of 2 or more. "
            f"For a plain pipeline use {ONE_F_ONE_B}, which waits no longer and keeps less."
        )
    elif chunks > 1 and recipe.parallel.pipeline_config.pipeline_interleave is False:
        asking = f"pipeline_scheduler {schedule}" if is_v else f"pp_interleave_num {chunks}"
        yield (
            f"parallel.pipeline_config.pipeline_interleave: it is False, but {asking} asks for an interleaved "
            "pipeline. Set it to True, or remove that key."
        )
    if chunks > 1 and layout.micro_interleave > 1:
        yield (
            f"micro_batch_interleave_num: it is {layout.micro_interleave}, with which MindSpore computes a pipeline "
            "of several chunks a stage wrongly. Set it to 1, and raise micro_batch_num to keep the global batch."
        )
    if is_v and layout.dp * layout.cp > 1 and (keys := keys_that_shard_sums(recipe, layout)):
        yield (
            f"{keys[0]}: it reduces each weight's gradient over ranks as soon as it is made, so {schedule} has none "
            f"to put off. Set it to False, or use {ONE_F_ONE_B}."
        )
    if layout.micro_batches < layout.pp * (1 + is_v):
        yield (
            f"parallel_config.micro_batch_num: {layout.micro_batches} cannot fill {layout.pp} stages; "
            f"it must be at least {f'twice pipeline_stage under {schedule}' if is_v else 'pipeline_stage'}."
        )


def keys_that_shard_sums(recipe: Recipe, layout: Layout) -> list[str]:
    is_asked_for = recipe.parallel.parallel_optimizer_config.gradient_accumulation_shard
    asking = {
        "parallel.parallel_optimizer_config.gradient_accumulation_shard": is_asked_for,
        "recompute_config.parallel_optimizer_comm_recompute": layout.regathers_weights,
    }
    return [key for key, is_set in asking.items() if is_set and layout.sharded_optimizer]


def _for_prediction(recipe: Recipe, devices: int | None) -> Layout:
    """A single new token cannot be split, so ranks that would share a row's tokens take prompts of their own."""
    rows = recipe.predict_batch_size or recipe.runner_config.batch_size
    if recipe.context.device_target == "CPU":
        return Layout(rows * (devices or 1), 1, rows, dp=devices or 1)
    written = as_written(recipe, devices)
    dp, is_split = written.dp * written.cp, written.mp * written.pp > 1
    _check(recipe, written, devices or written.ranks, is_split)
    return Layout(
        rows * dp,
        1,
        rows,
        dp,
        mp=written.mp,
        pp=written.pp,
        whole_embedding=written.whole_embedding,
        partitioned=is_split,
    )


def _folded(recipe: Recipe, workers: int) -> Layout:
    """Keep the recipe's global batch: workers split it, and every other degree becomes accumulation."""
    written = as_written(recipe, None)
    global_batch = written.global_batch
    if workers > global_batch:
        raise InputError(
            f"runner_config.batch_size: a global batch of {global_batch} cannot be split over {workers} workers."
        )
    shard_rows = math.ceil(global_batch / workers)
    micro_batches = math.ceil(shard_rows / recipe.runner_config.batch_size)
    micro_rows = math.ceil(shard_rows / micro_batches)
    return Layout(global_batch, micro_batches, micro_rows, dp=workers, row_slices=written.row_slices)


def _check(recipe: Recipe, layout: Layout, devices: int, is_split: bool, of_schedule: Iterable[str] = ()) -> None:
    problems = Problems()
    if devices != layout.ranks and not recipe.use_parallel:
        problems.add(f"use_parallel: it is False, but the job has {devices} devices. Pass --use_parallel True.")
    elif devices != layout.ranks:
        problems.add(
            f"parallel_config: data_parallel {layout.dp} x model_parallel {layout.mp} x context_parallel {layout.cp} "
            f"x pipeline_stage {layout.pp} makes {layout.ranks} device(s), but the job has {devices}."
        )
    elif is_split and not can_partition(devices):
        problems.add(
            f"parallel_config: the job has {devices} devices. {PARTITION_RULE} "
            "Any number can each hold all of it, with parallel.parallel_mode 0 and no enable_parallel_optimizer."
        )
    problems.add(*of_schedule)
    if layout.stage_ranks % layout.ep:
        problems.add(
            f"parallel_config.expert_parallel: {layout.ep} does not divide a stage's {layout.stage_ranks} device(s)."
        )
    if layout.partitioned and recipe.context.mode != 0:
        problems.add("context.mode: a split model needs graph mode (0). Debug in PyNative with --device_target CPU.")
    if layout.partitioned and recipe.parallel.gradients_mean and recipe.parallel.parallel_mode != DATA_PARALLEL:
        problems.add(
            "parallel.gradients_mean: the loss is already a mean over the whole step, so True would shrink each "
            "gradient by its number of copies. Set it to False."
        )
    problems.raise_any()
