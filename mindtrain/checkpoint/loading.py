"""Reading a checkpoint on any layout: a region is put together from the pieces that overlap it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from itertools import chain
from pathlib import Path

import numpy as np

from mindtrain.checkpoint.manifest import MANIFEST, Manifest, Piece, read_manifest
from mindtrain.checkpoint.sources import left_in_base, require_shapes, specs_of
from mindtrain.checkpoint.tensor_file import StoredTensor, checksum, open_tensors
from mindtrain.errors import InputError
from mindtrain.models.base import Model
from mindtrain.parallel.slices import Region, shape_of

_verifies = ContextVar("verifies", default=True)


@contextlib.contextmanager
def without_verifying() -> Iterator[None]:
    """For reading a few values of every tensor. A checksum covers a whole piece, and so would take reading them all."""
    token = _verifies.set(False)
    try:
        yield
    finally:
        _verifies.reset(token)


class Checkpoint:
    is_pretrained = False

    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self.folder, self.description = folder, str(folder)
        self.manifest = manifest or read_manifest(folder / MANIFEST)
        self._open = functools.cache(lambda file: open_tensors(folder / Path(file).name))
        self._verified: set[tuple[str, str]] = set()
        for name, entry in self.manifest.tensors.items():
            if sum(math.prod(shape_of(piece.region)) for piece in entry.pieces) != math.prod(entry.shape):
                raise InputError(f"{folder / MANIFEST} is damaged: the pieces of {name} do not add up to it.")

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.manifest.tensors.items()}

    @property
    def files(self) -> set[str]:
        return set(self._pieces_by_file)

    def files_with(self, regions: Mapping[str, Region]) -> set[str]:
        """Return the shards that reading these parts of these tensors will open."""
        entries = (
            (self.manifest.tensors[name], regions[name]) for name in regions.keys() & self.manifest.tensors.keys()
        )
        return {
            Path(p.file).name
            for entry, region in entries
            for p in entry.pieces
            if _overlap(region, p.region) is not None
        }

    def verify(self, file: str | None = None, share: int = 0, shares: int = 1) -> None:
        """Verify the checksums of one shard, or of all. Ranks divide the work: each takes every `shares`-th piece."""
        pieces = self._pieces_by_file.get(file, []) if file else list(chain(*self._pieces_by_file.values()))
        for name, piece in pieces[share::shares]:
            self._checked(name, piece)

    @functools.cached_property
    def _pieces_by_file(self) -> dict[str, list[tuple[str, Piece]]]:
        found: dict[str, list[tuple[str, Piece]]] = {}
        for name, entry in self.manifest.tensors.items():
            for piece in entry.pieces:
                found.setdefault(Path(piece.file).name, []).append((name, piece))
        return found

    def weights_for(self, model: Model) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the saved weights, without any that the model is the same without."""
        weights = {name: shape for name, shape in self.shapes.items() if "/" not in name}
        dispensable = model.weight_table.dispensable(weights.keys() - specs_of(model).keys())
        return {name: shape for name, shape in weights.items() if name not in dispensable}

    def require_weights_of(self, model: Model) -> None:
        elsewhere = left_in_base(model)
        needed = {name: spec.shape for name, spec in specs_of(model).items() if name not in elsewhere}
        require_shapes(needed, self.weights_for(model), self.folder)

    def require_whole_shards(self) -> None:
        """This reads no tensor."""
        for file in self.files:
            self._open(file)

    def read(self, name: str, region: Region) -> np.ndarray:
        result = np.empty(shape_of(region), np.float32)
        for piece in self.manifest.tensors[name].pieces:
            if (overlap := _overlap(region, piece.region)) is not None:
                into = result[_within(overlap, region)]
                if tuple(overlap) == piece.region and into.flags.c_contiguous:
                    self._checked(name, piece, into)
                else:
                    self._checked(name, piece).read(_within(overlap, piece.region), into)
        return result

    def _checked(self, name: str, piece: Piece, into: np.ndarray | None = None) -> StoredTensor:
        """Return a piece that matches its checksum. Given `into`, read it there in the same pass."""
        tensor = self._open(piece.file).get(name)
        if tensor is None or (tensor.dtype, tensor.shape) != ("F32", shape_of(piece.region)):
            raise InputError(f"{self.folder / piece.file} lacks the piece of {name} that the manifest lists.")
        if into is not None:
            tensor.read(into=into)
        if not _verifies.get():
            return tensor
        if (name, piece.file) not in self._verified and (
            tensor.checksum() if into is None else checksum(into)
        ) != piece.xxh3_64:
            raise InputError(f"{tensor.path} is corrupt: {name} does not match its checksum.")
        self._verified.add((name, piece.file))
        return tensor


def _overlap(first: Region, second: Region) -> list[tuple[int, int]] | None:
    common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second)]
    return common if all(start < stop for start, stop in common) else None


def _within(part: list[tuple[int, int]], region: Region) -> tuple[slice, ...]:
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(part, region))
