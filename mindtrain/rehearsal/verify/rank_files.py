"""What `verify` and its ranks hand each other, as files in one folder.

The ranks are given their weights and rows, so that none of them has to import a tokenizer or read the data.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load_file, save_file

from mindtrain.config.sections import Recipe
from mindtrain.parallel.slices import Placement
from mindtrain.rows import RowShape

Groups = dict[str, list[np.ndarray]]
"""Lists of arrays by name: a batch's columns, or the copies that a rank holds of one tensor."""

REQUEST, WEIGHTS = "request.json", "weights.safetensors"


class Request(BaseModel):
    recipe: Recipe
    devices: int
    chip: str
    rows: RowShape
    rates: list[float] = []
    graphs: list[int] = []
    """In prediction, the graph that each call goes to."""


class RankRecord(BaseModel):
    notes: list[str]
    placements: dict[str, Placement]


def inputs_of(folder: Path, rank: int) -> Path:
    return folder / f"inputs_{rank}.safetensors"


def results_of(folder: Path, rank: int) -> Path:
    return folder / f"results_{rank}.safetensors"


def record_of(folder: Path, rank: int) -> Path:
    return folder / f"record_{rank}.json"


def save_groups(path: Path, groups: Mapping[str, list[np.ndarray]]) -> None:
    arrays = {f"{name}#{index:03}": array for name, group in groups.items() for index, array in enumerate(group)}
    save_file({key: np.array(array, order="C") for key, array in arrays.items()}, path)


def load_groups(path: Path) -> Groups:
    groups: Groups = {}
    for key, array in sorted(load_file(path).items()):
        groups.setdefault(key.rpartition("#")[0], []).append(array)
    return groups
