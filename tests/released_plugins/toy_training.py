"""A user's loader, optimiser, schedule, step, callback and trainer, written from the first release's docs.

People have files like this one. If a change to the package breaks it, mend the package and leave this as it is.
"""

import json

from mindspore import ops

import mindtrain
from mindtrain.data.source import Loader
from mindtrain.training.callbacks import Callback
from mindtrain.training.job import Job
from mindtrain.training.optimizers import Optimizer
from mindtrain.training.step import MFTrainOneStepCell
from mindtrain.training.trainer import Trainer


def note(*event):
    with open("events.jsonl", "a") as events:
        events.write(json.dumps(event) + "\n")


@mindtrain.register("loader")
class TimesTables(Loader):
    shuffle = False

    def __init__(self, source, tables: int):
        self.source, self.tables = source, tables

    def load(self):
        places, vocabulary = range(self.source.seq_length), self.source.vocab_size
        rows = [[factor * place % vocabulary for place in places] for factor in range(1, self.tables + 1)]
        return [{"input_ids": row, "labels": row} for row in rows]


@mindtrain.register("optimizer")
class HeavyBall(Optimizer):
    def __init__(self, weights, kernels, momentum: float = 0.0):
        super().__init__(weights, kernels)
        self.momentum, self.velocities = momentum, self.zeros("velocity")

    def update(self, grads, rate, count):
        done = ()
        for weight, velocity, grad in zip(self.weights, self.velocities, grads):
            moved = self.momentum * velocity + grad
            done += (ops.assign(velocity, moved), ops.assign(weight, weight - rate * moved))
        return done


@mindtrain.register("schedule")
class Halving:
    def __init__(self, learning_rate: float, every: int = 100):
        self.rate, self.every = learning_rate, every

    def __call__(self, steps):
        return self.rate * 0.5 ** (steps // self.every)


@mindtrain.register("wrapper")
class ClippedStep(MFTrainOneStepCell):
    def __init__(self, parts, limit: float):
        super().__init__(parts, use_clip_grad=True, max_grad_norm=limit)


@mindtrain.register("callback")
class Diary(Callback):
    def on_train_begin(self, trainer):
        note("begin", trainer.step, trainer.rank, trainer.output_dir.name, trainer.job.recipe.runner_config.epochs)

    def on_step_end(self, trainer, metrics):
        note("step", metrics["step"])

    def on_train_end(self, trainer):
        note("end", trainer.step)

    def close(self):
        note("close")


@mindtrain.register("trainer")
class Announcer(Trainer):
    def __init__(self, job: Job, greeting: str):
        super().__init__(job)
        self.greeting = greeting

    def run(self):
        note(self.greeting)
        super().run()
        note("done", self.step)
