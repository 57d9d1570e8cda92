"""The top-level keys for profiling, TensorBoard and OBS. None of them changes what a run computes."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mindtrain.config.schema import Count, Index, Integer, Positive, Section
from mindtrain.config.spellings import TOP_LEVEL_SPELLINGS


def is_address(text: object) -> bool:
    """Whether a value is the address of an object or a folder in a bucket."""
    return isinstance(text, str) and text.lower().startswith(("obs://", "s3://"))


def checked_address(text: str) -> str:
    if not re.fullmatch(r"(?i:obs|s3)://[a-z0-9][a-z0-9.-]+(/.*)?", text):
        raise ValueError(f"should be an address such as obs://bucket/folder, not '{text}'")
    return text


class TensorBoard(Section):
    enabled: bool = True
    tensorboard_dir: str = ""
    tensorboard_queue_size: Count = 10
    log_loss_scale_to_tensorboard: bool = True
    log_timers_to_tensorboard: bool = True
    log_expert_load_to_tensorboard: bool = True


class OperationKeys(Section):
    spellings: ClassVar[dict[str, str]] = TOP_LEVEL_SPELLINGS

    profile: bool = False
    profile_start_step: Integer = 1
    profile_stop_step: Integer = 10
    init_start_profile: bool = False
    profile_communication: bool = False
    profile_memory: bool = False
    profile_rank_ids: list[Index] = []
    profile_pipeline: bool = False
    profile_output: str = ""
    profile_level: Annotated[Index, Field(le=2)] = 1
    with_stack: bool = False
    data_simplification: bool = True
    mstx: bool = False

    tensorboard: Annotated[TensorBoard, BeforeValidator(lambda on: {"enabled": on} if isinstance(on, bool) else on)] = (
        TensorBoard()
    )
    tensorboard_dir: str = ""
    peak_tflops: Positive | None = None

    data_url: str = ""
    train_url: str = ""
    remote_save_url: str = ""
    download_dir: str = ""
    obs_time_out: Positive = 300

    @property
    def tensorboard_folder(self) -> str:
        return self.tensorboard.tensorboard_dir or self.tensorboard_dir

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
