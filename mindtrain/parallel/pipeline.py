"""The pipeline plan: which stage holds each of a model's layers, and which of those layers are recomputed."""

from dataclasses import dataclass

from mindspore import Tensor

from mindtrain.config.sections import Recompute
from mindtrain.errors import InputError


@dataclass(frozen=True)
class PipelinePlan:
    """What comes before the layers is on the first stage, and what comes after them is on the last."""

    stage_sizes: tuple[int, ...]
    """How many layers each stage has."""
    recomputed: tuple[int, ...]
    """How many of each stage's layers, from its first, are computed again in the backward pass."""
    selective: tuple[int, ...]
    """How many of them compute again only what is cheap, unless they are recomputed whole."""

    @classmethod
    def of(cls, layers: int, stages: int, offset: int | list[int], recompute: Recompute) -> "PipelinePlan":
        sizes = tuple(layers_per_stage(layers, stages, offset))
        whole = _layers_chosen(recompute.recompute, sizes, "recompute")
        return cls(sizes, whole, _layers_chosen(recompute.select_recompute, sizes, "select_recompute"))

    @property
    def last_stage(self) -> int:
        return len(self.stage_sizes) - 1

    def layers(self) -> list["Place"]:
        return [
            Place(stage, index < whole, whole <= index < selective)
            for stage, (size, whole, selective) in enumerate(zip(self.stage_sizes, self.recomputed, self.selective))
            for index in range(size)
        ]


@dataclass(frozen=True)
class Place:
    """Where the plan puts one cell."""

    stage: int
    is_recomputed: bool = False
    is_selective: bool = False


def _layers_chosen(setting: bool | list[int], sizes: tuple[int, ...], key: str) -> tuple[int, ...]:
    if isinstance(setting, bool):
        return tuple(size * setting for size in sizes)
    if len(setting) != len(sizes) or any(wanted > size for wanted, size in zip(setting, sizes)):
        raise InputError(f"recompute_config.{key}: {setting} does not fit the stages, which have {list(sizes)} layers.")
    return tuple(setting)


def layers_per_stage(layers: int, stages: int, offset: int | list[int]) -> list[int]:
    """Give each stage layers // stages plus its offset. With no offset, spread what is left over."""
    if stages == 1:
        return [layers]
    even, spare = divmod(layers, stages)
    if offset == 0:
        # The last stage has the output head too, so it is never given an extra layer.
        counts = [even + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
        if not even:
            raise InputError(f"parallel_config.pipeline_stage: {layers} layer(s) cannot fill {stages} stages.")
        return counts
    if isinstance(offset, int):
        leading = [even + offset] * (stages - 1)
        counts = [*leading, layers - sum(leading)]
    else:
        counts = [even + change for change in offset]
    if len(counts) != stages or sum(counts) != layers or min(counts) < 1:
        raise InputError(
            f"model.model_config.offset: {offset} gives the stages {counts} layers, "
            f"but {stages} stages must share {layers}, with at least one each."
        )
    return counts


def keeping_sends(result: Tensor) -> tuple[Tensor]:
    """Return what a forward-only graph must return in a pipeline: its result in a tuple.

    Before the last stage, the result is a constant that waits for the stage's Sends. Where that is a bare tensor,
    MindSpore's back end keeps only the first Send of the last micro-batch. It leaves a tuple's Sends alone.
    """
    return (result,)
