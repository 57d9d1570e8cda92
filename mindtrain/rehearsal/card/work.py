"""Executing one task of a stream, once the scheduler has found it ready."""

import numpy as np

from mindtrain.rehearsal.card.calls import run_aclnn, run_aclnn_together, run_aclop
from mindtrain.rehearsal.card.collectives import run_collective
from mindtrain.rehearsal.card.device import require
from mindtrain.rehearsal.card.kernels.fused_collectives import FUSED_COLLECTIVES
from mindtrain.rehearsal.card.streams import Task


def perform(task: Task) -> None:
    device, arguments = task.card.device, task.arguments
    if task.meeting:
        _communicate(task.meeting.tasks)
    elif task.kind == "aclnn":
        require(arguments[0] not in FUSED_COLLECTIVES, "group is the name of one of the rank's communicators")
        run_aclnn(device, *arguments)
    elif task.channel is not None:
        _take_batch(task, task.channel)
    elif task.kind == "aclop":
        run_aclop(device, *arguments)
    elif task.kind == "upload":
        device.span(arguments[0], len(task.data))[:] = np.frombuffer(task.data, np.uint8)
    elif task.kind == "copy":
        target, source, size = arguments
        device.span(target, size)[:] = device.span(source, size)
    elif task.kind == "fill":
        target, value, size = arguments
        device.span(target, size)[:] = value & 0xFF


def _take_batch(task: Task, channel: str) -> None:
    card, outputs = task.card, task.arguments[2]
    batch = card.batches[channel].popleft()
    card.status["batches_taken"][batch.slot] += np.uint64(1)
    queued, compiled = [column[:2] for column in batch.columns], [output[1:3] for output in outputs]
    require(queued == compiled, f"the queued columns, {queued}, have the compiled dtypes and shapes, {compiled}")
    start = 0
    for (_, _, size), (address, *_) in zip(batch.columns, outputs):
        card.device.span(address, size)[:] = np.frombuffer(batch.data, np.uint8, size, start)
        start += size


def _communicate(tasks: list[Task]) -> None:
    kinds = {task.arguments[0] for task in tasks}
    calls = ", ".join(f"rank {task.card.rank} calls {task.name}" for task in tasks)
    require(len(kinds) == 1 or kinds == {"Send", "Recv"}, f"all members make the same call, but {calls}")
    members = sorted(tasks, key=lambda task: (task.arguments[0] == "Recv", task.member))
    kind = members[0].arguments[0]
    if members[0].kind == "aclnn":
        run_aclnn_together(kind, [(task.card.device, task.arguments[1], task.arguments[2]) for task in members])
    elif kind != "CommInit":
        run_collective(kind, [(task.card.device, task.arguments[1]) for task in members])
