"""Which pipeline stage holds which cells and weights, and how a forward-only graph must end."""

import mindspore as ms
from mindspore import Tensor, nn


def assign_stages(first: list[nn.Cell], layers: list[nn.Cell], last: list[nn.Cell], counts: list[int]) -> None:
    """Give stage i the next counts[i] layers, and note the stage on each cell and weight."""
    layer_stages = [stage for stage, count in enumerate(counts) for _ in range(count)]
    stages = [0] * len(first) + layer_stages + [len(counts) - 1] * len(last)
    for cell, stage in zip([*first, *layers, *last], stages):
        cell.stage = stage
        if len(counts) > 1:
            cell.pipeline_stage = stage
        for weight in cell.get_parameters():
            weight.stage = stage


def keeping_sends(result: Tensor) -> tuple[Tensor]:
    """Return what a forward-only graph must return in a pipeline: its result in a tuple.

    Before the last stage, the result is a constant that waits for the stage's Sends. Where that is a bare tensor,
    MindSpore's back end keeps only the first Send of the last micro-batch. It leaves a tuple's Sends alone.
    """
    return (result,)


def assign_buckets(model: nn.Cell, buckets: int) -> None:
    """Cut each stage's weights into runs whose gradients are sent together."""
    for stage in {weight.stage for weight in model.get_parameters()}:
        weights = [weight for weight in weights_of_stage(model, stage) if weight.requires_grad]
        for index, weight in enumerate(weights):
            weight.comm_fusion = 1 + index * buckets // len(weights)


def keep_frozen_weights_whole(model: nn.Cell) -> None:
    """They have no optimiser state to shard, so sharding them would only add a gather to every step."""
    for weight in model.untrainable_params():
        weight.parallel_optimizer = False


def weights_of_stage(model: nn.Cell, stage: int) -> list[ms.Parameter]:
    return [weight for weight in model.get_parameters() if weight.stage == stage]
