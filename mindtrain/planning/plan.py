"""A layout with its balanced stages, and the keys that turn a recipe into it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mindtrain.config.parallelism import LayerCounts
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.parallel.cards import CardMemory
from mindtrain.parallel.layout import Layout, can_partition
from mindtrain.parallel.pipeline import Chunk, Table
from mindtrain.planning.stages import Stage

SHARD_SIZE_KEY = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"


@dataclass(frozen=True)
class Plan:
    layout: Layout
    shards_sums: bool
    """Whether the running sums of gradients are sharded along with the optimiser's state."""
    stages: list[Stage]
    seconds: float
    card: CardMemory
    predicts: bool = False
    dataset_strategy: str | None = None

    @property
    def peak_mib(self) -> int:
        return max(stage.memory.total_mib for stage in self.stages)

    def overrides(self) -> dict[str, Any]:
        """Return what turns the recipe into this plan."""
        layout, layers = self.layout, sum(stage.layers for stage in self.stages)
        even = layers // (layout.pp * layout.pp_chunks)
        recompute = {"recompute": self._layers_chosen(lambda chunk: chunk.recomputed)}
        if selective := self._layers_chosen(lambda chunk: chunk.selective):
            recompute["select_recompute"] = selective
        return {
            "use_parallel": layout.ranks > 1,
            "parallel.parallel_mode": 1 if can_partition(layout.ranks) else 0,
            "parallel.gradients_mean": False,
            "parallel.dataset_strategy": self.dataset_strategy,
            "parallel.enable_parallel_optimizer": layout.sharded_optimizer,
            "parallel.shard_frozen_weights": layout.shards_frozen,
            "parallel.parallel_optimizer_config.gradient_accumulation_shard": self.shards_sums,
            SHARD_SIZE_KEY: -1,
            "parallel.pipeline_config.pipeline_scheduler": layout.pp_schedule,
            "parallel.pipeline_config.pipeline_interleave": layout.pp_chunks > 1,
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
            "recompute_config": recompute,
            f"{SETTINGS_KEY}.offset": self._by_chunk(lambda chunk: chunk.layers - even) or 0,
            f"{SETTINGS_KEY}.pp_interleave_num": layout.pp_chunks if layout.pp_chunks > 1 else None,
        } | ({"predict_batch_size": layout.micro_rows} if self.predicts else {})

    def _by_chunk(self, number: Callable[[Chunk], int]) -> list[int] | Table:
        """Return a number for each chunk, as a recipe writes them, or an empty list if all are 0."""
        table = [list(map(number, chunks)) for chunks in zip(*(stage.chunks for stage in self.stages))]
        return [] if not any(map(any, table)) else table if len(table) > 1 else table[0]

    def _layers_chosen(self, count: Callable[[Chunk], int]) -> LayerCounts:
        chosen = self._by_chunk(count)
        return chosen == self._by_chunk(lambda chunk: chunk.layers) or chosen or False
