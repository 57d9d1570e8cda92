"""Which model a run trains, as its `model_sizes.json` says. This imports no MindSpore, so `report` can read it."""

import json
from pathlib import Path

from pydantic import BaseModel

from mindtrain.checkpoint import run_files

KEY = "model"


class Description(BaseModel):
    name: str = ""
    """The hub name or the path that the starting weights came from. It is empty for random weights."""
    family: str = ""
    task: str = ""
    lora_rank: int | None = None
    generates: bool = True
    """Whether the result continues a text, as opposed to scoring one."""


def read_description(path: Path) -> Description | None:
    """`path` is the file, or the output folder. In a folder from release 0.1.0, the file has only sizes."""
    try:
        sizes = json.loads((path / run_files.SIZES if path.is_dir() else path).read_bytes())
        return Description.model_validate(sizes[KEY])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
