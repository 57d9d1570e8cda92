"""The `key=value` files in which CANN and the driver state their versions."""

import contextlib
from pathlib import Path


def stated(key: str, *files: Path) -> str | None:
    """Return the first value of `key`, whose case differs between the files."""
    for file in files:
        with contextlib.suppress(OSError):
            for line in file.read_text("utf-8", "replace").splitlines():
                name, _, value = line.partition("=")
                if name.strip().lower() == key.lower() and value.strip():
                    return value.strip()
    return None
