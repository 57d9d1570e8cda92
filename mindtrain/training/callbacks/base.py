"""The base of every callback."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class Callback:
    """Every rank calls these hooks. Check `trainer.rank` before doing something that should happen only once."""

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called once the weights are loaded. In a resumed run, `trainer.step` is the checkpoint's step."""

    def on_first_evaluation(self, trainer: "Trainer", figures: dict[str, float]) -> None:
        """Called after the evaluation that precedes step 1. Later evaluations are in their steps' metrics."""

    def needs_state_at(self, step: int) -> bool:
        """Return True if `on_step_end` must see the weights exactly as they are after this step.

        Otherwise, with data sinking, they may already be a few steps ahead.
        """
        return False

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        """Called after each step. `metrics` is the step's line of metrics.jsonl."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last step, or after a stop signal. It is not called after an error or a divergence."""

    def close(self) -> None:
        """Called however training ends. The other ranks may be gone by then."""
