"""The classes that a recipe's `metric` can name."""

from mindtrain.metrics.base import AnswerMetric, Metric, TaskMetric
from mindtrain.metrics.exact_match import EmF1Metric
from mindtrain.metrics.overlap import ADGENMetric
from mindtrain.metrics.reported import PerplexityMetric, PromptAccMetric

__all__ = ["ADGENMetric", "AnswerMetric", "EmF1Metric", "Metric", "PerplexityMetric", "PromptAccMetric", "TaskMetric"]
