"""The `mindtrain` command. A command's module is imported only when it runs, so --help is instant."""

import importlib
import os
import sys
from collections.abc import Sequence

from mindtrain import __version__
from mindtrain.cli.arguments import Parser
from mindtrain.errors import MindtrainError
from mindtrain.versions import check_mindspore

_COMMANDS = {
    "finetune": "write a recipe for a model and a data file, and run it",
    "chat": "talk to a run's result, an exported folder or a hub model",
    "run": "train, fine-tune, evaluate or predict, as the recipe's run_mode says",
    "check": "check a recipe in seconds: keys, paths, layout, memory and sample rows",
    "rehearse": "compile a job for Ascend with no NPU: peak memory, kernels and communication",
    "verify": "run every rank of a small job on virtual cards, and compare with one device",
    "plan": "rank the parallel layouts that fit a cluster, and write the best as a recipe",
    "launch": "start a job's workers with msrun, wait, and say how it ended",
    "modelarts": "start this node's part of a ModelArts training job",
    "prepare": "write MindRecord files from pairs of answers, or from a text corpus",
    "report": "write one HTML page of a run's metrics and profile",
    "export": "write a checkpoint as a folder that transformers loads",
    "doctor": "check this machine: Python, MindSpore, CANN, driver, cards, disk and kernels",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 if it worked, 2 if the recipe or an input is wrong, and 1 otherwise."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = Parser("mindtrain", description="Train large models on Ascend NPUs with MindSpore.")
    parser.add_argument("--version", action="version", version=f"mindtrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = words[0] if words and words[0] in _COMMANDS else parser.parse_args(words).command

    os.environ.setdefault("GLOG_v", "3")  # MindSpore's warnings are noise to a user; errors still show
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # sample rows and the progress bar are not ASCII; some terminals are
    command_parser = Parser(f"mindtrain {name}", description=_COMMANDS[name])
    try:
        # `doctor` reports a missing MindSpore among its other findings.
        if name != "doctor" and not {"-h", "--help"} & set(words):
            check_mindspore()
        return importlib.import_module(f"mindtrain.cli.{name}").main(command_parser, words[1:])
    except MindtrainError as error:
        for problem in error.problems:
            print(f"error: {problem}", file=sys.stderr)
        return error.exit_code
