"""All of a run's callbacks, in the order in which they are called: the recipe's, and those that every run needs."""

import time
from typing import TYPE_CHECKING

from mindtrain import registry
from mindtrain.checkpoint.mirror import upload_address
from mindtrain.config.sections import Recipe
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.callbacks.checkpoint_series import CheckpointSeries, with_series
from mindtrain.training.callbacks.loss_monitor import MFLossMonitor
from mindtrain.training.callbacks.obs_monitor import ObsMonitor
from mindtrain.training.callbacks.progress_bar import ProgressBar
from mindtrain.training.callbacks.tensorboard import TensorBoardWriter
from mindtrain.training.callbacks.tracker_log import TrackerLog
from mindtrain.training.trackers import trackers_of

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class CallbackList(list[Callback]):
    def __init__(self, recipe: Recipe) -> None:
        callbacks: list[Callback] = [
            registry.build("callback", component, f"callbacks.{index}")
            for index, component in enumerate(recipe.callbacks)
        ]
        if not any(isinstance(callback, MFLossMonitor) for callback in callbacks):
            callbacks.insert(0, MFLossMonitor())
        callbacks = with_series(callbacks)
        # Every rank has it, watched or not, because the ranks meet after each callback.
        callbacks.insert(0, ProgressBar())
        if recipe.tensorboard.enabled:
            callbacks.append(TensorBoardWriter())
        callbacks += [TrackerLog(client, settings) for client, settings in trackers_of(recipe).items()]
        if upload_address(recipe) and not any(isinstance(callback, ObsMonitor) for callback in callbacks):
            callbacks.append(ObsMonitor())
        # Uploading comes last, so that it finds what the others have written.
        super().__init__(sorted(callbacks, key=lambda callback: isinstance(callback, ObsMonitor)))
        self.series = [callback for callback in callbacks if isinstance(callback, CheckpointSeries)]

    def that_keep_weights(self) -> list[Callback]:
        """Return those that save and upload. Their `on_train_end` is called even after a failure."""
        return [callback for callback in self if isinstance(callback, CheckpointSeries | ObsMonitor)]

    def needs_state_at(self, step: int) -> bool:
        return any(callback.needs_state_at(step) for callback in self)

    def is_save_overdue(self) -> bool:
        """Say whether `save_checkpoint_seconds` have passed on this rank's clock since any checkpoint was saved."""
        since_last = time.monotonic() - max(series.saved_at for series in self.series)
        return since_last >= min(series.seconds for series in self.series)

    def save_interim(self, trainer: "Trainer") -> None:
        """Save a checkpoint that is kept only until there is a newer one."""
        self.series[0].save(trainer, is_interim=True)
