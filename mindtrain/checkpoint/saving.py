"""Writing a checkpoint. No collective is needed here, so saving can run in the background."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import MANIFEST, Entry, Manifest, Piece, read_manifest, save_manifest
from mindtrain.checkpoint.store import UNFINISHED
from mindtrain.checkpoint.tensor_file import write_tensors
from mindtrain.parallel.slices import Region, shape_of, whole


@dataclass(frozen=True)
class Slice:
    """The part of a tensor that one rank is to write."""

    shape: tuple[int, ...]
    region: Region
    fetch: Callable[[], np.ndarray]
    is_trained: bool = False


def begin_save(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNFINISHED).touch()


def save_rank(
    folder: Path, header: Manifest, slices: Mapping[str, Slice], rank: int, ranks: int, integrate: bool = False
) -> bool:
    """Write one rank's shard. The last rank to finish writes the manifest; return whether this one did.

    With `integrate`, that rank first joins all the shards into one file of whole tensors.
    """
    parts = [folder / f"rank_{other}.json" for other in range(ranks)]
    save_manifest(parts[rank], write_own_shard(folder, header, slices, rank))
    if not all(part.exists() for part in parts):
        return False
    try:
        (folder / ".finishing").touch(exist_ok=False)  # Two ranks can finish at the same moment.
    except FileExistsError:
        return False
    pieces = _joined(folder, [read_manifest(part) for part in parts])
    manifest = pieces.manifest
    shards = list(folder.glob("rank_*.safetensors"))
    is_joined = integrate and len(shards) > 1
    if is_joined:
        trained = {name for name, entry in manifest.tensors.items() if any(piece.largest for piece in entry.pieces)}
        joined = {
            name: Slice(shape, whole(shape), partial(pieces.read, name, whole(shape)), name in trained)
            for name, shape in pieces.shapes.items()
        }
        manifest = _write_shard(folder, "whole.safetensors", header, joined)
    _complete(folder, manifest)
    for file in parts + shards * is_joined:
        file.unlink()
    return True


def write_own_shard(folder: Path, header: Manifest, slices: Mapping[str, Slice], rank: int) -> Manifest:
    """Return a manifest of this rank's pieces alone."""
    begin_save(folder)
    return _write_shard(folder, f"rank_{rank}.safetensors", header, slices)


def write_manifest(folder: Path, parts: Sequence[Manifest]) -> None:
    """Complete a checkpoint whose shards lie on several disks, given what each rank wrote."""
    _complete(folder, _joined(folder, parts).manifest)


def _complete(folder: Path, manifest: Manifest) -> None:
    save_manifest(folder / MANIFEST, manifest)
    (folder / UNFINISHED).unlink(missing_ok=True)


def _joined(folder: Path, parts: Sequence[Manifest]) -> Checkpoint:
    tensors: dict[str, Entry] = {}
    for part in parts:
        for name, entry in part.tensors.items():
            tensors.setdefault(name, Entry(shape=entry.shape, pieces=[])).pieces.extend(entry.pieces)
    return Checkpoint(folder, parts[0].model_copy(update={"tensors": tensors}))  # This checks that the pieces fit.


def _write_shard(folder: Path, file: str, header: Manifest, slices: Mapping[str, Slice]) -> Manifest:
    shapes = {name: shape_of(part.region) for name, part in slices.items()}
    largest: dict[str, float] = {}

    def fetch(name: str) -> np.ndarray:
        values = slices[name].fetch()
        if slices[name].is_trained and values.size:
            magnitude = np.maximum(values.max(), -values.min())
            largest[name] = float(np.fmin(magnitude, np.finfo(np.float32).max))
        return values

    def piece(name: str) -> Piece:
        size, region = 4 * math.prod(shapes[name]), slices[name].region
        return Piece(file=file, region=region, bytes=size, xxh3_64=checksums[name], largest=largest.get(name, 0))

    checksums = write_tensors(folder / file, shapes, fetch) if slices else {}
    tensors = {name: Entry(shape=part.shape, pieces=[piece(name)]) for name, part in slices.items()}
    return header.model_copy(update={"tensors": tensors})
