"""Marking each weight of a built network with the entry of `optimizer.param_groups` that it is in."""

import logging
import math
from dataclasses import replace

from mindtrain import registry
from mindtrain.adapters.grouping import group_numbers
from mindtrain.config.param_groups import KEY, ParamGroup
from mindtrain.config.schema import Component
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.layers.base import bind_again, name_weights
from mindtrain.layers.linear import ColumnLinears
from mindtrain.layers.setup import Setup
from mindtrain.layers.weights import stored_specs
from mindtrain.tasks.network import Network

logger = logging.getLogger(__name__)


def groups_of(optimizer: Component) -> list[ParamGroup]:
    """Faulty keys give no groups here, because the check of the recipe's components reports them."""
    if not optimizer.options.get("param_groups"):
        return []
    try:
        groups = registry.options("optimizer", optimizer, "optimizer", ("weights", "kernels", "mesh"))["param_groups"]
    except InputError:
        return []
    # An optimiser of the user's own may have such a key with another meaning.
    return [group for group in groups if isinstance(group, ParamGroup)] if isinstance(groups, list) else []


def mark_param_groups(network: Network, recipe: Recipe, setup: Setup) -> None:
    if not (groups := groups_of(recipe.optimizer)):
        return
    numbers = group_numbers(network, groups)
    _unpack_where_groups_differ(network, setup, numbers)
    sizes: list[dict[str, int]] = [{} for _ in groups]
    for weight in network.trainable_params():
        for name, spec in stored_specs(weight).items():
            if name in numbers:
                weight.spec = replace(weight.spec, param_group=numbers[name])
                sizes[numbers[name]][name] = math.prod(spec.shape)
    for number, own in enumerate(() if setup.kernels.is_quiet else sizes):
        logger.info(f"{KEY}.{number}: {sum(own.values()):,} parameters in {len(own)} weight(s).")


def _unpack_where_groups_differ(network: Network, setup: Setup, numbers: dict[str, int]) -> None:
    for _, cell in list(network.cells_and_names()):
        if isinstance(cell, ColumnLinears):
            parts = stored_specs(getattr(cell, cell.weight_names[0]))
            if len(set(map(numbers.get, parts))) > 1:
                cell.unpack(setup)
    name_weights(network.backbone)
    for _, cell in network.cells_and_names():
        bind_again(cell)
