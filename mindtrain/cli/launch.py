"""`mindtrain launch`: msrun, with the recipe checked first and an honest exit code."""

import argparse
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from mindtrain.checkpoint.mirror import Mirror
from mindtrain.cli.arguments import Parser, positive, refuse_stray_word
from mindtrain.cli.closing import with_closing_lines
from mindtrain.cli.common import add_recipe_arguments, read_recipe, shows_bar
from mindtrain.cli.virtual import add_card_arguments, again_on_cards, needs_cards, refuse_cpu
from mindtrain.cluster.inputs import with_local_inputs
from mindtrain.cluster.job_key import job_key, shared_script, shared_settings
from mindtrain.cluster.launcher import launch
from mindtrain.cluster.plan import Plan
from mindtrain.config.sections import Recipe
from mindtrain.config.words import describe
from mindtrain.errors import InputError, MindtrainError
from mindtrain.rank_tables import RANK_TABLES
from mindtrain.time_outs import JOIN_SECONDS

_OUR_SCRIPTS = ("run.py", "run_mindformer.py")
_FOR_MSRUN = ("bind_core", "bind_numa", "rank_table_file", "worker_log_name")
_DEFAULT_PORT = 8118
# A shell or a platform may have set these for another job.
_RANK_VARIABLES = (*RANK_TABLES, "RANK_ID", "RANK_SIZE", "ASCEND_DEVICE_ID", "DEVICE_ID")


def add_arguments(parser: argparse.ArgumentParser) -> list[str]:
    """Return the options' names."""
    parser.usage = "%(prog)s --workers N [OPTION ...] [SCRIPT] --config RECIPE [--KEY VALUE ...]"
    parser.epilog = "After a SCRIPT of your own, all arguments are the script's. Otherwise they override the recipe."
    add, to_join = parser.add_argument, os.environ.get("MS_TOPO_TIMEOUT") or JOIN_SECONDS
    added = [
        add("--workers", "--worker_num", type=positive, default=8, help="in the whole job (default: %(default)s)"),
        add("--local_worker_num", type=positive, help="on this node (default: all of them)"),
        add("--node_rank", type=int, default=-1, help="this node's number, from 0"),
        add("--master_addr", default="127.0.0.1", help="node 0's name or address"),
        add("--master_port", type=int, help=f"default: any free one for one node, else {_DEFAULT_PORT}"),
        add("--log_dir", type=Path, help="gets a folder for each attempt (default: OUTPUT_DIR/msrun_log)"),
        add("--tail_worker_log", help="ranks whose logs to show, as 0,7; -1 for all (default: this node's first)"),
        add("--max_restarts", type=int, default=0, help="after a failure, go on from the last checkpoint this often"),
        add("--cluster_time_out", type=int, default=to_join, help="seconds for all to join (default: %(default)s)"),
        add("--hang_time_out", type=int, default=1800, help="seconds with no progress (default: %(default)s)"),
        add("--stop_time_out", type=positive, default=600, help="seconds to save on SIGTERM (default: %(default)s)"),
        add("--join", type=str.capitalize, choices=["True", "False"], help="accepted; the launcher always waits"),
        *(add(f"--{name}", help="passed on to msrun") for name in _FOR_MSRUN),
        *(add(f"--{name}", help=argparse.SUPPRESS) for name in ("sim_level", "sim_rank_id")),
        *add_card_arguments(parser),
    ]
    return [name for action in added for name in action.option_strings]


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    own, script = _split(words, add_arguments(parser))
    options, rest = parser.parse_known_args(own)
    if "MS_ROLE" in os.environ:
        raise InputError("MS_ROLE is set, so msrun has started this process already. Give msrun run.py instead.")
    _forget_inherited_ranks(options)
    command = [sys.executable, *script] if script else []
    if script and Path(script[0]).name in _OUR_SCRIPTS and any(word.split("=")[0] == "--config" for word in script):
        command, rest = command if Path(script[0]).is_file() else [], script[1:]
    elif script:
        if not Path(script[0]).is_file():
            named = f"'{script[0]}'" if script[0].endswith(".py") else f"at {describe(script[0], words)}"
            raise InputError(f"There is no script {named}.")
        plan = _plan(options, command, Path("output"), shared_script(*script))
        if needs_cards(options):
            return again_on_cards(["launch", *words], options, options.workers)
        return launch(plan, None, lambda _: None)
    recipe_parser = Parser(parser.prog, parser.usage)
    add_card_arguments(recipe_parser)
    options, rest = recipe_parser.parse_known_args(rest, options)  # These may stand after run.py too.
    add_recipe_arguments(recipe_parser)
    recipe_options, overrides = recipe_parser.parse_known_args(rest)
    refuse_stray_word(overrides, words)
    refuse_cpu(options, overrides)
    recipe = with_local_inputs(as_given := read_recipe(recipe_options, overrides), downloads=False)
    command = command or [sys.executable, "-m", "mindtrain", "run", *rest]
    plan = _plan(options, command, recipe.output_path, shared_settings(as_given))
    if needs_cards(options):
        return again_on_cards(["launch", *words], options, options.workers)
    check = [sys.executable, "-m", "mindtrain.cli.preflight", str(plan.workers), *rest]
    plan = replace(plan, shows_bar=shows_bar(recipe) and not options.tail_worker_log)
    work = partial(launch, plan, check, partial(_upload_logs, recipe))
    return with_closing_lines(work, recipe, ["launch", *words], plan.log_dir) if plan.node == 0 else work()


def _forget_inherited_ranks(options: argparse.Namespace) -> None:
    for name in _RANK_VARIABLES:
        if os.environ.pop(name, None) and name in RANK_TABLES and not options.rank_table_file:
            print(f"note: {name} is not followed. To number the ranks by a table, give --rank_table_file.")


def _split(words: list[str], own_names: list[str]) -> tuple[list[str], list[str]]:
    """As for msrun, a script is the first word that is not one of the launcher's options."""
    index = 0
    while index < len(words) and words[index].split("=")[0] in own_names:
        index += 1 if "=" in words[index] or words[index] == "--virtual" else 2
    if index >= len(words) or words[index].startswith("-"):
        return words, []
    names_python = words[index] in ("python", "python3") and index + 1 < len(words)
    return words[:index], words[index + names_python :]


def _plan(options: argparse.Namespace, command: list[str], output_dir: Path, shared: bytes) -> Plan:
    workers, local = options.workers, options.local_worker_num or options.workers
    nodes, shown = workers // local, (options.tail_worker_log or "0").split(",")
    problems = {
        f"--local_worker_num: {local} does not divide the job's {workers} workers.": workers % local != 0,
        f"--node_rank: should be from 0 to {nodes - 1}.": nodes > 1 and options.node_rank not in range(nodes),
        "--virtual: the cards are all on this machine, so the job has one node.": options.virtual and nodes > 1,
        "--master_port: should be from 1024 to 65535.": options.master_port not in (None, *range(1024, 65536)),
        "--max_restarts: should be 0 or more.": options.max_restarts < 0,
        "--cluster_time_out: should be a number of seconds, or -1 for no limit.": options.cluster_time_out == 0,
        "--hang_time_out: should be 5 seconds or more, or -1 for no limit.": 0 <= options.hang_time_out < 5,
        "--tail_worker_log: should be ranks, as in 0,7, or -1.": shown != ["-1"] and not all(map(str.isdecimal, shown)),
        "--sim_level: a dry run trains nothing. Use `mindtrain rehearse`.": bool(
            options.sim_level or options.sim_rank_id
        ),
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise InputError(*found)
    if options.join == "False":
        print("note: --join False is not followed, because the exit code could then say nothing about the job.")
    node = options.node_rank if nodes > 1 else 0
    ranks = range(node * local, (node + 1) * local)
    return Plan(
        command=command,
        workers=workers,
        local_workers=local,
        node=node,
        master_addr=options.master_addr,
        master_port=options.master_port or (_DEFAULT_PORT if nodes > 1 else 0),
        log_dir=(options.log_dir or output_dir / "msrun_log").expanduser(),
        cluster_time_out=options.cluster_time_out if options.cluster_time_out > 0 else float("inf"),
        stop_time_out=options.stop_time_out,
        hang_time_out=options.hang_time_out if options.hang_time_out > 0 else float("inf"),
        max_restarts=options.max_restarts,
        shown_ranks=[r for r in ranks if shown == ["-1"] or str(r) in shown] if options.tail_worker_log else [ranks[0]],
        msrun_options=[f"--{name}={getattr(options, name)}" for name in _FOR_MSRUN if getattr(options, name)],
        key=job_key(shared),
    )


def _upload_logs(recipe: Recipe, folder: Path) -> None:
    """A worker cannot upload the lines that say how it died."""
    mirror = Mirror.of(recipe)
    if mirror and folder.resolve().is_relative_to(recipe.output_path.resolve()):
        mirror.bucket.patience = min(mirror.bucket.patience, 10)
        try:
            mirror.upload_records(under=folder)
        except MindtrainError as error:
            print(f"warning: the logs are only in {folder}. {error}", file=sys.stderr)
