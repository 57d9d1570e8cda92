"""Starting weights. Every source gives any region of any weight, so a rank reads only what it holds."""

import functools
import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import NormalDist
from typing import Protocol

import numpy as np

from mindtrain.errors import InputError
from mindtrain.layers.weights import Role, WeightSpec, stored_specs
from mindtrain.models.adaptation import Adaptation
from mindtrain.models.base import Model
from mindtrain.parallel.slices import Region, as_index, shape_of

_VALUES_A_BLOCK = 1 << 20
_THREADS = 4
_NAMES_SHOWN = 8


class WeightSource(Protocol):
    description: str
    is_pretrained: bool

    def read(self, name: str, region: Region) -> np.ndarray:
        """Return a region of the weight, as float32."""


Specs = dict[str, WeightSpec]


def specs_of(model: Model) -> Specs:
    """Return the tensors that files hold for a model, by name."""
    weights = (weight for weight in model.get_parameters() if weight.spec.role is not Role.CACHE)
    return {name: spec for weight in weights for name, spec in stored_specs(weight).items()}


def left_in_base(model: Model, plan: Adaptation | None = None) -> Specs:
    """Return the tensors that a checkpoint leaves out, because LoRA takes them from its base unchanged."""
    plan = plan or model.adaptation
    kept = {*plan.trained, *plan.carried}
    return {
        name: spec for name, spec in specs_of(model).items() if plan.lora and not spec.is_added and name not in kept
    }


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def require_shapes(needed: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]], where: Path) -> None:
    """Refuse weights that are missing, of another shape, or of no use to the model."""
    missing = [name for name in needed if name not in found]
    misfits = [
        f"{name} is {list(found[name])}, not {list(shape)}"
        for name, shape in needed.items()
        if name in found and found[name] != shape
    ]
    problems = [f"{where} lacks {len(missing)} tensor(s) that the model needs: {some_of(missing)}."] if missing else []
    if misfits:
        problems.append(f"{where} does not fit the sizes in model.model_config: {some_of(misfits)}.")
    if unused := [name for name in found if name not in needed]:
        problems.append(
            f"{where} holds {len(unused)} weight(s) that the model has no place for: {some_of(unused)}. "
            "Give model.arch, model.model_config and task as they were when it was saved."
        )
    if problems:
        raise InputError(*problems)


@functools.cache
def _normal_quantiles() -> np.ndarray:
    return np.array([NormalDist().inv_cdf((step + 0.5) / 2**16) for step in range(2**16)], np.float32)


def _draw_normal(
    generator: np.random.Generator, std: float, shape: tuple[int, ...], kept: tuple[slice, ...], out: np.ndarray
) -> None:
    """Experts' matrices make up most of a model, so their values come from a table, which is quicker than sampling."""
    if (count := math.prod(shape)) <= _VALUES_A_BLOCK:
        np.multiply(generator.standard_normal(shape, np.float32)[kept], std, out=out)
        return
    steps = generator.bit_generator.random_raw(math.ceil(count / 4)).view(np.uint16)[:count].reshape(shape)
    (_normal_quantiles() * std).take(steps[kept], out=out, mode="wrap")  # The default mode fills a copy first.


class RandomWeights:
    """Each block of rows has its own random stream, so the values do not depend on the layout."""

    is_pretrained = False

    def __init__(self, model: Model, seed: int) -> None:
        self.specs, self.seed = specs_of(model), seed
        self.description = f"random, from seed {seed}"

    def read(self, name: str, region: Region) -> np.ndarray:
        spec, (start, stop) = self.specs[name], region[0]
        if not spec.std:
            return np.full(shape_of(region), spec.mean, np.float32)
        result = np.empty(shape_of(region), np.float32)
        block_rows = max(1, _VALUES_A_BLOCK // math.prod(spec.shape[1:]))

        def fill(block: int) -> None:
            first = block * block_rows
            generator = np.random.default_rng([self.seed, zlib.crc32(name.encode()), block])
            shape = (min(block_rows, spec.shape[0] - first), *spec.shape[1:])
            kept = (slice(max(start - first, 0), stop - first), *as_index(region[1:]))
            rows = result[max(first - start, 0) : first + block_rows - start]
            _draw_normal(generator, spec.std, shape, kept, rows)
            if spec.mean:
                rows += spec.mean

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fill, range(start // block_rows, math.ceil(stop / block_rows))))
        return result
