"""What a run sends to Weights & Biases or SwanLab: its recipe, every number in its metrics, and how it ended."""

from typing import TYPE_CHECKING, Any

import yaml

from mindtrain.config.operations import Tracker
from mindtrain.config.recipe import dump_recipe
from mindtrain.heartbeat import phase
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.trackers import TITLES
from mindtrain.training.trackers.link import Link

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class TrackerLog(Callback):
    """Only rank 0 sends anything."""

    def __init__(self, client: str, settings: Tracker) -> None:
        self.client, self.settings = client, settings
        self.link: Link | None = None

    def on_train_begin(self, trainer: "Trainer") -> None:
        if trainer.rank != 0:
            return
        output_dir = trainer.output_dir.resolve()
        self.trainer, self.link = trainer, Link(self.client, output_dir / self.client, self.settings.time_out)
        of_run = {
            "id": trainer.checkpoints.run_id,  # A resumed run has the same one, and so goes on in the tracker too.
            "folder": str(output_dir / self.client),
            "default_name": output_dir.name,
            "recipe": yaml.safe_load(dump_recipe(trainer.recipe)),
        }
        self.link.send("start", self.settings.model_dump() | of_run)

    def on_first_evaluation(self, trainer: "Trainer", figures: dict[str, float]) -> None:
        self.on_step_end(trainer, {"step": 0, **figures})

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        if self.link:
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            self.link.send("log", {name: int(v) if isinstance(v, bool) else v for name, v in numbers.items()})

    def close(self) -> None:
        if self.link:
            link, self.link = self.link, None
            link.send("finish", self.trainer.outcome.model_dump(mode="json"))
            with phase(f"waiting for {TITLES[self.client]} to send the rest"):
                link.close()
