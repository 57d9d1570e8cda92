"""The errors that reach a user as a message rather than a traceback."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from mindtrain.typos import likely_meant

# pathlib turns the `://` of an address that is taken for a path into `:/`.
_SCHEME = r"://|\b(?:https?|obs|s3):/(?!/)"
# A secret key may hold `/`, `?` or `@`. Digits alone between a colon and a path are a port.
_USER = r"[^\s/:\[]*:(?!\d+[/?])\S*@|[^\s/]+@"
_URL = re.compile(rf"({_SCHEME})(?:{_USER})?([^\s?'\"]+)(?:\?[^\s'\"]*)?")


def without_url_secrets(text: str) -> str:
    """Drop the password and the query, which may hold a signature, of every URL."""
    return _URL.sub(r"\1\2", text)


class MindtrainError(Exception):
    """One or more problems, each a sentence that names what to change."""

    exit_code = 1

    def __init__(self, *problems: str) -> None:
        self.problems = [without_url_secrets(problem) for problem in problems]
        super().__init__("\n".join(self.problems))


class InputError(MindtrainError):
    """The recipe, or a file that it names, is wrong."""

    exit_code = 2


class MissingInput(InputError):
    """Data or weights are absent. Commands that can do without them carry on."""


class Problems:
    """Gathers input errors, so that a user sees them all at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, *problems: str) -> None:
        self.found += [problem for problem in problems if problem not in self.found]

    @contextmanager
    def collect(self, kind: type[InputError] = InputError, into: list[str] | None = None) -> Iterator[None]:
        try:
            yield
        except kind as error:
            if into is None:
                self.add(*error.problems)
            else:
                into += error.problems

    def raise_any(self) -> None:
        if self.found:
            raise InputError(*self.found)


def suggestion(name: str, known: Iterable[str], suits: Callable[[str], bool] = lambda _: True) -> str:
    """Return a sentence that offers the known name that `name` is a slip for, or else lists them.

    `suits` says whether a known name takes the kind of value that was given.
    """
    names = sorted(known)
    if meant := likely_meant(name, filter(suits, names)):
        return f"Did you mean '{meant}'?"
    return f"Known: {', '.join(names)}." if 0 < len(names) <= 20 else ""
