"""The names of a run's records in its output folder. They stand alone so that `report` need not import MindSpore."""

METRICS = "metrics.jsonl"
RECIPE = "resolved_recipe.yaml"
SIZES = "model_sizes.json"
FIRST_EVALUATION = "first_evaluation.json"
OUTCOME = "outcome.json"
