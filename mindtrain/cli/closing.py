"""The lines with which a training run ends: where its results are, and what to type next."""

import contextlib
import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from mindtrain.checkpoint import run_files
from mindtrain.checkpoint.description import read_description
from mindtrain.checkpoint.outcome import Outcome, read_outcome
from mindtrain.checkpoint.results import result_at
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, MindtrainError, without_url_secrets
from mindtrain.terminal import printable

_SECRET = re.compile(r"(token|secret|password|_key|storage_options)\b(?![/.]\w)", re.IGNORECASE)
_RESUME = ("--resume_training", "True")


def with_closing_lines(work: Callable[[], int], recipe: Recipe, words: list[str] | None, log: Path | None) -> int:
    """Do the work, print any error as `main` does, and return the exit code.

    `words` are the command's, after `mindtrain`; or None if something else, such as msrun, was typed.
    """
    earlier = _version(recipe.output_path / run_files.OUTCOME)
    code = 1
    try:
        code = work()
    except MindtrainError as error:
        with contextlib.suppress(OSError):
            print(*(f"error: {problem}" for problem in error.problems), sep="\n", file=sys.stderr, flush=True)
        code = error.exit_code
    finally:
        # Any other error goes on to the caller, and its traceback follows these lines.
        with contextlib.suppress(OSError):
            outcome = read_outcome(recipe.output_path)
            is_own = recipe.trains and _version(recipe.output_path / run_files.OUTCOME) != earlier
            # A job that was refused may have met another run in its folder.
            if outcome and is_own and not (outcome.state == "running" and code == InputError.exit_code):
                print("", *map(printable, _lines(outcome, recipe, words, log)), sep="\n", flush=True)
    return code


def _version(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_ino, status.st_mtime_ns
    except OSError:
        return None


def _lines(outcome: Outcome, recipe: Recipe, words: list[str] | None, log: Path | None) -> Iterator[str]:
    folder, is_done = recipe.output_path, outcome.state in ("finished", "stopped_early")
    try:
        checkpoint = result_at(folder)
    except InputError:
        checkpoint = None  # The run has diverged, or has saved nothing.
    at = f"step {outcome.step:,} of {outcome.total_steps:,}"
    yield {
        "finished": f"Finished {outcome.step:,} step{'s' * (outcome.step != 1)}.",
        "stopped_early": f"Stopped early, at {at}.",
        "stopped": f"Stopped at {at}.",
        "failed": f"Failed at {at}.",
        "running": "The run was cut short.",
    }[outcome.state] + (f" The best {b.figure} was {b.value:.4g}, at step {b.step:,}." if (b := outcome.best) else "")
    places = {"Results": folder, "Weights": checkpoint if is_done else None, "Log": log}
    yield from (f"  {f'{name}:':<9}{place}" for name, place in places.items() if place and place.exists())

    here, commands = _word(folder), []
    own_code = ["--register_path", _word(Path(recipe.register_path))] if recipe.register_path else []
    if is_done and checkpoint and (model := read_description(folder)) and model.generates:
        commands.append(["chat", here, *own_code])
    if outcome.step or outcome.state == "running":
        commands.append(["report", here])
    if is_done and checkpoint:
        names = (folder / f"exported{f'_{number}' * (number > 1)}" for number in itertools.count(1))
        commands.append(["export", here, _word(next(name for name in names if not os.path.lexists(name))), *own_code])
    can_resume = checkpoint and not is_done
    if can_resume and words and not any(_SECRET.search(word) or without_url_secrets(word) != word for word in words):
        commands.insert(0, words if tuple(words[-2:]) == _RESUME else [*words, *_RESUME])
    elif can_resume:
        yield f"To go on, give the same command with {' '.join(_RESUME)}."
    if commands:
        yield "Next:"
        yield from (f"  mindtrain {shlex.join(command)}" for command in commands)


def _word(path: Path) -> str:
    """A name that starts with a dash would be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)
