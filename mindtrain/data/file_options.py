"""What a recipe or a command says about how its files of records are written."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FileOptions:
    prefix: str = ""
    """What stands before these keys' names in a message: `train_dataset.data_loader.`, `predict_` or `--`."""
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a field that we know, the name of the column that holds it."""
    sheet: str | None = None
