"""Publishing the figures that the progress bar shows. `console` draws it, in another process."""

from typing import TYPE_CHECKING, Any

from mindtrain import progress
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.time_left import TimeLeft

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class ProgressBar(Callback):
    def __init__(self) -> None:
        self.publisher, self.time_left = progress.Publisher(), TimeLeft()

    def on_train_begin(self, trainer: "Trainer") -> None:
        progress.count_steps_with(lambda: trainer.step)
        self.publisher.publish_steps(progress.Steps(trainer.step, trainer.job.total_steps))

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        step, total = metrics["step"], trainer.job.total_steps
        self.time_left.see(metrics["step_seconds"], is_at_pause=step == trainer.step)
        figures = metrics["loss"], metrics.get("tokens_per_second"), metrics.get("mfu")
        self.publisher.publish_steps(progress.Steps(step, total, *figures, self.time_left.seconds_for(total - step)))

    def close(self) -> None:
        progress.count_steps_with(None)
