"""Every way to lay a job's global batch over a number of devices, whether or not it fits."""

import itertools
from collections.abc import Iterator

from mindtrain.parallel.layout import CARDS_A_SERVER, Layout, can_partition
from mindtrain.training.job import Job

_WIDEST_ROW_GROUP = 2 * CARDS_A_SERVER
"""The most ranks that share a row, by tensor and context parallelism together."""
_CHUNKS = (1, 2, 3, 4)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def splits_tokens(job: Job, mp: int, cp: int) -> bool:
    """Return whether a layout with these degrees has sequence parallelism, which it does wherever it can."""
    return mp > 1 and job.rows.seq_length % (mp * cp) == 0 and not job.recipe.predicts


def expert_degrees(job: Job) -> list[int]:
    return divisors(getattr(job.choice.config, "num_experts", 1))


def layouts(job: Job, global_batch: int, devices: int) -> Iterator[Layout]:
    """For a prediction, `global_batch` is the most prompts that a copy of the model may take at once."""
    if job.recipe.predicts:
        yield from _for_prediction(job, global_batch, devices)
    elif can_partition(devices):
        for dp in (dp for dp in divisors(global_batch) if devices % dp == 0):
            for row_group in (size for size in range(1, _WIDEST_ROW_GROUP + 1) if devices // dp % size == 0):
                for cp in divisors(row_group):
                    yield from _with_degrees(job, global_batch, dp, cp, row_group // cp, devices // (dp * row_group))
    elif global_batch % devices == 0:
        shard_rows = global_batch // devices
        yield from (Layout(global_batch, shard_rows // rows, rows, devices) for rows in divisors(shard_rows))


def _for_prediction(job: Job, prompts: int, devices: int) -> Iterator[Layout]:
    """A prediction has no micro-batches, and splits neither its tokens nor its experts."""
    for dp in divisors(devices) if can_partition(devices) else [devices]:
        for mp, rows in itertools.product(divisors(devices // dp), divisors(prompts)):
            pp = devices // (dp * mp)
            if mp <= _WIDEST_ROW_GROUP and pp <= job.choice.config.num_hidden_layers:
                yield Layout(rows * dp, 1, rows, dp, mp=mp, pp=pp, whole_embedding=False, partitioned=mp * pp > 1)


def _with_degrees(job: Job, global_batch: int, dp: int, cp: int, mp: int, pp: int) -> Iterator[Layout]:
    recipe, shard_rows, stage_ranks = job.recipe, global_batch // dp, dp * cp * mp
    # In an interleaved pipeline, each batch of an evaluation would take as long as a training step.
    interleaves = pp > 1 and recipe.trains and not recipe.evaluates
    choices = itertools.product(
        [ep for ep in expert_degrees(job) if stage_ranks % ep == 0],
        [rows for rows in divisors(shard_rows) if shard_rows // rows >= pp],
        [chunks for chunks in (_CHUNKS if interleaves else (1,)) if pp * chunks <= job.choice.config.layer_count],
        (False, True) if dp * cp > 1 and recipe.trains else (False,),
        (False, True) if dp * cp > 1 and recipe.trains and (recipe.pet_config or recipe.freeze) else (False,),
    )
    for ep, rows, chunks, sharded, shards_frozen in choices:
        yield Layout(
            global_batch,
            shard_rows // rows,
            rows,
            dp=dp,
            cp=cp,
            mp=mp,
            pp=pp,
            ep=ep,
            pp_chunks=chunks,
            sequence_parallel=splits_tokens(job, mp, cp),
            sharded_optimizer=sharded,
            shards_frozen=shards_frozen,
            whole_embedding=False,
            partitioned=stage_ranks * pp > 1,
        )
