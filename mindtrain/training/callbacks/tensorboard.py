"""TensorBoard events: every number in a step's metrics, under its own name."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.errors import InputError
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.throughput import TIMED

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class TensorBoardWriter(Callback):
    """Only rank 0 writes."""

    def __init__(self) -> None:
        self.writer: Any = None
        self.left_out: tuple[str, ...] = ()

    def on_train_begin(self, trainer: "Trainer") -> None:
        if trainer.rank != 0:
            return
        from tensorboardX import SummaryWriter

        settings = trainer.recipe.tensorboard
        named = trainer.recipe.tensorboard_folder
        folder = (
            Path(named).expanduser() if named else trainer.output_dir / "tensorboard"
        ) / trainer.checkpoints.run_id[:8]
        try:
            # purge_step hides what an earlier attempt logged after the checkpoint that this one resumed from.
            self.writer = SummaryWriter(
                str(folder.absolute()),
                purge_step=trainer.step + 1 if trainer.step else 0,
                max_queue=settings.tensorboard_queue_size,
                flush_secs=10,
            )
        except OSError as error:
            raise InputError(f"tensorboard_dir: cannot write to '{folder}': {error.strerror}.") from None
        optional = {
            ("loss_scale",): settings.log_loss_scale_to_tensorboard,
            TIMED: settings.log_timers_to_tensorboard,
            ("expert_load",): settings.log_expert_load_to_tensorboard,
        }
        self.left_out = tuple(name for names, is_logged in optional.items() if not is_logged for name in names)

    def on_first_evaluation(self, trainer: "Trainer", figures: dict[str, float]) -> None:
        self.on_step_end(trainer, {"step": 0, **figures})

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        if self.writer is None:
            return
        for name, value in metrics.items():
            if isinstance(value, int | float) and name != "step" and not name.startswith(self.left_out):
                self.writer.add_scalar(name, float(value), metrics["step"])

    def on_train_end(self, trainer: "Trainer") -> None:
        self.close()

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
