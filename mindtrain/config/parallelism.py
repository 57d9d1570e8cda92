"""The sections that split a job over devices, and the one that recomputes its activations."""

from typing import Any, Literal

from pydantic import ValidationInfo, field_validator, model_validator

from mindtrain.config.schema import Count, Index, Integer, Section
from mindtrain.config.spellings import layers_of_patterns

DATA_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL = "data_parallel", "semi_auto_parallel", "auto_parallel"
_PARALLEL_MODES = {"0": DATA_PARALLEL, "1": SEMI_AUTO_PARALLEL, "2": AUTO_PARALLEL, "3": "hybrid_parallel"}
# In these two, MindFormers' layers split themselves by `parallel_config`. Ours always do.
_PARALLEL_MODES |= dict.fromkeys(("manual_parallel", "stand_alone"), SEMI_AUTO_PARALLEL)
ONE_F_ONE_B, GPIPE, ZERO_BUBBLE_V = "1f1b", "gpipe", "zero_bubble_v"


class OptimizerSharding(Section):
    gradient_accumulation_shard: bool = False
    """Also shards the gradients' running sums, which saves memory but communicates in every micro-batch."""
    parallel_optimizer_threshold: Index = 64
    """A weight that is smaller than this many KiB is not sharded."""
    optimizer_weight_shard_size: Integer = -1
    """The number of ranks that share out a weight; -1 is all that would hold a copy of it."""


class StrategyFiles(Section):
    save_file: str = ""
    """The name of the strategy file. Each rank writes its own in `output_dir/strategy`, with `_rank_N` added."""
    load_file: str = ""
    """A strategy file for MindSpore's compiler to take its splits from."""
    only_trainable_params: bool = True
    """Leaves the weights that do not train out of the strategy file."""


class PipelineOptions(Section):
    pipeline_interleave: bool | None = None
    """Whether a stage holds several chunks of layers. Unset, it follows from `pp_interleave_num` and the schedule."""
    pipeline_scheduler: Literal["1f1b", "gpipe", "zero_bubble_v", "seqpipe", "seqvpp", "seqsmartvpp"] = "1f1b"
    """The order of a stage's forward and backward passes. The three that start with `seq` run as `1f1b`."""

    @property
    def schedule(self) -> str:
        """The schedules that pass each row in pieces compute what 1f1b does, so it stands in for them."""
        return self.pipeline_scheduler if self.pipeline_scheduler in (GPIPE, ZERO_BUBBLE_V) else ONE_F_ONE_B


class Parallel(Section):
    parallel_mode: str = SEMI_AUTO_PARALLEL
    """0 is data parallelism alone; 1 (semi-auto) splits by `parallel_config`; 2 (auto) adds MindSpore's search."""
    gradients_mean: bool = False
    """True is refused in modes 1 and 2, where it would shrink the gradients. It changes nothing in mode 0."""
    loss_repeated_mean: bool = True
    """MindSpore's switch for averaging the gradient of a loss that several ranks compute alike."""
    full_batch: bool = True
    """True has every rank read the whole global batch; False, only its own replica's rows."""
    dataset_strategy: Literal["full_batch", "data_parallel"] | list[list[Count]] | None = None
    """A name stands for `full_batch` True or False. A list is only checked, for an entry for each input column."""
    search_mode: Literal["sharding_propagation", "recursive_programming", "dynamic_programming"] = (
        "sharding_propagation"
    )
    """The algorithm with which MindSpore searches for splits in mode 2."""
    enable_alltoall: bool = False
    """Lets MindSpore's compiler use all-to-all collectives when it changes how a tensor is split."""
    enable_parallel_optimizer: bool = False
    """Shards each weight and its optimiser state over the ranks that would hold copies, as ZeRO does."""
    shard_frozen_weights: bool = False
    """Shards frozen matrices over the data and context ranks. It saves memory only in recomputed layers."""
    parallel_optimizer_config: OptimizerSharding = OptimizerSharding()
    """The details of `enable_parallel_optimizer`."""
    pipeline_config: PipelineOptions = PipelineOptions()
    """The pipeline's schedule."""
    strategy_ckpt_save_file: str = ""
    """Stands in for `strategy_ckpt_config.save_file` when that is not set."""
    strategy_ckpt_load_file: str = ""
    """Stands in for `strategy_ckpt_config.load_file` when that is not set."""
    strategy_ckpt_config: StrategyFiles = StrategyFiles()
    """MindSpore's strategy files, which record how each weight is split. mindtrain's checkpoints need none."""

    @property
    def strategy_to_save(self) -> str:
        return self.strategy_ckpt_config.save_file or self.strategy_ckpt_save_file or "ckpt_strategy.ckpt"

    @property
    def strategy_to_load(self) -> str:
        return self.strategy_ckpt_config.load_file or self.strategy_ckpt_load_file

    @property
    def named_dataset_strategy(self) -> str | None:
        """A name suits every layout, while a list is written for one."""
        return self.dataset_strategy if isinstance(self.dataset_strategy, str) else None

    @model_validator(mode="before")
    @classmethod
    def _with_full_batch(cls, keys: Any) -> Any:
        """In MindSpore, a `dataset_strategy` that is a name does nothing but set `full_batch`."""
        match keys:
            case {"dataset_strategy": "data_parallel"} if keys.get("full_batch") in (None, "None"):
                return {**keys, "full_batch": False}
        return keys

    @field_validator("dataset_strategy")
    @classmethod
    def _agrees_with_full_batch(cls, strategy: Any, info: ValidationInfo) -> Any:
        meant = strategy == "full_batch"
        if isinstance(strategy, str) and info.data.get("full_batch", meant) != meant:
            raise ValueError(f"{strategy} means full_batch: {meant}, but that is {not meant}. Make the two agree")
        return strategy

    @field_validator("parallel_mode")
    @classmethod
    def _named_mode(cls, mode: str) -> str:
        name = _PARALLEL_MODES.get(mode.lower(), mode.lower())
        if name not in (DATA_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL):
            raise ValueError(f"should be 0 (data), 1 (semi-auto) or 2 (auto), not {mode}; hybrid mode is not supported")
        return name


class Degrees(Section):
    data_parallel: Count = 1
    """The number of replicas of the model, each of which takes its own rows."""
    model_parallel: Count = 1
    """The tensor-parallel degree: the devices that split each layer's heads and matrices."""
    pipeline_stage: Count = 1
    """The number of pipeline stages that the layers are shared out among."""
    context_parallel: Count = 1
    """The devices that split each row's tokens."""
    expert_parallel: Count = 1
    """The devices that share out a layer's experts. They are among a stage's devices, so this adds none."""
    micro_batch_num: Count = 1
    """The micro-batches of one step in a pipeline, at least one for each stage. Without a pipeline it is unused."""
    use_seq_parallel: bool = False
    """Splits norms and residuals by token over the `model_parallel` devices, which saves memory."""
    vocab_emb_dp: bool = True
    """Keeps the embedding whole, and not split by `model_parallel`. A pipeline or a tied head may still split it."""


LayerCounts = bool | list[Index] | list[list[Index]]


class Recompute(Section):
    recompute: LayerCounts = False
    """Recomputes whole layers: True for all, or a list of how many for each pipeline stage, or for each chunk."""
    select_recompute: LayerCounts = False
    """Chooses layers in the same way, but recomputes only norms, activations, dropout and unfused attention."""
    parallel_optimizer_comm_recompute: bool = False
    """With `recompute`, gathers sharded weights again for the backward pass instead of keeping them."""
    mp_comm_recompute: bool = True
    """Whether a recomputed layer repeats its collectives. False keeps their results, which takes more memory."""
    recompute_slice_activation: bool = False
    """With `recompute`, keeps each layer's input in slices, by turning on sequence parallelism."""

    @field_validator("select_recompute", mode="before")
    @classmethod
    def _without_patterns(cls, setting: Any) -> Any:
        return layers_of_patterns(setting)
