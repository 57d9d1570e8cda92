"""A chat's input and output: typed at a terminal, or piped in with a turn a line."""

import codecs
import contextlib
import io
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mindtrain.errors import InputError
from mindtrain.generation.chat import INTERRUPTED, Chat
from mindtrain.generation.decoding import Decoder
from mindtrain.terminal import printable

logger = logging.getLogger(__name__)

_HELP = "/clear forgets the conversation. Ctrl-C stops an answer. /exit or Ctrl-D leaves."
_COMMAND = re.compile(r"/[a-z]+|/\?")
_UNDECODED = re.compile("[\ud800-\udfff]")


class Notes(logging.Handler):
    """Logs to stderr. A message may quote a model's files, so it is shown as text."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr, flush=True)


@contextlib.contextmanager
def answers_stream() -> Iterator[TextIO]:
    """Yield the only way to stdout. Whatever else is printed there, from Python or from C++, goes to stderr."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace") as answers:
        # The line editor draws on stdout, so a terminal is not given up for a stderr that may be a file.
        if not (_is_typed() and answers.isatty()):
            os.dup2(2, 1)
        try:
            yield answers
        finally:
            sys.stdout.flush()
            os.dup2(answers.fileno(), 1)


def _is_typed() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline

        # Several lines that are pasted then make one turn.
        readline.parse_and_bind("set enable-bracketed-paste on")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def piped_lines(source: io.BufferedReader, encoding: str) -> Iterator[str]:
    """A byte order mark wins over `encoding`, because Windows' shells write one."""
    start = source.peek(len(codecs.BOM_UTF8))
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.startswith(codecs.BOM_UTF8):
        encoding = "utf-8"
    try:
        text = io.TextIOWrapper(source, encoding, errors="surrogateescape")
        # Files that were joined may have a mark on any line.
        yield from (line.removeprefix("\ufeff").removesuffix("\n") for line in text)
    except LookupError:
        raise InputError(f"predict_encoding: there is no encoding called '{encoding}'.") from None
    except UnicodeError:
        raise InputError(f"The input is not valid {encoding}.") from None


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """An exception could leave a call of the model half done, so the signal is only noted.

    Each call also installs MindSpore's handler for SIGINT, which sends the process SIGTERM. So both stand for Ctrl-C.
    """
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    previous = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in zip(numbers, previous):
            signal.signal(number, handler)


class Session:
    def __init__(self, chat: Chat, decoder: Decoder, output: TextIO, as_json: bool) -> None:
        self.chat, self.decoder, self.output, self.as_json = chat, decoder, output, as_json
        self.is_typed = _is_typed()

    def run(self) -> int:
        """Return the exit code, which says whether a piped turn was refused."""
        # MindSpore took SIGINT over as the model was warmed up.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        exit_code = 0
        for number, line in enumerate(self._lines(), 1):
            command = line.strip()
            if command in ("/exit", "/quit"):
                break
            if command == "/clear":
                self.chat.history.clear()
                logger.info("The conversation is forgotten.")
            elif self.is_typed and _COMMAND.fullmatch(command):
                logger.info(_HELP)
            elif command:
                try:
                    self._answer(line)
                except InputError as error:
                    self._refuse(number, line, error)
                    exit_code = 0 if self.is_typed else error.exit_code
        return exit_code

    def _lines(self) -> Iterator[str]:
        if self.is_typed:
            logger.info(_HELP)
            yield from typed_lines()
        elif sys.stdin is not None:
            source: Any = sys.stdin.buffer
            yield from piped_lines(source, self.chat.job.recipe.predict_encoding or sys.stdin.encoding)

    def _answer(self, question: str) -> None:
        if _UNDECODED.search(question):
            advice = "" if self.is_typed else " Name the input's encoding with --predict_encoding."
            raise InputError(f"The turn has bytes that are not valid text.{advice}")
        show = (lambda _: None) if self.as_json else self._write
        with _noting_ctrl_c() as is_interrupted:
            reply = self.chat.reply(self.decoder, question, show, is_interrupted)
            self._write(json.dumps({"prompt": question} | reply._asdict()) + "\n" if self.as_json else "\n")
        if is_interrupted() and not self.is_typed:
            raise KeyboardInterrupt
        if reply.finish_reason == INTERRUPTED:
            logger.info("The answer was stopped.")
        elif reply.finish_reason == "length":
            is_longest = len(reply.token_ids) == self.chat.job.choice.config.max_new_tokens
            option = "--max_new_tokens" if is_longest else "--seq_length"
            logger.info(f"The answer was cut at {len(reply.token_ids):,} tokens. {option} allows more.")
        if self.is_typed:
            print(flush=True)

    def _refuse(self, number: int, question: str, error: InputError) -> None:
        place = "" if self.is_typed else f"line {number}: "
        print(f"error: {place}{printable(str(error))}", file=sys.stderr, flush=True)
        if self.as_json:
            self._write(json.dumps({"prompt": _UNDECODED.sub("\ufffd", question), "error": str(error)}) + "\n")

    def _write(self, text: str) -> None:
        self.output.write(printable(text))
        self.output.flush()
