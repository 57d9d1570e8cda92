"""`mindtrain finetune`: write a recipe for a model and a data file, and run it."""

import argparse
import importlib
import itertools
import json
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.checkpoint import store
from mindtrain.checkpoint.manifest import MANIFEST, write_atomically
from mindtrain.cli.arguments import Parser, positive, refuse_stray_word
from mindtrain.cli.common import log_to, own_log_handlers
from mindtrain.cli.finetune_devices import Devices, choose_devices
from mindtrain.cli.virtual import refuse_cpu
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.config.commented import commented_yaml
from mindtrain.config.overrides import FLAGS, parse_overrides
from mindtrain.config.recipe import without_secrets
from mindtrain.config.sections import Recipe
from mindtrain.errors import InputError, without_url_secrets
from mindtrain.hub import is_hub_name
from mindtrain.parallel.layout import CARDS_A_SERVER
from mindtrain.terminal import printable

if TYPE_CHECKING:
    from mindtrain.planning.finetuning.drafting import Draft

RECIPE_NAME = "recipe.yaml"
_HEADER = "# `mindtrain finetune` chose these settings. Edit any of them, and give this file to --config.\n"
_SHORT_FOR = {"lora_rank": "pet_config.lora_rank", "task": "task.type"}


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    options, rest = _parse(parser, words)
    overrides = _overrides(options, rest)
    devices = choose_devices(options, overrides.get("context.device_target"))
    typed_output = str(overrides.pop("output_dir", Recipe().output_dir))

    from mindtrain.planning.finetuning.drafting import Draft, Request

    request = Request(
        model=_from_anywhere(options.model),
        data=_from_anywhere(options.data),
        output_dir=os.path.abspath(os.path.expanduser(typed_output)) if typed_output else "",
        device_target=devices.target,
        devices=devices.count,
        chip=devices.chip,
        overrides=overrides,
        lora=options.lora,
        packing=options.packing and options.packing == "True",
        global_batch=options.global_batch_size,
        write_only=options.write_only,
    )
    with own_log_handlers():
        log_to(_warnings(), "note: %(message)s")
        draft = Draft(request, with_local_inputs)
    path = _write(draft)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    print(f"Wrote {printable(str(path))}:\n\n{path.read_text(encoding='utf-8')}", flush=True)
    withheld = _with_secrets(request.data, overrides)
    for key in withheld:
        print(f"note: credentials are left out of the recipe, so give --{key} again with it.", file=sys.stderr)
    if options.write_only:
        print(*_next_commands(path, devices), sep="\n")
        return 0

    again = [f"--{key}={_as_typed(value)}" for key, value in withheld.items()]
    again += ["--output_dir", typed_output, *["--virtual", "--chip", devices.chip] * options.virtual]
    name, workers = ("run", []) if devices.count == 1 else ("launch", ["--workers", str(devices.count)])
    command = importlib.import_module(f"mindtrain.cli.{name}")
    return command.main(Parser(f"mindtrain {name}"), [*workers, "--config", str(path), *again])


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """MODEL and DATA are taken from the words that the parser left, as it would take an override's value for one."""
    parser.usage = "%(prog)s MODEL DATA [options] [--KEY VALUE ...]"
    parser.description = (
        f"{parser.description}. MODEL is a folder or a hub name. DATA is a file, a folder or a pattern of "
        "instructions, conversations, pairs or running text"
    )
    parser.epilog = (
        "Any key of the recipe can be set as --a.b.c VALUE, such as --output_dir, --seq_length or --keep_best. "
        f"These stand for nested keys: {', '.join(f'--{flag}' for flag in FLAGS)}."
    )
    add = parser.add_argument
    add("--lora", action="store_true", help="train small adapters, and leave the model's own weights as they are")
    add("--task", help="what to learn from pairs: dpo, orpo, simpo or reward")
    add("--devices", type=positive, help="how many cards (default: all that are here, or else the CPU)")
    add("--write_only", action="store_true", help="write the recipe, and run nothing; the cards need not be here")
    add("--chip", help="the chip to fit, as npu-smi names it (default: this machine's, or Ascend910B1)")
    add("--virtual", action="store_true", help="run the Ascend job on virtual cards, with no NPU")
    add("--lora_rank", help="the adapters' rank, which implies --lora (default: 16)")
    add("--global_batch_size", type=positive, help="the rows of a step (default: by the size of the data)")
    add("--packing", type=str.capitalize, choices=["True", "False"], help="whether samples share rows")
    options, rest = parser.parse_known_args(words)
    named = list(itertools.takewhile(lambda word: not word.startswith("--"), rest))[:2]
    if len(named) < 2 or not all(named):
        raise InputError("Name a model and then the data, as in `mindtrain finetune Qwen/Qwen3-0.6B my.jsonl --lora`.")
    options.model, options.data = named
    if options.model.endswith((".yaml", ".yml")):
        raise InputError("MODEL is a model's folder or hub name. To run a recipe, use `mindtrain run --config`.")
    if os.path.isfile(options.model):
        raise InputError("MODEL is a file, but should be a folder or a hub name. The model comes first, then the data.")
    if any(Path(options.model).expanduser().joinpath(name).exists() for name in (store.RUN_ID, MANIFEST)):
        raise InputError(
            "MODEL is a run's folder or a checkpoint, but should be a Hugging Face folder. Make one of it with "
            "`mindtrain export`; or name the model that the run started from, and add --load_checkpoint."
        )
    refuse_stray_word(rest[2:], words)
    refuse_cpu(options, rest[2:])
    return options, rest[2:]


def _overrides(options: argparse.Namespace, rest: list[str]) -> dict[str, Any]:
    if "MS_ROLE" in os.environ:
        raise InputError("finetune starts its own workers, so msrun cannot start it. Write a recipe with --write_only.")
    keys = _SHORT_FOR | ({"task": "task"} if str(options.task).startswith("{") else {})
    short = [f"--{key}={value}" for name, key in keys.items() if (value := getattr(options, name)) is not None]
    overrides = parse_overrides([*short, *rest])
    if overrides.get("run_mode", "finetune") != "finetune":
        raise InputError("--run_mode: finetune only fine-tunes. Give its recipe to `mindtrain run` for another mode.")
    if "config" in overrides:
        raise InputError("--config: finetune writes a recipe of its own. To run yours, use `mindtrain run --config`.")
    return overrides


def _from_anywhere(name: str) -> str:
    """Make a local path absolute, so that the recipe works from any folder."""
    path = os.path.expanduser(name)
    is_remote = "://" in name or "${" in name or (is_hub_name(name) and not Path(name).suffix[1:].isalpha())
    return name if is_remote and not os.path.exists(path) else os.path.abspath(path)


def _warnings() -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.WARNING)
    return handler


def _write(draft: "Draft") -> Path:
    """A recipe that is there already may have been edited, so it is kept under a number."""
    from mindtrain.training.run_folder import RunFolder

    text, folder = _HEADER + commented_yaml(without_secrets(draft.values), draft.reasons), RunFolder(draft.recipe)
    path = folder.path / RECIPE_NAME
    with folder.locked():
        if path.exists() and path.read_bytes() != text.encode():
            names = (path.with_suffix(f".{number}.yaml") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            print(f"note: the earlier {RECIPE_NAME} is kept as {kept.name}.", file=sys.stderr)
        write_atomically(path, text)
    return path


def _with_secrets(data: str, overrides: dict[str, Any]) -> dict[str, Any]:
    given = {FLAGS["train_dataset_dir"]: data} if without_url_secrets(data) != data else {}
    for key, value in overrides.items():
        own = {key.rpartition(".")[2]: value}
        given |= {key: value} if without_secrets(own) != own else {}
    return given


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _next_commands(path: Path, devices: Devices) -> list[str]:
    config = f"--config {shlex.quote(str(path))}"
    start = f"run {config}" if devices.count == 1 else f"launch --workers {devices.count} {config}"
    if devices.target == "CPU":
        return ["Next:", f"  mindtrain check {config}", f"  mindtrain {start}"]
    on_nodes = f" --local_worker_num {CARDS_A_SERVER} --node_rank N --master_addr HOST" * (
        devices.count > CARDS_A_SERVER
    )
    return [
        "Next, on any machine, and then on the cards:",
        *(f"  mindtrain {name} {config} --chip {devices.chip}" for name in ("check", "rehearse")),
        f"  mindtrain {start}{on_nodes}",
    ]
