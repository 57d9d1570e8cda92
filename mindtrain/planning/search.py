"""The one layout search, for `plan` and for `check`'s advice: the layouts that fit, quickest first."""

import copy
import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mindtrain.config.parallelism import OptimizerSharding
from mindtrain.config.recipe import with_overrides
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.parallel.cards import CardMemory
from mindtrain.parallel.layout import CARDS_A_SERVER, Layout, can_shard_sums
from mindtrain.parallel.overlap import speed_up_options
from mindtrain.planning import candidates
from mindtrain.planning.memory import Sizing, estimate_memory
from mindtrain.planning.parts import Part, Parts, parts_of
from mindtrain.planning.plan import SHARD_SIZE_KEY, Plan
from mindtrain.planning.roofline import Overlap, Roofline
from mindtrain.planning.stages import Balancer, Profile
from mindtrain.planning.work import Work, work_of
from mindtrain.training.card_rates import rates_of
from mindtrain.training.job import Job, JobProblems, with_meta_model

MOST_DEVICES = 16384
_USABLE_SHARE = 0.85
"""The rest is for the estimate's error, the pool's fragments, which are often a tenth, and operator workspace."""


class _Candidate(NamedTuple):
    balancer: Balancer
    card: CardMemory


class Search:
    """The model is built once for each way to split a row, and the rest is arithmetic.

    `job` is the recipe on one device, with one row. For a prediction, `global_batch` is the most prompts that a copy of
    the model may take at once.
    """

    def __init__(self, job: Job, global_batch: int, chip: str, micro_rows: int | None = None) -> None:
        self.micro_rows = micro_rows
        """If this is set, only layouts with that many rows in a micro-batch are tried."""
        self.job, self.global_batch, self.chip, self.rates = job, global_batch, chip, rates_of(chip)
        if job.recipe.peak_tflops:
            self.rates = replace(self.rates, peak_flops=job.recipe.peak_tflops * 1e12)
        # No plan limits the number of a weight's shards, which would take more communication groups.
        self._recipe = with_overrides(job.recipe, {SHARD_SIZE_KEY: -1})
        if not Path(job.recipe.context.ascend_config.parallel_speed_up_json_path or "").is_file():
            # Like the data, this file is needed only to run, and may be on the cluster alone.
            self._recipe = with_overrides(self._recipe, {"context.ascend_config.parallel_speed_up_json_path": ""})
        self.profile = functools.cache(self._profile)
        self._unsplit, self._work = parts_of(job.meta_model, job.recipe, job.layout), work_of(job)
        self._least_state_mib = estimate_memory(job)[0].state_mib

    def at_global_batch(self, global_batch: int) -> "Search":
        """Return a search for another batch, which shares the models that this one has built."""
        other = copy.copy(self)
        other.global_batch = global_batch
        return other

    def _parts_on(self, layout: Layout, left_out: range) -> Parts:
        """Build the model without the layers `left_out`, for each of which the layer before them stands."""
        config = self.job.choice.config
        shallow = config.model_copy(update={"num_hidden_layers": config.num_hidden_layers - len(left_out)})
        choice = replace(self.job.choice, config=shallow)
        job = with_meta_model(replace(self.job, choice=choice, layout=layout, problems=JobProblems()), self.chip)
        job.problems.raise_any()
        parts = parts_of(job.meta_model, job.recipe, job.layout)
        before, after = parts.layers[: left_out.start], parts.layers[left_out.start :]
        return parts._replace(layers=(*before, *before[-1:] * len(left_out), *after))

    @functools.cached_property
    def _repeated_layers(self) -> range:
        """Return the layers that repeat the one before them, if they do. That saves building a deep model again."""
        layers = self._unsplit.layers
        runs = [list(run) for _, run in itertools.groupby(range(len(layers)), layers.__getitem__)]
        longest = max(runs, key=len)
        repeated = range(longest[0] + 1, longest[-1] + 1)
        try:
            return repeated if self._parts_on(self.job.layout, repeated) == self._unsplit else range(0)
        except InputError:  # A setting names a layer that the shallow model does not have.
            return range(0)

    def _profile(self, mp: int, cp: int, splits_experts: bool) -> Profile | None:
        """Measure the model's parts at these degrees, or return None if it cannot be split like that.

        What a rank keeps is the same for any number of expert ranks above one, so the smallest stands for them all.
        """
        ep = candidates.expert_degrees(self.job)[1] if splits_experts else 1
        layout = Layout(
            ep,
            1,
            1,
            dp=ep,
            cp=cp,
            mp=mp,
            ep=ep,
            sequence_parallel=candidates.splits_tokens(self.job, mp, cp),
            whole_embedding=False,
            partitioned=True,
        )
        try:
            parts = self._unsplit if layout.ranks == 1 else self._parts_on(layout, self._repeated_layers)
        except InputError:
            return None
        unique: dict[tuple[Part, Work], Part] = {}
        sections = [
            tuple(unique.setdefault(pair, pair[0]) for pair in zip(section, work))
            for section, work in zip(parts, self._work)
        ]
        return Profile(Parts(*sections), {id(part): work for (_, work), part in unique.items()})

    def _candidate(self, layout: Layout, shards_sums: bool) -> _Candidate | None:
        """Return None if the model cannot be split like this, or if its state alone overfills the cards."""
        card = CardMemory.of(self._recipe, self.chip, layout)
        usable = card.cap_mib * _USABLE_SHARE
        if self._least_state_mib > usable * layout.ranks:
            return None
        if (profile := self.profile(layout.mp, layout.cp, layout.ep > 1)) is None:
            return None
        threshold = self.job.recipe.parallel.parallel_optimizer_config.parallel_optimizer_threshold
        sharding = OptimizerSharding(gradient_accumulation_shard=shards_sums, parallel_optimizer_threshold=threshold)
        sizing = Sizing(layout, sharding, self.job.recipe.trains, layout.micro_rows)
        overlap = Overlap.of(speed_up_options(self._recipe, layout, self.chip))
        balancer = Balancer(profile, Roofline(sizing, self.rates, overlap), usable)
        return _Candidate(balancer, card) if balancer.state_fits() else None

    def _candidates(self, devices: int) -> Iterator[_Candidate]:
        for layout in candidates.layouts(self.job, self.global_batch, devices):
            if self.micro_rows not in (None, layout.micro_rows):
                continue
            has_sums = layout.sharded_optimizer and layout.micro_batches > 1
            may_shard = has_sums and can_shard_sums(layout, self.job.choice.config.num_hidden_layers)
            for shards_sums in (False, True)[: 1 + may_shard]:
                if candidate := self._candidate(layout, shards_sums):
                    yield candidate

    def _plan(self, balancer: Balancer, card: CardMemory) -> Plan | None:
        layout, stages = balancer.layout, balancer.balanced()
        seconds = balancer.step_seconds(stages)
        predicts, strategy = self.job.recipe.predicts, self.job.recipe.parallel.named_dataset_strategy
        plan = Plan(layout, balancer.sizing.shards_sums, stages, seconds, card, predicts, strategy)
        if plan.peak_mib > balancer.cap_mib:
            return None
        config = self.job.choice.config.model_copy(update={"offset": plan.overrides()[f"{SETTINGS_KEY}.offset"]})
        has_room_at_end = stages[-1].chunks[-1].layers >= config.lookahead_layers or self.job.recipe.predicts
        return plan if has_room_at_end and not config.problems(layout, self.job.rows) else None

    def plan_for(self, layout: Layout, shards_sums: bool) -> Plan | None:
        """Return one layout's plan, if it fits."""
        candidate = self._candidate(layout, shards_sums)
        return self._plan(*candidate) if candidate else None

    def ranked(self, devices: int) -> Iterator[Plan]:
        """Yield the quickest plan for each set of degrees, quickest first.

        Balancing is the slow part, so a layout is balanced only when nothing that is known beats its least time.
        """
        waiting = [
            (candidate.balancer.least_seconds() / candidate.balancer.layout.global_batch, order, candidate)
            for order, candidate in enumerate(self._candidates(devices))
        ]
        known: list[tuple[float, int, int, Plan]] = []
        given: set[tuple[int, ...]] = set()
        for least, order, candidate in [*sorted(waiting), (math.inf, 0, None)]:
            while known and known[0][0] < least:
                if _degrees((plan := heapq.heappop(known)[-1]).layout) not in given:
                    given.add(_degrees(plan.layout))
                    yield plan
            if candidate and _degrees(candidate.balancer.layout) not in given and (found := self._plan(*candidate)):
                heapq.heappush(known, (found.seconds / found.layout.global_batch, found.peak_mib, order, found))

    def fits_on(self, devices: int) -> bool:
        return any(itertools.starmap(self._plan, self._candidates(devices)))

    def smallest_cluster(self) -> int | None:
        """Return the fewest devices on which the job fits, trying 1, 2 and 4 cards, and then whole servers."""
        sizes = itertools.chain((1, 2, 4), range(CARDS_A_SERVER, MOST_DEVICES + 1, CARDS_A_SERVER))
        return next((size for size in sizes if self.fits_on(size)), None)


def _degrees(layout: Layout) -> tuple[int, ...]:
    return layout.cp, layout.mp, layout.pp, layout.ep


def without_layout(recipe: Recipe) -> dict[str, Any]:
    """Return the overrides that put one row on one device. The recipe's own layout may be what is wrong with it."""
    return {
        "use_parallel": False,
        "runner_config.batch_size": 1,
        "runner_config.gradient_accumulation_steps": 1,
        "recompute_config": {},
        "parallel.dataset_strategy": recipe.parallel.named_dataset_strategy,
    } | ({"predict_batch_size": 1} if recipe.predicts else {})
