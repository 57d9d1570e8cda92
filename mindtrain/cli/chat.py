"""`mindtrain chat`: a conversation with a model, for which no recipe is needed."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import tempfile
from typing import TYPE_CHECKING, Any, TextIO

from mindtrain.cli.arguments import positive, refuse_stray_word
from mindtrain.cli.common import log_to, own_log_handlers
from mindtrain.cli.virtual import add_card_arguments, again_on_cards, needs_cards, refuse_cpu
from mindtrain.config.overrides import parse_overrides
from mindtrain.errors import InputError
from mindtrain.parallel.cards import on_virtual_cards
from mindtrain.parallel.layout import launched_ranks

if TYPE_CHECKING:
    from mindtrain.training.job import Job

_SAMPLING = ("temperature", "top_p", "top_k")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument(
        "folder", metavar="FOLDER", help="a run's output folder, a checkpoint, a model or PEFT folder, or a hub name"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt (default: as in training); '' gives none")
    parser.add_argument("--max_new_tokens", type=positive, metavar="N", help="the longest answer (default: 1024)")
    parser.add_argument("--seq_length", type=positive, metavar="N", help="the most tokens in the whole conversation")
    parser.add_argument(
        "--temperature", type=float, help="sample at this temperature (default: 0, the likeliest token)"
    )
    parser.add_argument("--top_p", type=float, help="sample among the likeliest tokens with this much probability")
    parser.add_argument("--top_k", type=int, help="sample among this many likeliest tokens")
    parser.add_argument("--repetition_penalty", type=float, help="above 1, makes repeated tokens less likely")
    parser.add_argument("--seed", type=int, help="the seed of sampling")
    parser.add_argument("--jsonl", action="store_true", help="print each turn's result as a line of JSON")
    add_card_arguments(parser)
    parser.epilog = "After FOLDER, any key of a recipe can be set as --a.b.c VALUE."
    options, rest = parser.parse_known_args(words)
    refuse_stray_word(rest, words)
    refuse_cpu(options, rest)
    overrides = _overrides_of(options) | parse_overrides(rest)
    if not options.folder:
        raise InputError("FOLDER is empty. Name the folder of a run, a checkpoint, a model or an adapter.")
    if (launched_ranks() or 1) > 1:
        raise InputError("chat runs on one device, with no launcher. To answer on several, use --run_mode predict.")
    if needs_cards(options):
        return again_on_cards(["chat", *words], options, 1)

    from mindtrain.cli.chat_session import Notes, answers_stream

    try:
        with own_log_handlers(), answers_stream() as output, tempfile.TemporaryDirectory() as scratch:
            log_to(Notes(), "note: %(message)s")
            # A job has an output folder, but a chat must work where nothing can be written, and leave nothing behind.
            return _chat(options, {"output_dir": scratch} | overrides, output)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout as it exits, and would complain of the pipe again.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _overrides_of(options: argparse.Namespace) -> dict[str, Any]:
    """Any option of sampling turns it on, except that a temperature of 0 means the likeliest token, as elsewhere."""
    given = {name: value for name, value in vars(options).items() if value is not None}
    sampling = {name: given[name] for name in _SAMPLING if name in given and options.temperature != 0}
    settings: dict[str, Any] = {name: given[name] for name in ("max_new_tokens", "repetition_penalty") if name in given}
    settings |= sampling | ({"do_sample": True} if sampling else {})
    of_recipe = {name: given[name] for name in ("seed", "seq_length") if name in given}
    return of_recipe | {f"model.model_config.{name}": value for name, value in settings.items()}


def _chat(options: argparse.Namespace, overrides: dict[str, Any], output: TextIO) -> int:
    from mindtrain.cli.chat_session import Session
    from mindtrain.generation.chat import Chat
    from mindtrain.generation.loading import load_decoder
    from mindtrain.heartbeat import beating, phase

    # The heartbeat ends before the first turn, so it can neither split an answer nor disturb what is being typed.
    with beating("mindtrain"):
        with phase("opening the model"):
            chat = Chat(prepare_chat(options.folder, overrides), options.system)
        decoder = load_decoder(chat.job)
        with phase("compiling"):
            decoder.predictor.warm_up()
    history = "" if chat.has_history else ", so each turn is continued by itself"
    logging.getLogger(__name__).info(f"The context is {chat.context:,} tokens. Template: {chat.template}{history}.")
    return Session(chat, decoder, output, options.jsonl).run()


def prepare_chat(name: str, overrides: dict[str, Any]) -> "Job":
    """Refuse a model that is too large before its weights are fetched."""
    from mindtrain.cli.virtual_job import for_virtual_cards
    from mindtrain.generation.chat_recipe import chat_recipe, with_untied_adapter
    from mindtrain.kernels.choice import DEFAULT_CHIP
    from mindtrain.parallel.device import device_problems, has_ascend, known_chip
    from mindtrain.planning.answering import require_room_to_chat
    from mindtrain.planning.fit import meta_job
    from mindtrain.runner import prepare

    recipe = chat_recipe(name, {"context.device_target": "Ascend" if has_ascend() else "CPU"} | overrides)
    if on_virtual_cards():
        recipe = for_virtual_cards(recipe, 1)
    job = meta_job(recipe, 1, chip := known_chip() or DEFAULT_CHIP)
    job.with_problems(*device_problems(recipe.context)).problems.raise_any()
    if recipe.context.device_target == "CPU" or known_chip():
        require_room_to_chat(job, chip)
    return with_untied_adapter(job, chip) or prepare(recipe, 1)
