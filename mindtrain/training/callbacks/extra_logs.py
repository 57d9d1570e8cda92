"""MindFormers' callbacks that only add to its logs.

They have nothing to do here, because every step's loss, gradient norm and rate always go to `metrics.jsonl` and to
TensorBoard. Their keys are in the table of those without effect.
"""

from mindtrain.registry import register
from mindtrain.training.callbacks.base import Callback


@register("callback")
class SummaryMonitor(Callback):
    pass


@register("callback")
class TrainingStateMonitor(Callback):
    pass
