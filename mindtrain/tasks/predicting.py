"""Building a model to predict with. A cached one is built twice over the same weights: for prefill, and for decode."""

from dataclasses import replace

from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.layers.setup import Generation
from mindtrain.models.base import SETTINGS_KEY
from mindtrain.models.selection import ModelChoice
from mindtrain.parallel.layout import Layout
from mindtrain.parallel.mesh import Mesh
from mindtrain.rows import RowShape
from mindtrain.tasks.base import Task
from mindtrain.tasks.building import build_network, choose_task
from mindtrain.tasks.network import Network

PREFILL_CHUNK = 128
"""A prompt enters the cache this many tokens at a time, so one graph serves prompts of every length."""
_DEFAULT_LENGTH = 4096


def uses_cache(choice: ModelChoice, task: Task) -> bool:
    return choice.config.use_past and not task.scores_texts


def longest_text(choice: ModelChoice, task: Task, layout: Layout) -> tuple[int, str]:
    """Return the most tokens in a prompt and its answer, and the key that sets that."""
    config = choice.config
    limits = {"seq_length": config.seq_length or max(_DEFAULT_LENGTH, config.max_decode_length or 0)}
    limits |= config.length_limits()
    if config.max_decode_length and not task.scores_texts:
        limits["max_decode_length"] = config.max_decode_length
    if config.num_blocks and uses_cache(choice, task):
        limits["num_blocks"] = config.num_blocks // layout.micro_rows * config.block_size
        if not limits["num_blocks"]:
            raise InputError(
                f"{SETTINGS_KEY}.num_blocks: {config.num_blocks} cannot serve {layout.micro_rows} prompts at once."
            )
    key = min(limits, key=limits.__getitem__)
    return limits[key], f"{SETTINGS_KEY}.{key}"


def call_widths(choice: ModelChoice, task: Task, length: int) -> list[int]:
    """Return how many tokens of each row go into each of the model's graphs."""
    # Prefill runs the vision tower, so a prompt with pictures goes in whole.
    chunk = length if choice.model_class.takes_images else min(PREFILL_CHUNK, length)
    return [chunk, 1] if uses_cache(choice, task) else [length]


def build_predictors(
    recipe: Recipe, choice: ModelChoice, mesh: Mesh, kernels: KernelChoice, rows: RowShape
) -> list[Network]:
    task = choose_task(recipe.task, choice.model_class)
    changes = choice.config.changes_for_verifying(mesh.layout) | choice.config.changes_for_prediction()
    choice = replace(choice, config=choice.config.model_copy(update=changes))
    widths = call_widths(choice, task, rows.seq_length)
    # Prefill writes whole chunks, so the cache has room for the padding of the last.
    shared = Generation((rows.seq_length + -rows.seq_length % widths[0]) * uses_cache(choice, task), [])
    return [
        build_network(recipe, choice, mesh, kernels, replace(rows, seq_length=width), shared.again())
        for width in widths
    ]
