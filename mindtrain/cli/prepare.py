"""`mindtrain prepare`: each kind of data has a module of its own."""

import argparse
import importlib
import signal
import sys

from mindtrain.cli.arguments import Parser

_KINDS = {
    "corpus": "tokenise raw text for pretraining any causal model",
    "pairs": "tokenise pairs of a better and a worse answer, for a reward model",
}


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="KIND")
    for name, summary in _KINDS.items():
        kinds.add_parser(name, help=summary)
    name = words[0] if words and words[0] in _KINDS else parser.parse_args(words).kind
    own_parser = Parser(f"{parser.prog} {name}", description=_KINDS[name])
    # As an exception, SIGTERM lets the unfinished output be removed.
    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: stopped by SIGTERM. Nothing was written."))
    try:
        return importlib.import_module(f"mindtrain.cli.prepare_{name}").main(own_parser, words[1:])
    finally:
        signal.signal(signal.SIGTERM, earlier)
