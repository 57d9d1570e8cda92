"""What is learned: each task's batch columns, head, loss, figures and evaluation. A task knows no model family."""

from mindtrain.models.base import Figure
from mindtrain.tasks.base import Task
from mindtrain.tasks.causal_lm import CausalLanguageModelling
from mindtrain.tasks.classification import PromptClassification
from mindtrain.tasks.preference import PreferenceTask
from mindtrain.tasks.reward import RewardModelling

__all__ = ["CausalLanguageModelling", "Figure", "PreferenceTask", "PromptClassification", "RewardModelling", "Task"]
