"""`CheckpointMonitor`: how often to save, and how many checkpoints to keep. A `CheckpointSeries` does the work."""

from typing import Annotated

from pydantic import Field

from mindtrain.checkpoint.retention import Quota
from mindtrain.config.schema import Count, NonNegative
from mindtrain.registry import register
from mindtrain.training.callbacks.base import Callback

DEFAULT_PREFIX, DEFAULT_SECONDS = "CKP", 3600


@register("callback", "CheckpointMonitor", "CheckpointMointor")
class CheckpointMonitor(Callback):
    """Asks for a series of checkpoints.

    Args:
        prefix: The start of each checkpoint folder's name. If another run has used it, a number is added.
        save_checkpoint_steps: The steps between checkpoints.
        save_checkpoint_seconds: The longest time without a checkpoint, in seconds; 0 turns the timer off.
        keep_checkpoint_max: How many of this run's newest checkpoints are kept.
        async_save: Writes in the background, from a copy of the state in the host's memory.
        integrated_save: Joins the ranks' shards into one file of whole tensors, if the ranks share `output_dir`.
    """

    def __init__(
        self,
        prefix: Annotated[str, Field(pattern=r"^[^/\\]{1,200}$")] = DEFAULT_PREFIX,
        save_checkpoint_steps: Count = 1000,
        save_checkpoint_seconds: NonNegative = DEFAULT_SECONDS,
        keep_checkpoint_max: Count = 5,
        async_save: bool = False,
        integrated_save: bool = False,
    ) -> None:
        self.prefix, self.quota = prefix, Quota(save_checkpoint_steps, keep_checkpoint_max)
        self.seconds, self.is_async, self.integrates = save_checkpoint_seconds, async_save, integrated_save
