"""The real loop, checkpoints and commands around a step that compiles nothing.

The step writes a stamp into one weight: a serial number, and a kind of damage. Its loss follows from that damage,
as a real loss follows from the weights.
"""

import itertools
from pathlib import Path

import numpy as np
from helpers import random_samples, save_recipe, small_recipe, stored_tensors
from mindspore import Tensor

from mindtrain import internals
from mindtrain.cli import main
from mindtrain.training import trainer
from mindtrain.training.engine import Engine
from mindtrain.training.state import fill

STAMPED = "norm.weight"
NONE, WORSE, ABSURD, NOT_FINITE, HUGE = range(1, 6)
"""HUGE weights give a loss that looks fine. The others leave the weights looking fine."""
_LOSSES = {NONE: 2.0, WORSE: 5.0, ABSURD: 300.0, NOT_FINITE: np.nan, HUGE: 2.0}


class Killed(BaseException):
    """Nothing in the package catches this, so it ends a run as SIGKILL would."""


class StandIn:
    def __init__(self, monkeypatch, rows=2):
        self.recipe = save_recipe(small_recipe(".", random_samples([8] * rows), {"tensorboard": False}))
        self.events = {}
        """For a step: the damage that it does, or a function to call as it starts."""
        self.serials = itertools.count(2)
        monkeypatch.setattr(trainer, "Engine", self._engine_class())

    def _engine_class(stand_in):
        class StandInEngine(Engine):
            def compile(self, steps):
                self.state, self.rates = super().compile(steps), self.job.rates()
                return self.state

            def train(self, step):
                self.feeds["train_dataset"].take(step)
                if callable(event := stand_in.events.get(step + 1)):
                    event = event()
                values = self.state.weights[STAMPED].value().copy()
                loss, count = _LOSSES.get(values[1], _LOSSES[NONE]), self.state.scalars["update_count"]
                updates = int(count.asnumpy())
                values[:3] = next(stand_in.serials), event or values[1], 1e30 if HUGE in (event, values[1]) else 1
                fill({STAMPED: self.state.weights[STAMPED]}, lambda *_: values)
                internals.overwrite(count, np.array(updates + 1))
                return Tensor(np.float32([loss, loss, self.rates[updates], 1]))

        return StandInEngine

    def run(self, *words, steps=None, events=None):
        """With the default two rows, an epoch is one step."""
        self.events = events or {}
        flags = ["--output_dir", "out", "--batch_size", 2, *["--epochs", steps] * bool(steps), *words]
        return main(["run", "--config", self.recipe, *map(str, flags)])


def monitors(*settings):
    """Return the flag for a `CheckpointMonitor` with each of these (interval, number to keep)."""
    keys = "{{type: CheckpointMonitor, prefix: c, save_checkpoint_steps: {}, keep_checkpoint_max: {}}}"
    return f"--callbacks=[{', '.join(keys.format(*each) for each in settings)}]"


def saved_steps(prefix="c"):
    return sorted(int(path.parent.name[-8:]) for path in Path("out/checkpoint").glob(f"{prefix}-*[0-9]/manifest.json"))


def stamp_of(checkpoint):
    return tuple(int(value) for value in stored_tensors(checkpoint)[STAMPED][:2])


def kill():
    raise Killed
