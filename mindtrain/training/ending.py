"""How a run stands, for `outcome.json`, and the error with which a run that is cut short ends."""

from typing import TYPE_CHECKING

from mindtrain.checkpoint.outcome import Outcome
from mindtrain.errors import MindtrainError, without_url_secrets
from mindtrain.training.failures import HeldSignals, described

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class Stopped(MindtrainError):
    """A signal has ended the run, and its weights are saved."""


def outcome_now(trainer: "Trainer", state: str, reason: str = "") -> Outcome:
    progress = {"step": trainer.step, "total_steps": trainer.job.total_steps, "best": trainer.best_watch.best}
    return Outcome.model_validate(progress | {"state": state, "reason": without_url_secrets(reason)})


def outcome_after_loop(trainer: "Trainer", has_failed: bool) -> Outcome:
    """This needs no other rank. So where the run ends with an error, that may later give a fuller reason."""
    if error := trainer.failure.error:
        return outcome_of_error(trainer, error)
    if has_failed:
        return outcome_now(trainer, "failed", "Another rank failed.")
    if trainer.watch.has_diverged:
        return outcome_now(trainer, "failed", f"The run has diverged: {trainer.watch.cause}.")
    if not trainer.is_complete:
        return outcome_now(trainer, "stopped", "Stopped by a signal.")
    if trainer.step < trainer.job.total_steps:
        return outcome_now(trainer, "stopped_early", trainer.best_watch.why_stopped())
    return outcome_now(trainer, "finished")


def outcome_of_error(trainer: "Trainer", error: BaseException) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return outcome_now(trainer, "stopped", "Stopped by a second Ctrl+C, without waiting for a save.")
    return outcome_now(trainer, "stopped" if isinstance(error, Stopped) else "failed", described(error))


def raise_unless_complete(trainer: "Trainer", has_failed: bool, signals: HeldSignals) -> None:
    """Every rank calls this together."""
    failure, watch = trainer.failure, trainer.watch
    if has_failed or watch.has_diverged or not trainer.is_complete:
        failure.raise_on_every_rank()
    if failure.error:
        raise failure.error
    if watch.has_diverged:
        raise MindtrainError(
            f"The run has diverged by step {trainer.step}: {watch.cause}. {trainer.checkpoints.last_good()} "
            "Lower the learning rate, or look at the data and the loss scale."
        )
    if not trainer.is_complete:
        raise Stopped(
            f"Stopped by {signals.first_name()}, and saved after step {trainer.step}. "
            "Go on with --resume_training True."
        )
