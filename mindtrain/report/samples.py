"""The answers that a run generated at its evaluations, prompt by prompt."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

_MOST_STEPS = 12


class _Line(BaseModel):
    prompt: str
    answer: str
    finish_reason: str = "stop"
    reference: str = ""


@dataclass(frozen=True)
class Answer:
    step: int | None
    """With `run_mode: eval` there is none."""
    text: str
    is_cut: bool


@dataclass
class Sample:
    prompt: str
    reference: str
    answers: list[Answer] = field(default_factory=list)


def sample_files(folder: Path, steps: Iterable[int], best: int | None) -> dict[int | None, Path]:
    """Return the files of these evaluations: of a long run, the best and a few that are evenly spread.

    A file of any other step is from an evaluation whose metrics are not written yet.
    """
    files = {step: path for step in sorted(steps) if (path := folder / f"step_{step}.jsonl").is_file()}
    found = list(files)
    kept = {found[round(place * (len(found) - 1) / (_MOST_STEPS - 1))] for place in range(_MOST_STEPS) if found}
    return {step: path for step, path in files.items() if step in kept or step == best}


def read_samples(files: dict[int | None, Path], notes: list[str]) -> list[Sample]:
    samples: dict[tuple[int, str], Sample] = {}
    for step, path in files.items():
        try:
            lines = [_Line.model_validate_json(line) for line in path.read_bytes().splitlines() if line.strip()]
        except ValidationError:
            notes.append(f"{path.name} could not be read.")
            continue
        for place, line in enumerate(lines):
            sample = samples.setdefault((place, line.prompt), Sample(line.prompt, line.reference))
            sample.answers.append(Answer(step, line.answer, line.finish_reason == "length"))
    return list(samples.values())
