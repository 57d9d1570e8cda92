"""The names of a run's records in its output folder. They stand alone so that `report` need not import MindSpore."""

METRICS = "metrics.jsonl"
RECIPE = "resolved_recipe.yaml"
SIZES = "model_sizes.json"
FIRST_EVALUATION = "first_evaluation.json"
OUTCOME = "outcome.json"

RECORDS = (RECIPE, SIZES, FIRST_EVALUATION, OUTCOME, METRICS)
"""A later run in the folder gives these a number. The metrics are last, as their name marks the number as taken."""
