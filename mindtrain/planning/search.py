"""Every way to lay a recipe's global batch over a cluster."""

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
from mindtrain.parallel.mesh import Mesh
from mindtrain.planning.memory import estimate_memory
from mindtrain.planning.parts import Part, Parts, parts_of
from mindtrain.planning.roofline import Machine, Work, step_seconds
from mindtrain.planning.stages import Balancer, Profile, Stage
from mindtrain.tasks.building import build_network
from mindtrain.training.job import Job

MOST_DEVICES = 16384
_SHARD_SIZE_KEY = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
_WIDEST_TENSOR_GROUP = 2 * CARDS_A_SERVER
_USABLE_SHARE = 0.9
"""The estimate can be a tenth low, and a real run also needs operator workspace."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    shards_sums: bool
    stages: list[Stage]
    seconds: float
    card: CardMemory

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
            "parallel_config.context_parallel": 1,
            "parallel_config.expert_parallel": layout.ep,
            "parallel_config.use_seq_parallel": layout.sequence_parallel,
            "parallel_config.vocab_emb_dp": False,
            "parallel_config.micro_batch_num": layout.micro_batches if layout.pp > 1 else 1,
            "micro_batch_interleave_num": 1,
            "runner_config.batch_size": layout.micro_rows,
            "runner_config.gradient_accumulation_steps": 1 if layout.pp > 1 else layout.micro_batches,
            "recompute_config": {"recompute": True if recomputed == counts else any(recomputed) and recomputed},
            f"{SETTINGS_KEY}.offset": offsets if any(offsets) else 0,
        }


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


class Search:
    """`job` is the recipe on one device. Its model is built once for each tensor degree, and the rest is arithmetic."""

    def __init__(self, job: Job, global_batch: int, chip: str, machine: Machine) -> None:
        self.job, self.global_batch, self.chip, self.machine = job, global_batch, chip, machine
        # No plan limits the number of a weight's shards, which would take more communication groups.
        self._recipe = with_overrides(job.recipe, {_SHARD_SIZE_KEY: -1})
        self.kernels = job.kernels(chip)
        self.kernels.is_quiet = True
        self.experts = getattr(job.choice.config, "num_experts", 1)
        self.profile = functools.cache(self._profile)
        self._unsplit = parts_of(job.meta_model, job.recipe, job.layout)
        self._least_state_mib = estimate_memory(job)[0].state_mib
        first, layers, last = job.meta_model.sections()
        self._work = [[self._work_of(cell, cell in layers) for cell in cells] for cells in (first, layers, last)]

    def _work_of(self, cell: nn.Cell, is_layer: bool) -> Work:
        rows, flops = self.job.rows, flops_of(cell)
        is_block = is_layer or stated(cell, "is_encoder_block")
        hidden = next(filter(None, stated_within(cell, "input_bytes")), 0) * is_block
        routed = hidden * sum(stated_within(cell, "experts_a_token"))
        return Work(flops.per_token * rows.seq_length * rows.sequences + flops.per_row, hidden, routed)

    def _splits_tokens(self, mp: int) -> bool:
        return mp > 1 and self.job.rows.seq_length % mp == 0

    def _parts_on(self, layout: Layout, from_three_layers: bool) -> Parts:
        choice = self.job.choice
        if from_three_layers:
            choice = replace(choice, config=choice.config.model_copy(update={"num_hidden_layers": 3}))
        network = build_network(self.job.recipe, choice, Mesh(layout, connect=False), self.kernels, self.job.rows)
        parts = parts_of(network, self.job.recipe, layout)
        if not from_three_layers:
            return parts
        middle = parts.layers[1:-1] * (len(self._unsplit.layers) - 2)
        return parts._replace(layers=(parts.layers[0], *middle, parts.layers[-1]))

    @functools.cached_property
    def _has_like_layers(self) -> bool:
        """Whether a first, a middle and a last layer stand for them all, which saves building a deep model again."""
        try:
            return len(set(self._unsplit.layers[1:-1])) == 1 and self._parts_on(self.job.layout, True) == self._unsplit
        except InputError:  # a setting names a layer that three do not have
            return False

    def _profile(self, mp: int, moves_tokens: bool) -> Profile | None:
        """What a rank keeps does not depend on the number of expert ranks, once there are several."""
        ep = _divisors(self.experts)[1] if moves_tokens else 1
        layout = Layout(
            ep,
            1,
            1,
            dp=ep,
            mp=mp,
            ep=ep,
            sequence_parallel=self._splits_tokens(mp),
            whole_embedding=False,
            partitioned=True,
        )
        try:
            parts = self._unsplit if layout.ranks == 1 else self._parts_on(layout, self._has_like_layers)
        except InputError:
            return None
        unique: dict[tuple[Part, Work], Part] = {}
        sections = [
            tuple(unique.setdefault(pair, pair[0]) for pair in zip(section, work))
            for section, work in zip(parts, self._work)
        ]
        return Profile(Parts(*sections), {id(part): work for (_, work), part in unique.items()})

    def _layouts(self, devices: int) -> Iterator[Layout]:
        if can_partition(devices):
            yield from self._partitioned_layouts(devices)
        elif self.global_batch % devices == 0:
            shard_rows = self.global_batch // devices
            yield from (Layout(self.global_batch, shard_rows // rows, rows, devices) for rows in _divisors(shard_rows))

    def _partitioned_layouts(self, devices: int) -> Iterator[Layout]:
        config = self.job.choice.config
        for dp in (dp for dp in _divisors(self.global_batch) if devices % dp == 0):
            for mp in (mp for mp in range(1, _WIDEST_TENSOR_GROUP + 1) if devices // dp % mp == 0):
                pp, shard_rows = devices // (dp * mp), self.global_batch // dp
                if pp > min(config.num_hidden_layers, shard_rows):
                    continue
                for ep, rows, sharded in itertools.product(
                    _divisors(self.experts), _divisors(shard_rows), (False, True)
                ):
                    if dp * mp % ep == 0 and shard_rows // rows >= pp and (dp > 1 or not sharded):
                        yield Layout(
                            self.global_batch,
                            shard_rows // rows,
                            rows,
                            dp=dp,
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
        balancer = Balancer(profile, layout, sharding, usable, self.machine)
        if balancer.sizing.state_mib(tuple(itertools.chain(*profile.parts))) > usable * layout.pp:
            return None
        stages = balancer.balanced()
        sent = profile.parts.layers[0].boundary * layout.micro_rows
        seconds = step_seconds(
            [stage.seconds for stage in stages], [stage.update_seconds for stage in stages], sent, layout, self.machine
        )
        plan = Plan(layout, shards_sums, stages, seconds, card)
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
        for plan in sorted(self.fitting(devices), key=lambda plan: (plan.seconds, plan.peak_mib)):
            best.setdefault((plan.layout.mp, plan.layout.pp, plan.layout.ep), plan)
        return list(best.values())

    def smallest_cluster(self) -> int | None:
        """Of 1, 2 or 4 cards, or of whole servers."""
        sizes = itertools.chain((1, 2, 4), range(CARDS_A_SERVER, MOST_DEVICES + 1, CARDS_A_SERVER))
        return next((devices for devices in sizes if next(self.fitting(devices), None)), None)


def on_one_device(recipe: Recipe) -> Recipe:
    """Return the recipe without its layout, which may be the very thing that is wrong with it."""
    unsplit = {"use_parallel": False, "runner_config.batch_size": 1, "runner_config.gradient_accumulation_steps": 1}
    return with_overrides(recipe, unsplit | {"recompute_config": {}, "parallel.dataset_strategy": None})
