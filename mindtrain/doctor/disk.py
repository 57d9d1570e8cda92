"""Whether the folders that a run writes to can be written, and have room."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mindtrain.doctor.findings import Finding, Status
from mindtrain.machine import cache_folder

_GIB = 2**30
_FULL = _GIB // 10


def check_disks(root: Path) -> Iterator[Finding]:
    advice = "Checkpoints take about 12 bytes a parameter. Work elsewhere, or set --output_dir."
    yield _check("Working folder", Path.cwd(), 20, "error", advice)
    cache = cache_folder()
    # The cache is made on first use, so until then its nearest parent stands for it.
    existing = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    advice = "It holds prepared rows and the stand-in for CANN. Set XDG_CACHE_HOME to another folder."
    yield _check("Cache", existing, 5, "warning", advice)
    advice = "Compilers keep their working files there. Set TMPDIR to another folder."
    yield _check("TMPDIR", Path(os.environ.get("TMPDIR") or root / "tmp"), 1, "warning", advice)
    advice = "Worker processes share memory there. Start a container with --shm-size 16g, or remount it larger."
    yield _check("Shared memory", root / "dev/shm", 1, "warning", advice)


def _check(subject: str, folder: Path, wanted_gib: int, if_unusable: Status, advice: str) -> Finding:
    try:
        free = shutil.disk_usage(folder).free
        # Only a write shows a read-only mount, a quota or a lack of inodes.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        return Finding(subject, if_unusable, f"{folder} cannot be written: {error.strerror}.", advice)
    found = f"{free / _GIB:,.2f} GiB free in {folder}"
    if free >= wanted_gib * _GIB:
        return Finding(subject, "ok", found)
    return Finding(subject, if_unusable if free < _FULL else "warning", f"{found}, less than {wanted_gib} GiB", advice)
