"""Applying a recipe's adapter and freezing to a built network."""

from mindtrain.adapters.anchors import anchor_stages
from mindtrain.adapters.freezing import freeze, shard_frozen_weights, unpack_where_partly_frozen
from mindtrain.adapters.low_rank import add_low_rank_terms
from mindtrain.adapters.new_rows import add_new_rows
from mindtrain.adapters.planning import plan_adaptation
from mindtrain.adapters.sites import sites_of, targets_among
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.layers.base import bind_again, name_weights
from mindtrain.layers.setup import Setup
from mindtrain.models.selection import ModelChoice
from mindtrain.tasks.network import Network


def adapt(network: Network, recipe: Recipe, choice: ModelChoice, setup: Setup, trains: bool) -> None:
    """A network that only predicts shares its weights with another, and has no gradients, so it is not frozen."""
    plan, frozen = plan_adaptation(network, recipe, choice)
    network.adaptation = plan
    if not (frozen or plan.adds_weights):
        return
    if trains:
        unpack_where_partly_frozen(network, setup, frozen)
    if plan.lora:
        add_low_rank_terms(setup, targets_among(sites_of(network), plan.targets), plan.lora, drops=trains)
    if plan.new_rows:
        add_new_rows(network.backbone, setup, plan)
    name_weights(network.backbone)
    if trains:
        freeze(network, setup, frozen)
        if not network.trainable_params():
            raise InputError("freeze: every weight is frozen, so there is nothing to train.")
        threshold = recipe.parallel.parallel_optimizer_config.parallel_optimizer_threshold
        shard_frozen_weights(network, setup.mesh.layout, threshold)
        if setup.mesh.layout.pp > 1:
            anchor_stages(setup, network.sections()[0], network.places())
        name_weights(network.backbone)
    for _, cell in network.cells_and_names():
        bind_again(cell)
