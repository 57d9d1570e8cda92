"""`MFLossMonitor`: two log lines a step, in the format that tools written for MindFormers parse."""

import datetime
import logging
from typing import TYPE_CHECKING, Any

from mindtrain.config.schema import Count
from mindtrain.registry import register
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.figures import is_in_table
from mindtrain.training.job import TRAIN
from mindtrain.training.time_left import TimeLeft

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

_BAR_WIDTH = 50


@register("callback")
class MFLossMonitor(Callback):
    """Logs the loss, the rate and the time left. Every run has one.

    Args:
        per_print_times: The steps between log lines. `metrics.jsonl` still gets every step.
    """

    def __init__(self, per_print_times: Count = 1) -> None:
        self.interval = per_print_times
        self.epoch, self.loss_sum, self.loss_count = 0, 0.0, 0
        self.time_left = TimeLeft()

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        if metrics["epoch"] != self.epoch:
            self.epoch, self.loss_sum, self.loss_count = metrics["epoch"], 0.0, 0
        self.loss_sum, self.loss_count = self.loss_sum + metrics["loss"], self.loss_count + 1
        job, step, seconds = trainer.job, metrics["step"], metrics["step_seconds"]
        self.time_left.see(seconds, is_at_pause=step == trainer.step)
        if step % self.interval and step != job.total_steps:
            return
        runner, sampler = job.recipe.runner_config, job.samplers[TRAIN]
        loss = f"loss: {metrics['loss']:5.6f}, "
        if not runner.sink_mode:
            loss = f"loss:[{metrics['loss']:5.6f}/{self.loss_sum / self.loss_count:5.6f}], "
        if len(figures := [figure for figure in trainer.engine.model.figures if not is_in_table(figure)]) > 1:
            loss += "".join(f"{figure.name}: {metrics[figure.name]:5.6f}, " for figure in figures)
        logger.info(
            f"{{ Epoch:[{self.epoch:3d}/{job.epochs:3d}], "
            f"step:[{sampler.place_in_epoch(step - 1)[1]:5d}/{sampler.steps_per_epoch:5d}], {loss}"
            f"per_step_time: {int(seconds * 1000)}ms, lr: {metrics['lr']:.7g}, overflow cond: {metrics['overflow']}, "
            f"loss_scale: {metrics['loss_scale']}, global_norm: [{metrics['grad_norm']:.7g}]"
        )
        done = step / job.total_steps
        throughput = job.layout.global_batch / job.layout.ranks / seconds
        left = datetime.timedelta(seconds=int(self.time_left.seconds_for(job.total_steps - step) or 0))
        bar = "█" * int(done * _BAR_WIDTH)
        logger.info(f"  {100 * done:4.1f}% |{bar:<{_BAR_WIDTH}}| {throughput:.5f} samples/s/p  {left} }}")
