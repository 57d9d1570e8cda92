"""Whether a recipe has the host keep anything for the cards, and what MindSpore needs for that."""

import contextlib
from collections.abc import Iterator

from pydantic import TypeAdapter, ValidationError

from mindtrain.config.sections import Recipe

OPTIMIZER_KEYS = ("swap", "offload")
"""MindFormers' optimisers have two names for it."""
_SWITCH = TypeAdapter(bool)


def state_keys(recipe: Recipe) -> list[str]:
    """Return the keys that put the optimiser's state on the host. On a CPU, it is there already."""
    keys = []
    for key in OPTIMIZER_KEYS if _trains_on_ascend(recipe) else ():
        # The optimiser reports a value of the wrong kind.
        with contextlib.suppress(ValidationError):
            keys += [f"optimizer.{key}"] * _SWITCH.validate_python(recipe.optimizer.options.get(key))
    return keys


def swaps_activations(recipe: Recipe) -> bool:
    return recipe.swap_config.swap and _trains_on_ascend(recipe)


def offload_keys(recipe: Recipe) -> list[str]:
    return state_keys(recipe) + ["swap_config.swap"] * swaps_activations(recipe)


def memory_optimize_level(recipe: Recipe) -> str | None:
    """At O1, MindSpore gives every tensor a fixed place on the card, and ignores a request to keep one elsewhere."""
    return "O0" if offload_keys(recipe) else recipe.context.memory_optimize_level


def offload_problems(recipe: Recipe) -> Iterator[str]:
    for key in offload_keys(recipe):
        if recipe.context.mode != 0:
            yield f"{key}: MindSpore offloads only in graph mode. Set context.mode to 0."
        if recipe.context.jit_config.jit_level == "O2":
            yield f"{key}: MindSpore does not offload at context.jit_config.jit_level O2. Use O0 or O1."
    if swaps_activations(recipe) and recipe.context.share_layer_graphs:
        yield "swap_config.swap: offloaded layers cannot share a graph. Turn context.share_layer_graphs off."


def _trains_on_ascend(recipe: Recipe) -> bool:
    return recipe.trains and recipe.context.device_target == "Ascend"
