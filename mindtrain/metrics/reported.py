"""MindFormers' names for figures that our tasks report."""

from mindtrain.metrics.base import TaskMetric
from mindtrain.registry import register


@register("metric")
class PerplexityMetric(TaskMetric):
    figure, task = "perplexity", "causal_lm"


@register("metric")
class PromptAccMetric(TaskMetric):
    figure, task = "prompt_accuracy", "prompt_classification"
