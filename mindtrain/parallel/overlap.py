"""Which of MindSpore's options for overlapping communication with computation a job is compiled with."""

import json
from pathlib import Path
from typing import Any

from mindtrain.config.sections import Context, Recipe
from mindtrain.errors import InputError
from mindtrain.parallel.cards import chip_family
from mindtrain.parallel.layout import Layout

_KEY = "context.ascend_config.parallel_speed_up_json_path"
_OLDER_NAMES = {
    "enable_grad_comm_opt": "grad_computation_allreduce_overlap",
    "enable_opt_shard_comm_opt": "computation_allgather_overlap",
    "compute_communicate_fusion_level": "computation_communication_fusion_level",
}
_FUSE_BOTH_PASSES = 3
_MICRO_BATCHES_TO_FUSE = 4
"""Fused kernels do not overlap the weights' own collectives. That costs once a step, and each micro-batch repays it."""


def speed_up_options(recipe: Recipe, layout: Layout, chip: str | None) -> dict[str, Any]:
    """Return the contents of MindSpore's speed-up JSON: our defaults, under the keys of the recipe's own file."""
    overlaps, micro_batches = layout.partitioned and recipe.trains, layout.micro_batches
    fuses = overlaps and micro_batches >= _MICRO_BATCHES_TO_FUSE and can_fuse(layout, chip)
    defaults = {
        # With micro-batches the compiler looks for an AssignAdd into each running sum, which gradient_sums.py replaces.
        "grad_computation_allreduce_overlap": overlaps and micro_batches == 1,
        # This gathers the weights early, which is free only where they are kept for the whole step in any case.
        "computation_allgather_overlap": overlaps and micro_batches > 1 and not layout.regathers_weights,
        "computation_communication_fusion_level": _FUSE_BOTH_PASSES if fuses else 0,
    }
    return defaults | {_OLDER_NAMES.get(key, key): value for key, value in own_options(recipe.context).items()}


def can_fuse(layout: Layout, chip: str | None) -> bool:
    """Return whether matmuls can be fused with the collectives of sequence parallelism.

    MindSpore checks each product's dtype and inner size. It does not check CANN's other limits, which are a group of
    2, 4 or 8 cards in one 910B server, and one such group in a model.
    """
    is_910b = chip is not None and chip_family(chip) == "ascend910b"
    return is_910b and layout.sequence_parallel and layout.mp in (2, 4, 8)


def own_options(context: Context) -> dict[str, Any]:
    """Return what the recipe's own file sets."""
    if not (path := context.ascend_config.parallel_speed_up_json_path):
        return {}
    try:
        options = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"{_KEY}: cannot read '{path}': {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{_KEY}: '{path}' is not JSON: {error}.") from None
    if not isinstance(options, dict):
        raise InputError(f"{_KEY}: '{path}' must hold one object, of options and their values.")
    return options
