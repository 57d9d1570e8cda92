"""One line for each thing that a recipe asks for, and that a run does in another way with the same results."""

from collections.abc import Iterator

from mindtrain.config.offload import offload_keys, swaps_activations
from mindtrain.config.sections import Recipe


def notes_on(recipe: Recipe) -> Iterator[str]:
    if recipe.model.is_dynamic:
        how = "prompts are read in pieces of one size" if recipe.predicts else "rows are padded or packed to seq_length"
        yield f"model.model_config.is_dynamic: shapes stay static, and {how}. The results are the same."
    pipeline = recipe.parallel.pipeline_config
    if pipeline.pipeline_scheduler != pipeline.schedule and recipe.trains:
        yield (
            f"parallel.pipeline_config.pipeline_scheduler: {pipeline.pipeline_scheduler} runs as {pipeline.schedule}, "
            "on whole rows. The results are the same, but a stage keeps more activations."
        )
    if recipe.context.memory_optimize_level == "O1" and (keys := offload_keys(recipe)):
        yield f"context.memory_optimize_level: O1 runs as O0, which {keys[0]} needs. The results are the same."
    if swaps_activations(recipe) and recipe.recompute_config.recompute:
        yield "swap_config: the layers that recompute_config.recompute chooses are recomputed, and not offloaded."
