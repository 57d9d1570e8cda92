"""`mindtrain modelarts`: one entry point for the three ways in which ModelArts starts a job."""

import argparse
import difflib
import os
import re
import sys

from mindtrain.cli import launch
from mindtrain.cli import main as run_command
from mindtrain.cluster import modelarts
from mindtrain.config.overrides import FLAGS
from mindtrain.config.parallelism import Degrees, Recompute
from mindtrain.config.sections import Recipe, Runner
from mindtrain.config.upstream import PENDING, WITHOUT_EFFECT
from mindtrain.config.words import name_in
from mindtrain.restarts import RESUME_VARIABLE

# Typed as a job's hyperparameters, these are meant to change the training, and so must never be dropped.
_NESTED_KEYS = (
    *(key for section in (Runner, Degrees, Recompute) for key in section.model_fields),
    *("lr", "lr_end", "warmup_steps", "warmup_ratio", "weight_decay", "max_grad_norm"),
    *("seq_length", "num_layers", "compute_dtype", "data_files", "save_checkpoint_steps", "keep_checkpoint_max"),
)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    launch_names = {name.removeprefix("--") for name in launch.add_arguments(parser)}
    parser.usage = "%(prog)s --config RECIPE [--data_url PLACE] [--train_url PLACE] [OPTION ...] [--KEY VALUE ...]"
    parser.epilog = "The numbers of workers and nodes, and the master's name, come from ModelArts' variables."
    parser.parse_known_args(words)
    role = modelarts.role(os.environ)
    if role is modelarts.Role.SPARE:
        print(f"This process {role.value}. The first starts the workers of all cards.")
        return 0
    options = [[f"--{name}={place}"] for name, place in modelarts.places(os.environ).items()]
    for option in _grouped(words):
        if _is_ours(_name(option), launch_names):
            options.append(option)
        else:
            named = name_in(option[0]) or "the first word"
            print(
                f"warning: {named} is not an option or a recipe key, and is taken to be the platform's.",
                file=sys.stderr,
            )
    if not any(_name(option) == "resume_training" and _is_refusal(option) for option in options):
        os.environ.setdefault(RESUME_VARIABLE, "0")  # the platform does not say whether this is a restart
    if role is modelarts.Role.WORKER:
        return run_command(
            ["run", *(word for option in options if _name(option) not in launch_names for word in option)]
        )
    described = [f"--{name}={value}" for name, value in modelarts.launch_options(os.environ).items()]
    return run_command(["launch", *described, *(word for option in options for word in option)])


def _grouped(words: list[str]) -> list[list[str]]:
    """Return each option with its values."""
    starts = [index for index, word in enumerate(words) if word.startswith("--") or index == 0]
    return [words[start:stop] for start, stop in zip(starts, [*starts[1:], len(words)])]


def _name(option: list[str]) -> str:
    return option[0].removeprefix("--").split("=")[0]


def _is_refusal(option: list[str]) -> bool:
    return option[-1].rpartition("=")[2].lower() == "false"


def _is_ours(name: str, launch_names: set[str]) -> bool:
    """Preset images add options of their own. One that looks like a setting of ours is kept, to be refused."""
    known = {
        "config",
        "options",
        *launch_names,
        *FLAGS,
        *Recipe.model_fields,
        *Recipe.spellings,
        *WITHOUT_EFFECT,
        *PENDING,
        *_NESTED_KEYS,
    }
    key = re.split(r"[\s:]", name)[0]  # A key of ours may have been typed in one word with its value.
    return "." in key or bool(difflib.get_close_matches(key, known, n=1, cutoff=0.85))
