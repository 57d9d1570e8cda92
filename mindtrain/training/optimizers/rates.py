"""Each weight's learning rate and weight decay, which its entry of `optimizer.param_groups` may change."""

from collections.abc import Callable, Iterator, Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from mindtrain import registry
from mindtrain.config.param_groups import KEY, ParamGroup
from mindtrain.config.schema import Component
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, Problems
from mindtrain.layers.weights import original_spec
from mindtrain.operators import look_up
from mindtrain.tasks.param_groups import groups_of
from mindtrain.training.optimizers.groups import DECAYED_ROLES

_STEPS_TO_TRY = 2


def rate_at(table: Tensor, count: Tensor) -> Tensor:
    return look_up(table, ops.minimum(count, table.shape[0] - 1).reshape(1)).reshape(())


def _peak(schedule: Component) -> float:
    return registry.options("schedule", schedule, "lr_schedule", ("run_steps",)).get("learning_rate") or 0


def group_rate_problems(recipe: Recipe) -> Iterator[str]:
    for number, group in enumerate(groups_of(recipe.optimizer) if recipe.lr_schedule else ()):
        problems, key = Problems(), f"{KEY}.{number}"
        if group.lr_schedule:
            with problems.collect():
                schedule = registry.build("schedule", group.lr_schedule, "lr_schedule", run_steps=_STEPS_TO_TRY)
                schedule(np.arange(_STEPS_TO_TRY))
            yield from (f"{key}.{problem}" for problem in problems.found)
        elif group.learning_rate is not None:
            try:
                has_peak = _peak(recipe.lr_schedule) > 0  # type: ignore[arg-type]
            except InputError:
                continue  # The schedule's own check reports this.
            if not has_peak:
                yield (
                    f"{key}.learning_rate: lr_schedule has no learning_rate above 0 to scale. Give the group an "
                    "lr_scale, or an lr_schedule of its own."
                )


@ms.jit_class
class _GroupRate:
    def __init__(self, number: int, group: ParamGroup) -> None:
        self.name, self.group = f"rates_of_group_{number}", group
        self.scale, self.has_table = group.lr_scale, group.lr_schedule is not None

    def follow(self, schedule: Component, rates_of: Callable[[Component], np.ndarray]) -> None:
        if self.group.lr_schedule is not None:
            rates = Tensor(rates_of(self.group.lr_schedule), ms.float32)
            self.table = ms.Parameter(rates, name=self.name, requires_grad=False)
        elif self.group.learning_rate is not None:
            self.scale = self.group.learning_rate / _peak(schedule)

    def at(self, rate: Tensor, count: Tensor) -> Tensor:
        return rate_at(self.table, count) if self.has_table else rate * self.scale


@ms.jit_class
class GroupSettings:
    """What the groups mean for the weights of one pipeline stage. `decays` and `rate_indices` have an item for each."""

    def __init__(
        self, weights: Sequence[ms.Parameter], groups: Sequence[ParamGroup] | None, weight_decay: float
    ) -> None:
        groups, numbers = groups or (), [weight.spec.param_group for weight in weights]
        self.decays = tuple(
            weight_decay * (original_spec(weight).role in DECAYED_ROLES)
            if number is None or groups[number].weight_decay is None
            else groups[number].weight_decay
            for weight, number in zip(weights, numbers)
        )
        # The compiler fails on a table that nothing reads, so a stage has only the rates of its own weights.
        with_rate = [number for number, group in enumerate(groups) if number in numbers and group.sets_rate]
        self.own_rates = tuple(_GroupRate(number, groups[number]) for number in with_rate)
        self.rate_indices = tuple(1 + with_rate.index(number) if number in with_rate else 0 for number in numbers)
        """Where each weight's rate is in the result of `rates`."""

    def follow(self, schedule: Component, rates_of: Callable[[Component], np.ndarray]) -> None:
        """Settle the rates, before compiling. `rates_of` gives a schedule's rate for each of the run's updates."""
        for own in self.own_rates:
            own.follow(schedule, rates_of)

    def rates(self, rate: Tensor, count: Tensor) -> tuple[Tensor, ...]:
        """Return the schedule's rate, and then that of each group that has its own."""
        return (rate,) + tuple([own.at(rate, count) for own in self.own_rates])
