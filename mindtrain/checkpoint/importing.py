"""Importing weights from other tools' files. Renamed or fused tensors are first given transformers 4's form."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mindtrain.checkpoint.block_scaled import with_scales_applied
from mindtrain.checkpoint.ckpt_file import open_ckpt
from mindtrain.checkpoint.sources import Specs, require_shapes, specs_of
from mindtrain.checkpoint.spare_tensors import NOT_A_WEIGHT, refuse_spare
from mindtrain.checkpoint.tensor_file import StoredTensor, open_tensors
from mindtrain.errors import InputError
from mindtrain.hub import ADAPTER_FILE
from mindtrain.models.base import Model
from mindtrain.models.weight_table import Part
from mindtrain.parallel.slices import Region, as_index, shape_of

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING = "embedding.weight"


def open_file(path: Path) -> dict[str, StoredTensor]:
    """Open a file of tensors, or all that an index lists."""
    if path.name.endswith(".index.json"):
        return _tensors_of(_listed_in(path))
    return open_ckpt(path) if path.suffix == ".ckpt" else open_tensors(path)


def tensors_in(folder: Path) -> dict[str, StoredTensor]:
    """Open the files that a folder's index lists; or else its model.safetensors; or else all that hold tensors."""
    single, index = folder / _SINGLE, folder / _INDEX
    if (folder / ADAPTER_FILE).exists():
        raise InputError(
            f"{folder / ADAPTER_FILE} describes a PEFT adapter, which transformers would apply. Set load_checkpoint to "
            f"the base model's {_SINGLE} or {_INDEX}; and, to apply the adapter, pet_config.adapter_dir to this folder."
        )
    if index.exists():
        files = _listed_in(index)
        if single.exists() and single not in files:
            raise InputError(
                f"{folder} holds two sets of weights: {_SINGLE}, and the shards of {_INDEX}. "
                "Remove the older, or set load_checkpoint to one of those two files."
            )
    elif single.exists():
        files = [single]
    else:
        files = sorted([*folder.glob("*.safetensors"), *folder.glob("*.ckpt")])
    return _tensors_of(files)


def _listed_in(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        elsewhere = [name for name in names if Path(name).name != name or name.endswith(".json")]
    except OSError as error:
        raise InputError(f"{index}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is not a valid index of safetensors files.") from None
    if elsewhere or not names:
        raise InputError(f"{index} should list safetensors files that lie beside it, not {elsewhere or 'none'}.")
    return [index.with_name(name) for name in names]


def _tensors_of(files: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in open_file(file).items():
            if name in tensors and not NOT_A_WEIGHT.fullmatch(name):
                raise InputError(f"{tensors[name].path} and {file} both hold {name}. Name the file to load.")
            tensors[name] = tensor
    return tensors


@dataclass(frozen=True)
class _PartOf:
    tensor: StoredTensor
    part: Part

    def read(self, index: Sequence[slice], into: np.ndarray) -> None:
        tensor = self.tensor
        if len(tensor.shape) > 2:
            tensor = replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
        along_rows, *along_columns = index[::-1] if self.part.transposed else index
        rows = np.asarray(self.part.rows)[along_rows]
        columns = [range(size)[self.part.columns][wanted] for size, wanted in zip(tensor.shape[1:], along_columns)]
        covering = [slice(rows[0], rows[-1] + 1), *(slice(span.start, span.stop) for span in columns)]
        block = tensor.read(covering)[rows - rows[0]]
        into[...] = block.T if self.part.transposed else block


class ImportedWeights:
    is_pretrained = True

    def __init__(
        self, model: Model, tensors: Mapping[str, StoredTensor], where: Path, specs: Specs | None = None
    ) -> None:
        """`specs` are the weights to find, if not all of the model's."""
        self.specs, self.table, self.description = specs or specs_of(model), model.weight_table, str(where)
        tensors, stored = with_scales_applied(tensors), {name: self.table.stored_as(name) for name in self.specs}
        shapes = {
            name: place.unstack(self.specs[ours].shape)[1] for ours, place in stored.items() for name in place.names
        }
        parts = {name: [Part(name), *self.table.upstream_parts(name)] for name in shapes if name not in tensors}
        is_upstream = any(part.name in tensors for options in parts.values() for part in options)
        self.tensors: dict[str, StoredTensor | _PartOf] = {}
        self.absent: list[str] = []
        """The new weights, such as a reward head, that the files do not have."""
        new = {name: ours for ours, place in stored.items() for name in place.names if self.specs[ours].is_new}
        needed = {}
        for name, shape in shapes.items():
            options = parts.get(name, [Part(name)])
            part = next((option for option in options if option.name in tensors), None)
            if part is None and name in new:
                self.absent.append(new[name])
                continue
            if part is None:
                others = "".join(f" or {option.name}" for option in options[1:] if is_upstream)
                needed[name + others] = shape
                continue
            needed[part.name] = part.shape or shape
            self.tensors[name] = _PartOf(tensors[part.name], part) if part.shape else tensors[part.name]
        require_shapes(needed, {name: tensors[name].shape for name in needed if name in tensors}, where)
        for name in needed:
            tensors[name].require_floats()
        embedding = self.tensors[stored[_EMBEDDING].names[0]] if _EMBEDDING in stored else None
        spare = {name: tensor for name, tensor in tensors.items() if name not in needed}
        refuse_spare(model, spare, embedding if isinstance(embedding, StoredTensor) else None, where)

    def read(self, name: str, region: Region) -> np.ndarray:
        stored = self.table.stored_as(name)
        stack_region, tensor_region = stored.unstack(region)
        names = np.reshape(stored.names, stored.unstack(self.specs[name].shape)[0])[(*as_index(stack_region), ...)]
        result = np.empty(names.shape + shape_of(tensor_region), np.float32)
        for place in np.ndindex(names.shape):
            self.tensors[names[place]].read(as_index(tensor_region), into=result[place])
        return result if stored.axes is None else np.ascontiguousarray(result.transpose(stored.axes))
