"""`mindtrain report`: one HTML page of a run, or of several laid over each other."""

import argparse
from pathlib import Path

from mindtrain import __version__
from mindtrain.errors import InputError
from mindtrain.report.page import render
from mindtrain.report.runs import read_run


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("runs", nargs="+", type=Path, metavar="OUTPUT_DIR", help="or a metrics file in one")
    parser.add_argument("--output", "-o", type=Path, help="the page (default: report.html in the first OUTPUT_DIR)")
    options = parser.parse_args(words)

    places = [place.expanduser() for place in options.runs]
    page = options.output or (places[0].parent if places[0].is_file() else places[0]) / "report.html"
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output: '{page}' should end in .html.")
    text = render([read_run(place) for place in places], __version__)
    try:
        (page := page.expanduser()).parent.mkdir(parents=True, exist_ok=True)
        page.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--output: cannot write '{page}': {error.strerror}.") from None
    print(f"Wrote {page}.")
    return 0
