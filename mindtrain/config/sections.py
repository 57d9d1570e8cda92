"""The typed sections of a recipe. The first paragraph under each key is its meaning in docs/keys.md."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mindtrain import limits
from mindtrain.config.adapters import Patterns, PetConfig, Tokens
from mindtrain.config.best import EarlyStopping, KeepBest
from mindtrain.config.conversations import ConversationKeys
from mindtrain.config.members import Member
from mindtrain.config.older_moe import OlderMoeKeys
from mindtrain.config.operations import OperationKeys, is_address
from mindtrain.config.parallelism import Degrees, Parallel, Recompute
from mindtrain.config.samples import Samples
from mindtrain.config.schema import (
    Component,
    Count,
    Fraction,
    Index,
    Integer,
    NonNegative,
    Section,
    Texts,
    default_type,
    parse,
    short_for,
    with_default_type,
)
from mindtrain.config.spellings import DATASET_SPELLINGS
from mindtrain.config.swap import Swap

USUAL_TRANSFORM = "BaseXModalToTextTransform"
_DATA_PATHS = ("dataset_dir", "data_files", "annotation_file")
_EXECUTION_MODES = {"0": 0, "1": 1, "GRAPH_MODE": 0, "PYNATIVE_MODE": 1}


class Runner(Section):
    epochs: Count = 1
    """How many times training goes through the data."""
    max_steps: Count | None = None
    """The run's length in steps, in place of `epochs`. The data repeats if need be, and the schedule spans it."""
    stop_step: Index = 0
    """Ends the run after this step, with the schedule of its whole length; 0 is off."""
    batch_size: Count = 1
    """The rows in one micro-batch of one data-parallel replica."""
    gradient_accumulation_steps: Count = 1
    """The micro-batches whose gradients make one update. A pipeline takes `micro_batch_num` instead."""
    sink_mode: bool = True
    """On Ascend, feeds batches through a queue on the card, so that a step need not wait for the host."""
    sink_size: Integer = 1
    """With `sink_mode`, the steps that are queued before the host waits for their results; -1 is an epoch."""
    max_non_finite_steps: Count = 10
    """The run stops after this many steps in a row are skipped for gradients that are not finite."""

    @field_validator("sink_size")
    @classmethod
    def _steps_or_epoch(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError(f"should be a number of steps, or -1 for an epoch, not {size}")
        return size


class Jit(Section):
    jit_level: Literal["O0", "O1", "O2"] = "O0"
    """`O0` runs operators one by one, `O1` also fuses some, and `O2` hands the whole graph to CANN's graph engine."""


class AscendOptions(Section):
    precision_mode: str | None = None
    """The precision that CANN's operators may compute in, such as `must_keep_origin_dtype`."""
    parallel_speed_up_json_path: str | None = None
    """A JSON file of MindSpore's switches for overlapping communication, which win over the defaults."""


class Context(Section):
    mode: Annotated[Literal[0, 1], BeforeValidator(lambda mode: _EXECUTION_MODES.get(str(mode), mode))] = 0
    """0 compiles the step as a graph; 1 runs it eagerly (PyNative), to debug a model that is not split."""
    device_target: Annotated[
        Literal["Ascend", "CPU"],
        BeforeValidator(lambda name: {"cpu": "CPU", "ascend": "Ascend"}.get(str(name).lower(), name)),
    ] = "Ascend"
    """Whether the job runs on Ascend NPUs or on the CPU."""
    device_id: Index | None = None
    """The card that a job of one device runs on. With several, the launcher gives each worker its card."""
    max_device_memory: str | None = None
    """The most memory that MindSpore may take on each card, such as `58GB`. It is lowered to what is free."""
    mempool_block_size: str | None = None
    """The amount by which MindSpore's memory pool on a card grows, such as `1GB`."""
    memory_optimize_level: Literal["O0", "O1"] | None = None
    """`O0` allocates tensors as the step runs; `O1` plans their places beforehand, which usually saves memory."""
    max_call_depth: Count = 10000
    """The deepest nesting of calls that MindSpore's compiler accepts."""
    graph_kernel_flags: str | None = None
    """Options for MindSpore's operator fusion on Ascend, passed on as `MS_DEV_GRAPH_KERNEL_FLAGS`."""
    save_graphs: bool | Annotated[int, Field(ge=0, le=3)] = False
    """Writes the compiler's intermediate graphs, with more of them from 1 to 3; True is 2."""
    save_graphs_path: str = "./graph"
    """The folder that `save_graphs` writes to."""
    enable_compile_cache: bool = False
    """On Ascend, saves the compiled graphs, so that a later start of the same job loads them."""
    compile_cache_path: str = ""
    """The folder for those graphs. Unset, it is `compile_cache` in `output_dir`."""
    share_layer_graphs: bool = False
    """Compiles alike layers once, in training with one micro-batch a step. It may take more memory."""
    deterministic: Annotated[bool, BeforeValidator(lambda on: {"ON": True, "OFF": False}.get(str(on), on))] = False
    """On Ascend, uses kernels that give the same result on every run, which may be slower."""
    jit_config: Jit = Jit()
    """How the graph is compiled for Ascend."""
    ascend_config: AscendOptions = AscendOptions()
    """Options that only an Ascend card has."""

    @field_validator("max_device_memory", "mempool_block_size")
    @classmethod
    def _gigabytes(cls, size: str) -> str:
        if not re.fullmatch(r"\d+(\.\d+)?GB", size) or not float(size[:-2]):
            raise ValueError(f"should be a size such as '58GB', not '{size}'")
        return size

    @property
    def memory_cap_mib(self) -> float | None:
        return float(self.max_device_memory[:-2]) * 1024 if self.max_device_memory else None


class Architecture(Section):
    type: str | None = None
    """The model's class, such as `LlamaRewardModel`. Unset, it is the language model of the config's family."""


class Interleaving(Section):
    """The one key of `model_config` that decides the layout, which is worked out before the model is known."""

    pp_interleave_num: Count | None = None


class Model(Section):
    settings: dict[str, Any] = Field(default_factory=dict, alias="model_config")
    """The model's [own keys](#models), which are laid over the config.json of `pretrained_model_dir`.

    The model's config class checks them, once that folder has been read.
    """
    arch: Architecture | None = None
    """Which class is built from those keys."""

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
    """The [loader](#loaders) that reads the data. With a `mix`, it holds what the members' loaders share."""
    mix: list[Member] = []
    """Several datasets to draw rows from, each a [member](#a-member-of-mix)."""
    rows_per_epoch: Annotated[Count, Field(le=limits.EPOCH_ROWS)] | None = None
    """The rows in an epoch of a `mix`. Unset, it is enough for every row of every member."""
    max_passes: Annotated[Count, Field(le=limits.PASSES)] = 20
    """A `mix` is refused if an epoch would go through one of its members more often than this."""
    validation_split: NonNegative = 0
    """The training rows to hold out for evaluation: a share below 1, or a whole number of rows. 0 is none."""
    tokenizer: dict[str, Any] | None = None
    """The [tokenizer](#tokenizers) for a loader or handler that names none. Unset, it is `processor.tokenizer`."""
    modal_to_text_transform: Annotated[Component, default_type(USUAL_TRANSFORM)] | None = None
    """For a vision model, the [transform](#transforms) that prepares records with images."""
    input_columns: list[str] | None = None
    """The MindRecord columns to read. Unset, all are read."""
    pad_token_id: Index | None = None
    """The id that fills a row's padding. Unset, it is 0, or 2 for `RewardModelDataset`."""
    eod_reset: bool | None = None
    """Restarts positions and attention after each end-of-document token. Unset, the model or the loader decides."""
    eod_id: Index | None = None
    """The id of the token that ends a document. Unset, it is the one that the data records."""
    eod_mask_loss: bool | None = None
    """Takes no loss at an end-of-document token, whose target would be the next document's first token."""
    dynamic_batch: bool = False
    """Lets MindRecord rows differ in length. They are still padded to `seq_length`."""
    drop_remainder: bool = True
    """Drops an epoch's last batch if it is short. Evaluation always keeps it."""
    repeat: Count = 1
    """The passes over the data that count as one epoch."""
    num_parallel_workers: Count | None = None
    """The workers that tokenise text or decode images. Unset, text gets one a core, up to 32, and images one."""
    python_multiprocessing: bool | None = None
    """Whether the workers are processes, and not threads. Unset, they are for text with no `num_parallel_workers`."""
    prefetch_size: Count = 1
    """The batches that are prepared ahead of the step that needs them."""
    numa_enable: bool = False
    """Has MindSpore's data pipeline bind the process to one NUMA node of the host."""
    max_dropped_share: Fraction = 0.1
    """The dataset is refused if a larger share of its records than this has to be dropped."""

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
    """What the run does. `finetune` is `train`, but insists on starting weights."""
    seed: Annotated[Index, Field(lt=2**32)] = 0
    """Fixes the random starting weights, the order of the data, dropout and sampling."""
    output_dir: Annotated[str, Field(min_length=1)] = "./output"
    """The folder for checkpoints, metrics and logs."""
    pretrained_model_dir: str = ""
    """A Hugging Face folder or hub name, which gives the model's config, its tokenizer and its weights."""
    load_checkpoint: str = ""
    """The weights to start from, in place of the pretrained ones: a checkpoint, an output folder or a weights file."""
    src_strategy_path_or_dir: str = ""
    """The strategy files that say how the weights in MindFormers' `rank_N` folders were split."""
    resume_training: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    """True goes on from the newest sound checkpoint, with its optimiser and step; a name picks the checkpoint."""
    accept_changes: Texts = []
    """The keys or sections that may differ from those of the run that is resumed."""
    seq_length: Count | None = None
    """The tokens in a row. It replaces the lengths of the model and of every loader, handler and transform."""
    trust_remote_code: bool = False
    """Lets a tokenizer run the Python code in its folder."""
    register_path: str = ""
    """A folder whose `.py` files are imported, so that a `type` can name your own classes."""

    model: Model = Model()
    """Which model is built."""
    moe_config: OlderMoeKeys = OlderMoeKeys()
    """MindFormers' older names for the [keys of a mixture of experts](#mixtures-of-experts)."""
    task: Component | None = None
    """[What is learned](#tasks). Without a `type`, it is `reward` for a reward model's class, or else `causal_lm`."""
    pet_config: PetConfig | None = None
    """Trains LoRA adapters, and freezes the model's own weights."""
    freeze: Patterns = []
    """Regular expressions. A weight does not train if one of them is found in its Hugging Face name."""
    new_tokens: Tokens = []
    """Tokens to add to the tokenizer. The embedding and the head grow to hold them."""

    train_dataset: Dataset | None = None
    """The data to train on."""
    train_dataset_task: Component = Component(type="CausalLanguageModelDataset")
    """The [dataset class](#datasets) that makes rows of the training data. A task may replace the default."""
    eval_dataset: Dataset | None = None
    """The data to evaluate on."""
    eval_dataset_task: Component = Component(type="CausalLanguageModelDataset")
    """The dataset class that makes rows of the evaluation data."""
    do_eval: bool | None = None
    """Whether training also evaluates, at intervals and at its end. Unset, it does if there is data for that."""
    eval_step_interval: Integer = 100
    """The steps between evaluations; -1 turns this interval off."""
    eval_epoch_interval: Integer = -1
    """The epochs between evaluations; -1 turns this interval off."""
    eval_on_start: bool = True
    """Also evaluates before the first step, to show what training has gained."""
    keep_best: Annotated[KeepBest | None, short_for("figure")] = None
    """Keeps the checkpoint of the best evaluation, as the run's result. True, or a figure's name, is short for it."""
    early_stopping: Annotated[EarlyStopping | None, short_for("patience")] = None
    """Ends a run that no longer improves, and turns `keep_best` on. True, or the patience, is short for it."""
    metric: Component | list[Component] | None = None
    """The [metrics](#metrics) that an evaluation computes."""
    eval_samples: Samples = Samples()
    """Prompts that the model answers at each evaluation, for you to read."""
    eval_callbacks: list[Component] = []
    """The [callbacks](#callbacks) that are called around each evaluation."""
    auto_tune: bool = False
    """Has MindSpore tune the data pipeline's workers and queues as the run goes. The rows stay the same."""
    filepath_prefix: Annotated[str, Field(min_length=1)] = "./autotune"
    """The folder where `auto_tune` writes the settings that it finds."""
    autotune_per_step: Index = 10
    """The steps between the rounds of `auto_tune`; 0 is once an epoch."""

    conversations: ConversationKeys = ConversationKeys()
    """How conversations are read and worded, in training, evaluation and prediction alike."""

    predict_data: Texts = []
    """What `run_mode: predict` answers: prompts, `.txt` files with one a line, or files of records."""
    predict_batch_size: Count | None = None
    """The prompts that a replica answers at once. Unset, it is `runner_config.batch_size`."""
    predict_template: Literal["auto", "none", "chat", "alpaca"] = "auto"
    """How a prompt is worded. `auto` words it as the model was taught, and `none` leaves plain text as it is."""
    predict_encoding: str | None = None
    """The encoding of the files in `predict_data`, such as `gbk`, if they are not Unicode."""
    predict_columns: dict[str, str] = {}
    """Maps a field to the column that holds it in those files."""
    predict_sheet: str | None = None
    """The sheet to read, if such a file is a workbook."""
    processor: Component = Component(type="TextProcessor")
    """The [processor](#processors), which names the tokenizer for prompts."""

    trainer: Component = Component(type="CausalLanguageModelingTrainer")
    """The [class](#trainers) that runs the training loop."""
    runner_config: Runner = Runner()
    """The length of the run and the size of its batches."""
    runner_wrapper: Component = Component(type="MFTrainOneStepCell")
    """The [training step](#steps), with its gradient clipping and loss scale."""
    optimizer: Component = Component(type="AdamW")
    """The [optimiser](#optimisers). Its learning rate comes from `lr_schedule`."""
    lr_schedule: Component | None = None
    """The learning rate and its [schedule](#schedules). Training needs this section."""
    callbacks: list[Component] = []
    """The [callbacks](#callbacks) that log, save and upload as training goes."""

    context: Context = Context()
    """The device, and MindSpore's settings for compiling and for memory."""
    use_parallel: bool = False
    """Splits the job as `parallel` and `parallel_config` say. With False, every degree is 1."""
    parallel: Parallel = Parallel()
    """How MindSpore runs a job that is split over devices."""
    parallel_config: Degrees = Degrees()
    """The degrees of parallelism. The data, model, context and pipeline degrees multiply to the device count."""
    micro_batch_interleave_num: Count = 1
    """Gives a parallel job's micro-batch this many parts of `batch_size` rows, to overlap their communication."""
    recompute_config: Recompute = Recompute()
    """Activation checkpointing, which saves memory by computing activations again in the backward pass."""
    swap_config: Swap = Swap()
    """Keeps activations in the host's memory until the backward pass."""
    replan_to_fit: bool = False
    """If the layout does not fit, takes the quickest that does. It is on by default for MindFormers' layouts."""
    only_save_strategy: bool = False
    """Stops after compiling, once the strategy files are written."""

    @property
    def output_path(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def local_train_url(self) -> str:
        """`train_url` if it names a folder, which then stands for `output_dir`."""
        return "" if is_address(self.train_url) else self.train_url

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
