"""The top-level keys for the console, profiling, trackers and OBS. None of them changes what a run computes."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from mindtrain.config.schema import Count, Index, Integer, Positive, Section, short_for
from mindtrain.config.spellings import TOP_LEVEL_SPELLINGS

_PROJECT_NAMES = {
    "wandb": (r"[^/\\#?%:]{0,128}", "at most 128 characters, and none of / \\ # ? % :"),
    "swanlab": (r"[0-9A-Za-z_.+-]{0,100}", "at most 100 characters, of ASCII letters, digits and _ . + -"),
}


def is_address(text: object) -> bool:
    """Whether a value is the address of an object or a folder in a bucket."""
    return isinstance(text, str) and text.lower().startswith(("obs://", "s3://"))


def checked_address(text: str) -> str:
    if not re.fullmatch(r"(?i:obs|s3)://[a-z0-9][a-z0-9.-]+(/.*)?", text):
        raise ValueError(f"should be an address such as obs://bucket/folder, not '{text}'")
    return text


class TensorBoard(Section):
    enabled: bool = True
    """Writes the metrics as TensorBoard events."""
    tensorboard_dir: str = ""
    """The folder for the events. Unset, it is `tensorboard` in `output_dir`."""
    tensorboard_queue_size: Count = 10
    """The events that may wait in memory to be written."""
    log_loss_scale_to_tensorboard: bool = True
    """Includes the loss scale."""
    log_timers_to_tensorboard: bool = True
    """Includes the step's time and the rates that follow from it."""
    log_expert_load_to_tensorboard: bool = True
    """Includes the experts' load."""


class Tracker(Section):
    project: str = ""
    """The project that the run is listed in. Unset, it is the one in the client's own variable, or `mindtrain`."""
    name: str = ""
    """The run's name. Unset, it is the one in the client's own variable, or that of the output folder."""
    team: str = ""
    """The team that owns the project: W&B's entity, or SwanLab's workspace. Unset, it is the account's own."""
    group: str = ""
    """A name that related runs share."""
    tags: list[str] = []
    """Labels for the run."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes files, for the client's `sync` command. Unset, the client's own settings decide."""
    time_out: Positive = 60
    """For how many seconds a run that has ended waits for the tracker to send the rest."""

    spellings: ClassVar[dict[str, str]] = {"entity": "team", "workspace": "team"}


class OperationKeys(Section):
    spellings: ClassVar[dict[str, str]] = TOP_LEVEL_SPELLINGS

    progress_bar: bool = True
    """On a terminal, shows a progress bar and writes the log to `run.log`. False prints the log there too."""

    profile: bool = False
    """Records some steps with MindSpore's profiler."""
    profile_start_step: Integer = 1
    """The first step to record, counted from 1."""
    profile_stop_step: Integer = 10
    """The last step to record."""
    init_start_profile: bool = False
    """Also records compiling and loading, if `profile_start_step` is 1."""
    profile_communication: bool = False
    """On Ascend, raises `profile_level` to at least 1, which has the collectives' times."""
    profile_memory: bool = False
    """Also records memory allocations."""
    profile_rank_ids: list[Index] = []
    """The ranks that record. Unset, all do, unless `profile_pipeline` picks some."""
    profile_pipeline: bool = False
    """Has the first rank of each pipeline stage record, besides those in `profile_rank_ids`."""
    profile_output: str = ""
    """The folder that gets the `profile` folder. Unset, it is `output_dir`."""
    profile_level: Annotated[Index, Field(le=2)] = 1
    """On Ascend, how much is recorded: 0 has the kernels' times, and 1 and 2 add collectives and more detail."""
    with_stack: bool = False
    """Also records Python's call stacks."""
    data_simplification: bool = True
    """On Ascend, has the profiler delete its intermediate files after analysing them."""
    mstx: bool = False
    """On Ascend, also records the marks that code sets with MindSpore's `mstx` interface."""

    tensorboard: Annotated[TensorBoard, BeforeValidator(lambda on: {"enabled": on} if isinstance(on, bool) else on)] = (
        TensorBoard()
    )
    """What is written for TensorBoard. `tensorboard: False` writes nothing."""
    tensorboard_dir: str = ""
    """Stands in for `tensorboard.tensorboard_dir` when that is not set."""
    wandb: Annotated[Tracker | None, short_for()] = None
    """Sends the metrics to Weights & Biases. `wandb: True` takes the defaults."""
    swanlab: Annotated[Tracker | None, short_for()] = None
    """Sends the metrics to SwanLab. `swanlab: True` takes the defaults."""
    peak_tflops: Positive | None = None
    """One device's peak rate in TFLOP/s, for reporting utilisation. Unset, it is the chip's, or is timed on a CPU."""

    data_url: str = ""
    """A folder, or an address in OBS (Huawei Cloud's object storage), where the recipe's data paths are looked up."""
    train_url: str = ""
    """A folder that becomes `output_dir`, or an OBS address that `output_dir` is uploaded to."""
    remote_save_url: str = ""
    """An OBS address to upload `output_dir` to, if `train_url` is not one."""
    download_dir: str = ""
    """Where downloads from OBS are kept. Unset, `/cache/mindtrain` on ModelArts, or `~/.cache/mindtrain/obs`."""
    obs_time_out: Positive = 300
    """For how many seconds a failing request to OBS is tried again."""

    @property
    def tensorboard_folder(self) -> str:
        return self.tensorboard.tensorboard_dir or self.tensorboard_dir

    @field_validator("wandb", "swanlab")
    @classmethod
    def _project_name(cls, tracker: Tracker | None, key: ValidationInfo) -> Tracker | None:
        pattern, rule = _PROJECT_NAMES[str(key.field_name)]
        if tracker and not re.fullmatch(pattern, tracker.project):
            raise ValueError(f"its project should have {rule}")
        return tracker

    @field_validator("data_url", "train_url")
    @classmethod
    def _folder_or_address(cls, place: str) -> str:
        return checked_address(place) if ":/" in place else place

    @field_validator("remote_save_url")
    @classmethod
    def _address_or_placeholder(cls, text: str) -> str:
        """MindFormers' recipes have a placeholder sentence here, which is read as no address."""
        return checked_address(text) if ":/" in text or (text and " " not in text) else ""

    @model_validator(mode="after")
    def _steps_to_profile(self) -> Any:
        first, last = self.profile_start_step, self.profile_stop_step
        if self.profile and not 1 <= first <= last:
            raise ValueError(f"profile_start_step: should be from 1 to profile_stop_step, {last}, not {first}")
        return self
