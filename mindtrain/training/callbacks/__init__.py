"""Callbacks: what the loop tells about its progress."""

from mindtrain.training.callbacks.base import Callback
from mindtrain.training.callbacks.checkpoint_monitor import CheckpointMonitor
from mindtrain.training.callbacks.extra_logs import SummaryMonitor, TrainingStateMonitor
from mindtrain.training.callbacks.loss_monitor import MFLossMonitor
from mindtrain.training.callbacks.obs_monitor import ObsMonitor

__all__ = ["Callback", "CheckpointMonitor", "MFLossMonitor", "ObsMonitor", "SummaryMonitor", "TrainingStateMonitor"]
