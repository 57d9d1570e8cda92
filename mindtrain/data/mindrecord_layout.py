"""What a MindRecord file holds, read from its own bytes where MindSpore's reader does not say."""

import json
from pathlib import Path
from typing import Any

_LENGTH_BYTES = 8


def shards_of(file: Path) -> list[Path]:
    """Return the files that were written together with this one, in the order in which MindSpore reads them."""
    return [file.resolve().with_name(Path(address).name) for address in _header(file)["shard_addresses"]]


def _header(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
