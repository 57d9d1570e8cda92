"""The typed sections of a recipe. docs/recipes.md says what each key does."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mindtrain import limits
from mindtrain.config.adapters import Patterns, PetConfig, Tokens
from mindtrain.config.conversations import ConversationKeys
from mindtrain.config.members import Member
from mindtrain.config.older_moe import OlderMoeKeys
from mindtrain.config.operations import OperationKeys
from mindtrain.config.schema import (
    Component,
    Count,
    Fraction,
    Index,
    Integer,
    NonNegative,
    Section,
    default_type,
    parse,
    with_default_type,
)
from mindtrain.config.spellings import DATASET_SPELLINGS, layers_of_patterns
from mindtrain.config.swap import Swap

DATA_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL = "data_parallel", "semi_auto_parallel", "auto_parallel"
_PARALLEL_MODES = {"0": DATA_PARALLEL, "1": SEMI_AUTO_PARALLEL, "2": AUTO_PARALLEL, "3": "hybrid_parallel"}
# In these two, MindFormers' layers split themselves by `parallel_config`. Ours always do.
_PARALLEL_MODES |= dict.fromkeys(("manual_parallel", "stand_alone"), SEMI_AUTO_PARALLEL)
ONE_F_ONE_B, GPIPE, ZERO_BUBBLE_V = "1f1b", "gpipe", "zero_bubble_v"
USUAL_TRANSFORM = "BaseXModalToTextTransform"
_DATA_PATHS = ("dataset_dir", "data_files", "annotation_file")
_EXECUTION_MODES = {"0": 0, "1": 1, "GRAPH_MODE": 0, "PYNATIVE_MODE": 1}


class Runner(Section):
    epochs: Count = 1
    batch_size: Count = 1
    gradient_accumulation_steps: Count = 1
    sink_mode: bool = True
    sink_size: Integer = 1
    max_non_finite_steps: Count = 10

    @field_validator("sink_size")
    @classmethod
    def _steps_or_epoch(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError(f"should be a number of steps, or -1 for an epoch, not {size}")
        return size


class Jit(Section):
    jit_level: Literal["O0", "O1", "O2"] = "O0"


class AscendOptions(Section):
    precision_mode: str | None = None
    parallel_speed_up_json_path: str | None = None


class Context(Section):
    mode: Annotated[Literal[0, 1], BeforeValidator(lambda mode: _EXECUTION_MODES.get(str(mode), mode))] = 0
    device_target: Annotated[
        Literal["Ascend", "CPU"],
        BeforeValidator(lambda name: {"cpu": "CPU", "ascend": "Ascend"}.get(str(name).lower(), name)),
    ] = "Ascend"
    device_id: Index | None = None
    max_device_memory: str | None = None
    mempool_block_size: str | None = None
    memory_optimize_level: Literal["O0", "O1"] | None = None
    max_call_depth: Count = 10000
    graph_kernel_flags: str | None = None
    save_graphs: bool | Annotated[int, Field(ge=0, le=3)] = False
    save_graphs_path: str = "./graph"
    enable_compile_cache: bool = False
    compile_cache_path: str = ""
    share_layer_graphs: bool = False
    deterministic: Annotated[bool, BeforeValidator(lambda on: {"ON": True, "OFF": False}.get(str(on), on))] = False
    jit_config: Jit = Jit()
    ascend_config: AscendOptions = AscendOptions()

    @field_validator("max_device_memory", "mempool_block_size")
    @classmethod
    def _gigabytes(cls, size: str) -> str:
        if not re.fullmatch(r"\d+(\.\d+)?GB", size) or not float(size[:-2]):
            raise ValueError(f"should be a size such as '58GB', not '{size}'")
        return size

    @property
    def memory_cap_mib(self) -> float | None:
        return float(self.max_device_memory[:-2]) * 1024 if self.max_device_memory else None


class OptimizerSharding(Section):
    gradient_accumulation_shard: bool = False
    parallel_optimizer_threshold: Index = 64
    optimizer_weight_shard_size: Integer = -1


class StrategyFiles(Section):
    save_file: str = ""
    load_file: str = ""
    only_trainable_params: bool = True


class PipelineOptions(Section):
    pipeline_interleave: bool | None = None
    pipeline_scheduler: Literal["1f1b", "gpipe", "zero_bubble_v", "seqpipe", "seqvpp", "seqsmartvpp"] = "1f1b"

    @property
    def schedule(self) -> str:
        """The schedules that pass each row in pieces compute what 1f1b does, so it stands in for them."""
        return self.pipeline_scheduler if self.pipeline_scheduler in (GPIPE, ZERO_BUBBLE_V) else ONE_F_ONE_B


class Parallel(Section):
    parallel_mode: str = SEMI_AUTO_PARALLEL
    gradients_mean: bool = False
    loss_repeated_mean: bool = True
    full_batch: bool = True
    dataset_strategy: Literal["full_batch", "data_parallel"] | list[list[Count]] | None = None
    search_mode: Literal["sharding_propagation", "recursive_programming", "dynamic_programming"] = (
        "sharding_propagation"
    )
    enable_alltoall: bool = False
    enable_parallel_optimizer: bool = False
    shard_frozen_weights: bool = False
    parallel_optimizer_config: OptimizerSharding = OptimizerSharding()
    pipeline_config: PipelineOptions = PipelineOptions()
    strategy_ckpt_save_file: str = ""
    strategy_ckpt_load_file: str = ""
    strategy_ckpt_config: StrategyFiles = StrategyFiles()

    @property
    def strategy_to_save(self) -> str:
        return self.strategy_ckpt_config.save_file or self.strategy_ckpt_save_file or "ckpt_strategy.ckpt"

    @property
    def strategy_to_load(self) -> str:
        return self.strategy_ckpt_config.load_file or self.strategy_ckpt_load_file

    @field_validator("parallel_mode")
    @classmethod
    def _named_mode(cls, mode: str) -> str:
        name = _PARALLEL_MODES.get(mode.lower(), mode.lower())
        if name not in (DATA_PARALLEL, SEMI_AUTO_PARALLEL, AUTO_PARALLEL):
            raise ValueError(f"should be 0 (data), 1 (semi-auto) or 2 (auto), not {mode}; hybrid mode is not supported")
        return name


class Degrees(Section):
    data_parallel: Count = 1
    model_parallel: Count = 1
    pipeline_stage: Count = 1
    context_parallel: Count = 1
    expert_parallel: Count = 1
    micro_batch_num: Count = 1
    use_seq_parallel: bool = False
    vocab_emb_dp: bool = True


LayerCounts = bool | list[Index] | list[list[Index]]


class Recompute(Section):
    """`recompute` and `select_recompute` are a switch, or the number of layers for each stage or each chunk."""

    recompute: LayerCounts = False
    select_recompute: LayerCounts = False
    parallel_optimizer_comm_recompute: bool = False
    mp_comm_recompute: bool = True
    recompute_slice_activation: bool = False

    @field_validator("select_recompute", mode="before")
    @classmethod
    def _without_patterns(cls, setting: Any) -> Any:
        return layers_of_patterns(setting)


class Architecture(Section):
    type: str | None = None


class Interleaving(Section):
    """The one key of `model_config` that decides the layout, which is worked out before the model is known."""

    pp_interleave_num: Count | None = None


class Model(Section):
    # Checked by the model's own config class, once pretrained_model_dir has been read.
    settings: dict[str, Any] = Field(default_factory=dict, alias="model_config")
    arch: Architecture | None = None

    @property
    def pp_interleave_num(self) -> int | None:
        written = {key: self.settings.get(key) for key in Interleaving.model_fields}
        return parse(Interleaving, written, "model.model_config").pp_interleave_num

    @property
    def is_dynamic(self) -> bool:
        """Whether the recipe expects rows of varying length. The model itself never sees this key."""
        return str(self.settings.get("is_dynamic")).lower() in ("true", "1")


class Dataset(Section):
    spellings: ClassVar[dict[str, str]] = DATASET_SPELLINGS

    data_loader: Component
    mix: list[Member] = []
    rows_per_epoch: Annotated[Count, Field(le=limits.EPOCH_ROWS)] | None = None
    max_passes: Annotated[Count, Field(le=limits.PASSES)] = 20
    validation_split: NonNegative = 0
    tokenizer: dict[str, Any] | None = None
    modal_to_text_transform: Annotated[Component, default_type(USUAL_TRANSFORM)] | None = None
    input_columns: list[str] | None = None
    pad_token_id: Index | None = None
    eod_reset: bool | None = None
    eod_id: Index | None = None
    eod_mask_loss: bool | None = None
    dynamic_batch: bool = False
    drop_remainder: bool = True
    repeat: Count = 1
    num_parallel_workers: Count | None = None
    python_multiprocessing: bool = False
    prefetch_size: Count = 1
    numa_enable: bool = False
    max_dropped_share: Fraction = 0.1

    @model_validator(mode="before")
    @classmethod
    def _with_a_loader(cls, keys: Any) -> Any:
        """The loader that the members share has the type of the first of them, unless it names its own."""
        match keys:
            case {"mix": [{"data_loader": {"type": str(first)}}, *_]}:
                shared = keys.get("data_loader")
                return {**keys, "data_loader": with_default_type({} if shared is None else shared, first)}
        return keys

    @field_validator("validation_split")
    @classmethod
    def _share_or_rows(cls, size: float) -> float:
        if size > 1 and size % 1:
            raise ValueError(f"should be a share below 1, or a whole number of rows, not {size}")
        return size

    @property
    def is_placeholder(self) -> bool:
        """MindFormers' recipes carry sections whose path is left empty for the user to fill in."""
        loaders = [member.loader_over(self.data_loader) for member in self.mix] or [self.data_loader.options]
        paths = [[value for key, value in loader.items() if key in _DATA_PATHS] for loader in loaders]
        return all(own and not any(own) for own in paths)


class Recipe(OperationKeys):
    run_mode: Literal["train", "finetune", "eval", "predict"] = "train"
    seed: Annotated[Index, Field(lt=2**32)] = 0
    output_dir: Annotated[str, Field(min_length=1)] = "./output"
    pretrained_model_dir: str = ""
    load_checkpoint: str = ""
    src_strategy_path_or_dir: str = ""
    resume_training: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    accept_changes: list[str] = []
    trust_remote_code: bool = False
    register_path: str = ""

    model: Model = Model()
    moe_config: OlderMoeKeys = OlderMoeKeys()
    task: Component | None = None
    pet_config: PetConfig | None = None
    freeze: Patterns = []
    new_tokens: Tokens = []

    train_dataset: Dataset | None = None
    train_dataset_task: Component = Component(type="CausalLanguageModelDataset")
    eval_dataset: Dataset | None = None
    eval_dataset_task: Component = Component(type="CausalLanguageModelDataset")
    do_eval: bool | None = None
    eval_step_interval: Integer = 100
    eval_epoch_interval: Integer = -1
    metric: Component | list[Component] | None = None
    eval_callbacks: list[Component] = []
    auto_tune: bool = False
    filepath_prefix: Annotated[str, Field(min_length=1)] = "./autotune"
    autotune_per_step: Index = 10

    conversations: ConversationKeys = ConversationKeys()

    predict_data: list[str] = []
    predict_batch_size: Count | None = None
    predict_template: Literal["auto", "none", "chat", "alpaca"] = "auto"
    predict_encoding: str | None = None
    predict_columns: dict[str, str] = {}
    predict_sheet: str | None = None
    processor: Component = Component(type="TextProcessor")

    trainer: Component = Component(type="CausalLanguageModelingTrainer")
    runner_config: Runner = Runner()
    runner_wrapper: Component = Component(type="MFTrainOneStepCell")
    optimizer: Component = Component(type="AdamW")
    lr_schedule: Component | None = None
    callbacks: list[Component] = []

    context: Context = Context()
    use_parallel: bool = False
    parallel: Parallel = Parallel()
    parallel_config: Degrees = Degrees()
    micro_batch_interleave_num: Count = 1
    recompute_config: Recompute = Recompute()
    swap_config: Swap = Swap()
    replan_to_fit: bool = False
    only_save_strategy: bool = False

    @field_validator("predict_data", "accept_changes", mode="before")
    @classmethod
    def _as_list(cls, values: Any) -> Any:
        return values if isinstance(values, list | tuple) else [values] * (values != "")

    @property
    def output_path(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def trains(self) -> bool:
        return self.run_mode in ("train", "finetune")

    @property
    def has_eval_data(self) -> bool:
        return self.eval_dataset is not None and not self.eval_dataset.is_placeholder

    @property
    def holds_out(self) -> bool:
        """Whether the evaluation data is a part of `train_dataset`."""
        return self.train_dataset is not None and self.train_dataset.validation_split > 0

    @property
    def evaluates(self) -> bool:
        has_data = self.has_eval_data or self.holds_out
        return self.run_mode == "eval" or (self.trains and (has_data if self.do_eval is None else self.do_eval))

    @property
    def predicts(self) -> bool:
        return self.run_mode == "predict"
