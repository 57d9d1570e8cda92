"""Marking the parts of a network whose activations the host keeps, as `swap_config` asks."""

from collections.abc import Iterator

from mindtrain.config.offload import offload_keys, swaps_activations
from mindtrain.config.sections import Recipe
from mindtrain.config.swap import WHOLE_LAYER, Swap
from mindtrain.errors import InputError
from mindtrain.kernels.choice import KernelChoice
from mindtrain.kernels.stash import Stashing
from mindtrain.tasks.network import Network


def mark_offloaded(network: Network, recipe: Recipe, kernels: KernelChoice) -> None:
    """A recomputed layer is left alone, since it keeps nothing but its input."""
    if kernels.first_generation and (keys := offload_keys(recipe)):
        reason = "it needs the fused kernels, which first-generation 910 cards do not have."
        raise InputError(*(f"{key}: {reason}" for key in keys))
    if not swaps_activations(recipe) or kernels.chip is None:
        return
    swap, layers = recipe.swap_config, network.sections()[1]
    if problems := list(_problems(swap, len(layers))):
        raise InputError(*problems)
    for index, (layer, place) in enumerate(zip(layers, network.plan.layers())):
        cells = [(name.partition(".")[0], cell) for name, cell in layer.cells_and_names() if isinstance(cell, Stashing)]
        for part, prefetch in swap.parts_of(index).items():
            chosen = [cell for own_part, cell in cells if part in (WHOLE_LAYER, own_part)]
            if not chosen:
                raise InputError(
                    f"swap_config: layer {index}, a {type(layer).__name__}, has no {part or 'part'} to offload."
                )
            for cell in () if place.is_recomputed else chosen:
                cell.keep_on_host(prefetch)


def _problems(swap: Swap, layers: int) -> Iterator[str]:
    for key, rules in (("layer_swap", swap.layer_swap), ("op_swap", swap.op_swap)):
        for index, rule in enumerate(rules):
            if isinstance(rule.layers, list) and (last := max(rule.layers, default=0)) >= layers:
                yield f"swap_config.{key}.{index}.layers: there is no layer {last}; the model's are 0 to {layers - 1}."
