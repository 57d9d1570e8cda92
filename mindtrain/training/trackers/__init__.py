"""Weights & Biases and SwanLab. Their clients run in a process of their own, and are never imported in this one."""

import importlib.util

from mindtrain.config.operations import Tracker
from mindtrain.config.sections import Recipe

TITLES = {"wandb": "Weights & Biases", "swanlab": "SwanLab"}
"""Each is under the name of its client, which is also that of its recipe key and of its extra."""


def trackers_of(recipe: Recipe) -> dict[str, Tracker]:
    return {client: settings for client in TITLES if recipe.trains and (settings := getattr(recipe, client))}


def tracker_problems(recipe: Recipe) -> list[str]:
    return [
        f"{client}: the client of {TITLES[client]} is not installed. Run `pip install 'mindtrain[{client}]'`."
        for client in trackers_of(recipe)
        # A folder of earlier runs called `wandb` is found too, as a package with no origin.
        if not getattr(importlib.util.find_spec(client), "origin", None)
    ]
