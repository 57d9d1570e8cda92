"""Local copies of obs:// inputs.

One process on each node downloads them, while the others wait and then reuse the copy.
"""

import hashlib
import json
import logging
import os
from pathlib import Path

from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError
from mindtrain.heartbeat import phase
from mindtrain.locks import locked
from mindtrain.machine import cache_folder
from mindtrain.storage.obs import Bucket, Stored, in_parallel

logger = logging.getLogger(__name__)

_SCRATCH_DISK = Path("/cache")


def _download_root(recipe: Recipe) -> Path:
    if recipe.download_dir:
        return Path(recipe.download_dir).expanduser().absolute()
    if "MA_JOB_DIR" in os.environ and os.access(_SCRATCH_DISK, os.W_OK):
        return _SCRATCH_DISK / "mindtrain"
    return cache_folder() / "obs"


def downloaded(address: str, key: str, recipe: Recipe, must_be_folder: bool = False) -> Path:
    """Return an up-to-date copy of the folder or file at `address`."""
    bucket, single = Bucket(address, key, recipe.obs_time_out), ""
    folder = _download_root(recipe) / hashlib.sha256(bucket.address.encode()).hexdigest()[:16]
    with phase(f"downloading {address}"):
        if not (files := bucket.listing()) and bucket.address.count("/") > 2:
            parent, _, single = bucket.address.rpartition("/")
            bucket = Bucket(parent, key, recipe.obs_time_out)
            beside = bucket.listing(single)
            # A MindRecord file cannot be read without its index.
            files = {name: beside[name] for name in (single, f"{single}.db") if single in beside and name in beside}
        if not files:
            raise InputError(f"{key}: {address} is empty, or does not exist.")
        if single and must_be_folder:
            raise InputError(f"{key}: {address} is a file. Give the folder that holds it.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"download_dir: cannot create '{folder}': {error.strerror}.") from None
        with locked(folder.with_suffix(".lock")):
            _bring_up_to_date(folder, bucket, files)
    return folder / single


def _bring_up_to_date(folder: Path, bucket: Bucket, files: dict[str, Stored]) -> None:
    """Download the files that are missing or have changed, and delete those that the bucket no longer has.

    A journal beside the folder records each finished file, so that an interrupted download can continue.
    """
    journal = folder.with_suffix(".journal")
    versions = {}
    for line in journal.read_text().splitlines() if journal.exists() else ():
        try:
            name, etag = json.loads(line)
        except ValueError:
            continue
        versions[name] = etag
    # The journal would miss a file that arrived just before a kill, so the folder itself is searched.
    for path in list(folder.rglob("*")):
        if path.is_file() and path.relative_to(folder).as_posix() not in files:
            path.unlink()
    wanted = [
        name for name, stored in files.items() if versions.get(name) != stored.etag or not (folder / name).exists()
    ]
    if not wanted:
        return
    size = sum(files[name].size for name in wanted)
    logger.info(f"Downloading {len(wanted):,} file(s), {size / 2**20:,.1f} MiB, from {bucket.address} to {folder}.")
    with journal.open("ab", buffering=0) as lines:

        def fetch(name: str) -> None:
            bucket.download(name, files[name], folder / name)
            lines.write(b"\n" + json.dumps([name, files[name].etag]).encode())

        in_parallel(fetch, wanted)
