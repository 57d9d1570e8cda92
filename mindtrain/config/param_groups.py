"""The entries of `optimizer.param_groups`, and MindFormers' spelling of them. docs/optimisers.md describes both."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from mindtrain.config.adapters import Patterns, Text
from mindtrain.config.schema import Component, NonNegative, Section, parse
from mindtrain.errors import Problems

KEY = "optimizer.param_groups"
_THEIR_KEY = "grouped_lr_schedule"
_RATE_KEYS = ("lr_scale", "learning_rate", "lr_schedule")


class ParamGroup(Section):
    spellings: ClassVar[dict[str, str]] = {"lr": "learning_rate"}

    params: Patterns = []
    """Regular expressions. A weight is in the group if one of them is found in its Hugging Face or PEFT name."""
    mindformers_params: list[Text] = []
    """In place of `params`: parts of MindFormers' names, or wildcards for them. A weight joins the first such group."""
    lr_scale: NonNegative | None = None
    """The group's rate, as a multiple of the schedule's."""
    learning_rate: NonNegative | None = None
    """The group's peak rate. The whole schedule is scaled to reach it."""
    lr_schedule: Component | None = None
    """A [schedule](#schedules) of the group's own."""
    weight_decay: NonNegative | None = None
    """The decay of every weight in the group, even a gain or a bias. Unset, they decay as they would outside it."""

    @model_validator(mode="after")
    def _is_unambiguous(self) -> "ParamGroup":
        if bool(self.params) == bool(self.mindformers_params):
            raise ValueError("give its weights either as params or as mindformers_params")
        if len(given := [key for key in _RATE_KEYS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} each set its rate, so keep only one")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A resume quotes a group that has changed, which is easier to read without the keys that are unset."""
        return {key: value for key, value in serialise(self).items() if value not in (None, [])}

    @property
    def sets_rate(self) -> bool:
        return any(getattr(self, key) is not None for key in _RATE_KEYS)


ParamGroups = list[ParamGroup] | None


class _TheirGroup(Component):
    params: Annotated[list[Text], Field(min_length=1)]


class _GroupedSchedule(Section):
    default: Component
    grouped: list[_TheirGroup] = []


def move_grouped_schedule(values: dict[str, Any], problems: Problems) -> None:
    """Write `grouped_lr_schedule` as `lr_schedule` and groups. As in MindFormers, it replaces any `lr_schedule`."""
    written, optimizer = values.pop(_THEIR_KEY, None), values.get("optimizer") or {}
    if not written or str(written).lower() == "none" or not isinstance(optimizer, dict):
        return
    with problems.collect():
        theirs = parse(_GroupedSchedule, written, _THEIR_KEY)
        values["lr_schedule"] = theirs.default.model_dump()
        if optimizer.get("param_groups"):
            problems.add(f"{_THEIR_KEY}: {KEY} is set too. Write all the groups there.")
            return
        groups = [
            {"mindformers_params": group.params, "lr_schedule": group.model_dump(exclude={"params"})}
            for group in theirs.grouped
        ]
        values["optimizer"] = optimizer | {"param_groups": groups}
