"""How far a run got and why it ended, as `outcome.json` says. This imports no MindSpore, so `report` can read it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from mindtrain.checkpoint import run_files


class Best(BaseModel):
    """The best evaluation of a run so far."""

    figure: str
    """Its name in metrics.jsonl, such as `eval_loss`."""
    value: float
    step: int


class Outcome(BaseModel):
    state: Literal["running", "finished", "stopped_early", "stopped", "failed"]
    """`stopped` is by a signal. A run that is killed outright leaves `running` behind."""
    step: int
    total_steps: int
    reason: str = ""
    """A sentence that says why the run did not reach its last step."""
    best: Best | None = None
    """With `keep_best`, the evaluation whose checkpoint is the run's result."""


def read_outcome(path: Path) -> Outcome | None:
    """`path` is the file, or the output folder. A folder from release 0.1.0 has no such file."""
    try:
        return Outcome.model_validate_json((path / run_files.OUTCOME if path.is_dir() else path).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
