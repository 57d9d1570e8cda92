"""The copy of `output_dir` in a bucket, from which a job with empty disks goes on."""

import contextlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from mindtrain.checkpoint import run_files, store
from mindtrain.checkpoint.manifest import MANIFEST, write_atomically
from mindtrain.config.operations import checked_address, is_address
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.heartbeat import phase
from mindtrain.locks import locked
from mindtrain.storage.obs import Bucket, Stored, in_parallel

logger = logging.getLogger(__name__)

_RECORDS = re.compile("|".join(name.replace(".", r"(\.\d+)?\.") for name in run_files.RECORDS))
"""Matches a run's records, and the numbered ones of earlier runs."""
_SET_ASIDE = f"{MANIFEST}.set_aside"
_NOT_UPLOADED = (store.FOLDER, "transformed_checkpoint", "rehearsal", "compile_cache")


def upload_address(recipe: Recipe) -> tuple[str, str] | None:
    """Return the key that says where the outputs are uploaded, and its value."""
    given = {
        "train_url": recipe.train_url if is_address(recipe.train_url) else "",
        "remote_save_url": recipe.remote_save_url,
    }
    for index, callback in enumerate(recipe.callbacks):
        if callback.type == "ObsMonitor" and (target := callback.options.get("target_dir")):
            try:
                given[f"callbacks.{index}.target_dir"] = checked_address(str(target))
            except ValueError as error:
                raise InputError(f"callbacks.{index}.target_dir: {error}.") from None
    return next(((key, address) for key, address in given.items() if address), None)


class Mirror:
    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket, self.folder = bucket, folder
        self._sent: dict[Path, tuple[int, int]] = {}

    @classmethod
    def of(cls, recipe: Recipe) -> "Mirror | None":
        if not (named := upload_address(recipe)):
            return None
        return cls(Bucket(named[1], named[0], recipe.obs_time_out), recipe.output_path)

    def name_of(self, path: Path) -> str:
        return path.resolve().relative_to(self.folder.resolve()).as_posix()

    def checkpoints(self) -> dict[str, dict[str, Stored]]:
        """Return the files of each checkpoint in the bucket, finished or not, by their names within the checkpoint."""
        found: dict[str, dict[str, Stored]] = {}
        for name, stored in self.bucket.listing(f"{store.FOLDER}/").items():
            checkpoint, _, file = name.removeprefix(f"{store.FOLDER}/").partition("/")
            if file and store.parse_name(checkpoint):
                found.setdefault(checkpoint, {})[file] = stored
        return found

    def restore(self) -> None:
        """Fetch the run's records and its manifests. Shards wait until a rank needs them."""
        with phase(f"reading {self.bucket.address}"):
            files = self.bucket.listing()
            with locked(self.folder / ".restoring"):
                self._restore(files)

    def _restore(self, files: dict[str, Stored]) -> None:
        run_file, seen_file = self.folder / store.RUN_ID, self.folder / ".run_in_bucket"
        stored = files.get(store.RUN_ID)
        theirs = self.bucket.read_small(store.RUN_ID, stored).decode(errors="replace") if stored else None
        ours, seen = (file.read_text() if file.exists() else None for file in (run_file, seen_file))
        if theirs and ours not in (None, theirs):
            if seen == theirs:
                return  # This folder's run began after the bucket's, and has not been uploaded yet.
            raise InputError(
                f"{self.bucket.key}: {self.bucket.address} holds one run, and {self.folder} another. "
                "Give a new address, or an empty output_dir."
            )
        manifests = (name for name in files if re.fullmatch(rf"{store.FOLDER}/[^/]+/{re.escape(MANIFEST)}", name))
        wanted = [name for name in manifests if not (self.folder / name).exists()]
        for name in filter(_RECORDS.fullmatch, files):
            if not (path := self.folder / name).exists() or path.stat().st_size < files[name].size:
                wanted.append(name)
        in_parallel(lambda name: self.bucket.download(name, files[name], self.folder / name), wanted)
        for file, text in ((seen_file, seen), (run_file, ours)):
            if theirs and text != theirs:
                write_atomically(file, theirs)

    def begin(self, set_aside: Iterable[str]) -> list[str]:
        """Make these checkpoints stop counting in the bucket too, and return the complete ones that are left.

        Their shards stay until the run gets that far again.
        """
        complete = {name for name, files in self.checkpoints().items() if MANIFEST in files}
        for name in complete.intersection(set_aside):
            self.bucket.copy_small(f"{store.FOLDER}/{name}/{MANIFEST}", f"{store.FOLDER}/{name}/{_SET_ASIDE}")
            self.bucket.delete(f"{store.FOLDER}/{name}/{MANIFEST}")
        return sorted(complete.difference(set_aside))

    def upload(self, paths: Iterable[Path]) -> None:
        """Upload the files that have changed since they were last sent."""
        for path in paths:
            status = path.stat()
            if self._sent.get(path) != (version := (status.st_size, status.st_mtime_ns)):
                self.bucket.upload(path, self.name_of(path))
                self._sent[path] = version

    def upload_records(self, with_run_files: bool = True, under: Path | None = None) -> None:
        """Send all but the checkpoints. Every node has a copy of the run's own files, but only rank 0's is current."""
        # The run's id is uploaded last, because it says which run the metrics belong to.
        for path in sorted(self._records(under or self.folder), key=lambda path: path.name == store.RUN_ID):
            if with_run_files or not (path.name == store.RUN_ID or _RECORDS.fullmatch(path.name)):
                with contextlib.suppress(FileNotFoundError):  # The profiler removes its working files.
                    self.upload([path])

    def _records(self, under: Path) -> Iterator[Path]:
        secret = self.bucket.credentials_file and self.bucket.credentials_file.resolve()
        for parent, folders, files in os.walk(under):
            skipped = _NOT_UPLOADED if Path(parent) == self.folder else ()
            folders[:] = [name for name in folders if name not in skipped and not name.startswith(".")]
            paths = (Path(parent, name) for name in files if not name.startswith("."))
            yield from (path for path in paths if path.is_file() and not path.is_symlink() and path.resolve() != secret)

    def prune(self, prefix: str, superseded: Collection[str]) -> None:
        """Delete these checkpoints, and any unfinished upload with their prefix that is older than a finished one."""
        found = self.checkpoints()
        steps = {name: parsed[1] for name in found if (parsed := store.parse_name(name)) and parsed[0] == prefix}
        newest = max((step for name, step in steps.items() if MANIFEST in found[name]), default=0)
        for name, step in steps.items():
            is_unfinished = not found[name].keys() & {MANIFEST, _SET_ASIDE}
            if name in superseded or (is_unfinished and step < newest):
                for file in sorted(found[name], key=lambda file: file != MANIFEST):
                    self.bucket.delete(f"{store.FOLDER}/{name}/{file}")
