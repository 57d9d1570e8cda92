"""The one layout search, for `plan` and for `check`'s advice: every way to lay a job's batch over a cluster."""

import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from mindspore import nn

from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import OptimizerSharding, Recipe
from mindtrain.errors import InputError
from mindtrain.layers.base import flops_of, stated, stated_within
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.parallel.cards import CardMemory
from mindtrain.parallel.layout import CARDS_A_SERVER, Layout, can_partition
from mindtrain.planning.memory import estimate_memory
from mindtrain.planning.parts import Part, Parts, parts_of
from mindtrain.planning.roofline import Machine, Work, step_seconds
from mindtrain.planning.stages import Balancer, Profile, Stage
from mindtrain.training.job import Job, JobProblems, with_meta_model
from mindtrain.training.throughput import quoted_peak

MOST_DEVICES = 16384
_SHARD_SIZE_KEY = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
_WIDEST_TENSOR_GROUP = 2 * CARDS_A_SERVER
_USUAL_PEAK_TFLOPS = 280
_USABLE_SHARE = 0.9
"""The estimate can be a tenth low, and a real run also needs operator workspace."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    shards_sums: bool
    """Whether the running sums of gradients are sharded along with the optimiser's state."""
    stages: list[Stage]
    seconds: float
    card: CardMemory
    predicts: bool = False

    @property
    def peak_mib(self) -> int:
        return max(stage.memory.total_mib for stage in self.stages)

    def overrides(self) -> dict[str, Any]:
        """Return what turns the recipe into this plan."""
        layout, counts = self.layout, [stage.layers for stage in self.stages]
        offsets, recomputed = (
            [count - sum(counts) // layout.pp for count in counts],
            [stage.recomputed for stage in self.stages],
        )
        return {
            "use_parallel": layout.ranks > 1,
            "parallel.parallel_mode": 1 if can_partition(layout.ranks) else 0,
            "parallel.gradients_mean": False,
            "parallel.dataset_strategy": None,
            "parallel.enable_parallel_optimizer": layout.sharded_optimizer,
            "parallel.parallel_optimizer_config.gradient_accumulation_shard": self.shards_sums,
            _SHARD_SIZE_KEY: -1,
            "parallel_config.data_parallel": layout.dp,
            "parallel_config.model_parallel": layout.mp,
            "parallel_config.pipeline_stage": layout.pp,
            "parallel_config.context_parallel": layout.cp,
            "parallel_config.expert_parallel": layout.ep,
            "parallel_config.use_seq_parallel": layout.sequence_parallel,
            "parallel_config.vocab_emb_dp": False,
            "parallel_config.micro_batch_num": layout.micro_batches if layout.pp > 1 else 1,
            "micro_batch_interleave_num": 1,
            "runner_config.batch_size": layout.micro_rows,
            "runner_config.gradient_accumulation_steps": 1 if layout.pp > 1 else layout.micro_batches,
            "recompute_config": {"recompute": True if recomputed == counts else any(recomputed) and recomputed},
            f"{SETTINGS_KEY}.offset": offsets if any(offsets) else 0,
        } | ({"predict_batch_size": layout.micro_rows} if self.predicts else {})


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


class Search:
    """The model is built once for each degree of tensor parallelism, and the rest is arithmetic.

    `job` is the recipe on one device, with one row. For a prediction, `global_batch` is the most prompts that a copy of
    the model may take at once. The degree of context parallelism is not searched: every layout has `cp`.
    """

    def __init__(self, job: Job, global_batch: int, chip: str, cp: int = 1) -> None:
        self.job, self.global_batch, self.chip, self.cp = job, global_batch, chip, cp
        self.machine = Machine((job.recipe.peak_tflops or quoted_peak(chip) or _USUAL_PEAK_TFLOPS) * 1e12)
        # No plan limits the number of a weight's shards, which would take more communication groups.
        self._recipe = with_overrides(job.recipe, {_SHARD_SIZE_KEY: -1})
        self.experts = getattr(job.choice.config, "num_experts", 1)
        self.profile = functools.cache(self._profile)
        self._unsplit = parts_of(job.meta_model, job.recipe, job.layout)
        self._least_state_mib = estimate_memory(job)[0].state_mib
        first, layers, last = job.meta_model.sections()
        self._work = [[self._work_of(cell, cell in layers) for cell in cells] for cells in (first, layers, last)]

    def at_global_batch(self, global_batch: int) -> "Search":
        """Return a search for another batch, which shares the models that this one has built."""
        other = copy.copy(self)
        other.global_batch = global_batch
        return other

    def _work_of(self, cell: nn.Cell, is_layer: bool) -> Work:
        rows, flops = self.job.rows, flops_of(cell)
        is_block = is_layer or stated(cell, "is_encoder_block")
        hidden = next(filter(None, stated_within(cell, "input_bytes")), 0) * is_block
        routed = hidden * sum(stated_within(cell, "experts_a_token"))
        return Work(flops.per_token * rows.seq_length * rows.sequences + flops.per_row, hidden, routed)

    def _splits_tokens(self, mp: int) -> bool:
        return mp > 1 and self.job.rows.seq_length % (mp * self.cp) == 0 and not self.job.recipe.predicts

    def _parts_on(self, layout: Layout, from_three_layers: bool) -> Parts:
        choice = self.job.choice
        if from_three_layers:
            choice = replace(choice, config=choice.config.model_copy(update={"num_hidden_layers": 3}))
        job = with_meta_model(replace(self.job, choice=choice, layout=layout, problems=JobProblems()), self.chip)
        job.problems.raise_any()
        parts = parts_of(job.meta_model, job.recipe, job.layout)
        if not from_three_layers:
            return parts
        middle = parts.layers[1:-1] * (len(self._unsplit.layers) - 2)
        return parts._replace(layers=(parts.layers[0], *middle, parts.layers[-1]))

    @functools.cached_property
    def _has_uniform_layers(self) -> bool:
        """Whether a first, a middle and a last layer stand for them all, which saves building a deep model again."""
        try:
            return len(set(self._unsplit.layers[1:-1])) == 1 and self._parts_on(self.job.layout, True) == self._unsplit
        except InputError:  # A setting names a layer that a model of three does not have.
            return False

    def _profile(self, mp: int, splits_experts: bool) -> Profile | None:
        """Measure the model's parts at one tensor degree, or return None if it cannot be split like that.

        What a rank keeps is the same for any number of expert ranks above one, so the smallest stands for them all.
        """
        ep = _divisors(self.experts)[1] if splits_experts else 1
        layout = Layout(
            ep,
            1,
            1,
            dp=ep,
            cp=self.cp,
            mp=mp,
            ep=ep,
            sequence_parallel=self._splits_tokens(mp),
            whole_embedding=False,
            partitioned=True,
        )
        try:
            parts = self._unsplit if layout.ranks == 1 else self._parts_on(layout, self._has_uniform_layers)
        except InputError:
            return None
        unique: dict[tuple[Part, Work], Part] = {}
        sections = [
            tuple(unique.setdefault(pair, pair[0]) for pair in zip(section, work))
            for section, work in zip(parts, self._work)
        ]
        return Profile(Parts(*sections), {id(part): work for (_, work), part in unique.items()})

    def _layouts(self, devices: int) -> Iterator[Layout]:
        if self.job.recipe.predicts:
            yield from self._prediction_layouts(devices)
        elif can_partition(devices):
            yield from self._partitioned_layouts(devices)
        elif self.global_batch % devices == 0:
            shard_rows = self.global_batch // devices
            yield from (Layout(self.global_batch, shard_rows // rows, rows, devices) for rows in _divisors(shard_rows))

    def _prediction_layouts(self, devices: int) -> Iterator[Layout]:
        """A prediction has no micro-batches, and splits neither its tokens nor its experts."""
        for dp in _divisors(devices) if can_partition(devices) else [devices]:
            for mp, rows in itertools.product(_divisors(devices // dp), _divisors(self.global_batch)):
                pp = devices // (dp * mp)
                if mp <= _WIDEST_TENSOR_GROUP and pp <= self.job.choice.config.num_hidden_layers:
                    yield Layout(rows * dp, 1, rows, dp, mp=mp, pp=pp, whole_embedding=False, partitioned=mp * pp > 1)

    def _partitioned_layouts(self, devices: int) -> Iterator[Layout]:
        config, cp = self.job.choice.config, self.cp
        for dp in (dp for dp in _divisors(self.global_batch) if devices % (dp * cp) == 0):
            for mp in (mp for mp in range(1, _WIDEST_TENSOR_GROUP + 1) if devices // (dp * cp) % mp == 0):
                pp, shard_rows = devices // (dp * cp * mp), self.global_batch // dp
                if pp > min(config.num_hidden_layers, shard_rows):
                    continue
                shardings = (False, True) if dp * cp > 1 and self.job.recipe.trains else (False,)
                for ep, rows, sharded in itertools.product(_divisors(self.experts), _divisors(shard_rows), shardings):
                    if dp * mp % ep == 0 and shard_rows // rows >= pp:
                        yield Layout(
                            self.global_batch,
                            shard_rows // rows,
                            rows,
                            dp=dp,
                            cp=cp,
                            mp=mp,
                            pp=pp,
                            ep=ep,
                            sequence_parallel=self._splits_tokens(mp),
                            sharded_optimizer=sharded,
                            whole_embedding=False,
                            partitioned=devices > 1,
                        )

    def _plan(self, layout: Layout, shards_sums: bool) -> Plan | None:
        card = CardMemory.of(self._recipe, self.chip, layout)
        usable = card.cap_mib * _USABLE_SHARE
        if self._least_state_mib > usable * layout.ranks:
            return None
        if (profile := self.profile(layout.mp, layout.ep > 1)) is None:
            return None
        threshold = self.job.recipe.parallel.parallel_optimizer_config.parallel_optimizer_threshold
        sharding = OptimizerSharding(gradient_accumulation_shard=shards_sums, parallel_optimizer_threshold=threshold)
        balancer = Balancer(profile, layout, sharding, usable, self.machine, self.job.recipe.trains)
        if balancer.sizing.state_mib(tuple(itertools.chain(*profile.parts))) > usable * layout.pp:
            return None
        stages = balancer.balanced()
        sent = profile.parts.layers[0].boundary * layout.micro_rows
        seconds = step_seconds(
            [stage.seconds for stage in stages], [stage.update_seconds for stage in stages], sent, layout, self.machine
        )
        plan = Plan(layout, shards_sums, stages, seconds, card, self.job.recipe.predicts)
        if plan.peak_mib > usable:
            return None
        config = self.job.choice.config.model_copy(update={"offset": plan.overrides()[f"{SETTINGS_KEY}.offset"]})
        return None if config.problems(layout, self.job.rows) else plan

    def fitting(self, devices: int) -> Iterator[Plan]:
        for layout in self._layouts(devices):
            for shards_sums in (False, True)[: 1 + (layout.sharded_optimizer and layout.micro_batches > 1)]:
                if plan := self._plan(layout, shards_sums):
                    yield plan

    def ranked(self, devices: int) -> list[Plan]:
        """Return the quickest plan for each set of degrees, quickest first."""
        best: dict[tuple[int, ...], Plan] = {}
        for plan in sorted(
            self.fitting(devices), key=lambda plan: (plan.seconds / plan.layout.global_batch, plan.peak_mib)
        ):
            best.setdefault((plan.layout.mp, plan.layout.pp, plan.layout.ep), plan)
        return list(best.values())

    def smallest_cluster(self) -> int | None:
        """Return the fewest devices on which the job fits, trying 1, 2 and 4 cards, and then whole servers."""
        sizes = itertools.chain((1, 2, 4), range(CARDS_A_SERVER, MOST_DEVICES + 1, CARDS_A_SERVER))
        return next((devices for devices in sizes if next(self.fitting(devices), None)), None)


def without_layout(recipe: Recipe) -> dict[str, Any]:
    """Return the overrides that put one row on one device. The recipe's own layout may be what is wrong with it."""
    return {
        "use_parallel": False,
        "runner_config.batch_size": 1,
        "runner_config.gradient_accumulation_steps": 1,
        "recompute_config": {},
        "parallel.dataset_strategy": None,
    } | ({"predict_batch_size": 1} if recipe.predicts else {})
