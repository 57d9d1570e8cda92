"""An argument parser whose errors say where the mistake is, and never what value was typed there."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from mindtrain.config.words import describe
from mindtrain.errors import InputError, without_url_secrets

# argparse has no hook for the wording of these errors. Each ends in the repr of what was typed.
_QUOTED_VALUE = re.compile(
    r"""(invalid choice|invalid \S+ value|ignored explicit argument):? ('(\\.|[^'\\])*'|"(\\.|[^"\\])*")"""
)


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["allow_abbrev"] = False  # An abbreviation of an option may be a recipe's key.
        super().__init__(*arguments, **options)

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else list(args)
        options, rest = self.parse_known_args(words, namespace)
        if rest:
            self.error(unrecognized(rest, words))
        return options

    def error(self, message: str) -> NoReturn:
        super().error(without_values(message))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("should be a positive whole number")
    return int(text)


def refuse(message: str) -> NoReturn:
    """This replaces a parser's `error` under --json, where a mistake belongs in the report."""
    raise InputError(without_values(message))


def without_values(message: str) -> str:
    return without_url_secrets(_QUOTED_VALUE.sub(r"\1", message))


def unrecognized(rest: Sequence[str], words: Sequence[str]) -> str:
    return f"unrecognized arguments: {', '.join(describe(word, words) for word in rest)}"


def refuse_stray_word(overrides: Sequence[str], words: Sequence[str]) -> None:
    """Only the whole command line can say where a word stood, since the parser has taken its own options out."""
    if overrides and not overrides[0].startswith("--"):
        raise InputError(f"Unexpected argument: {describe(overrides[0], words)}. Overrides are written --key value.")
