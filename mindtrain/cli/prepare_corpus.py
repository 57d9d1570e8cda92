"""`mindtrain prepare corpus`: raw text to MindRecord rows of S + 1 tokens, in constant memory."""

import argparse
from collections.abc import Iterator

from mindtrain.cli.preparing import add_shared_arguments, at_least, parse_with_tokenizer
from mindtrain.machine import usable_cores


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_shared_arguments(parser)
    parser.add_argument("--eod_id", type=at_least(0), help="the id that ends a document (default: the tokenizer's EOS)")
    parser.add_argument(
        "--document",
        choices=["paragraph", "line", "file"],
        help="what a document is in plain text; blank lines part paragraphs (default: paragraph, if there are any)",
    )
    parser.add_argument("--text_field", default="text", help="the field of each record to read (default: %(default)s)")
    parser.add_argument(
        "--format",
        choices=["auto", "text", "records"],
        default="auto",
        help="records are JSON, JSON lines, CSV, .xlsx or Parquet (default: told from each file)",
    )
    parser.add_argument(
        "--workers", type=at_least(1), default=8, help="tokenising processes, at most one a core (default: %(default)s)"
    )
    options, tokenizer = parse_with_tokenizer(parser, words)

    from mindtrain.data.corpus.prepared import write_corpus
    from mindtrain.data.corpus.reading import Piece, read_pieces
    from mindtrain.data.corpus.tokenising import RowMaker
    from mindtrain.data.summary import Summary

    def pieces() -> Iterator[Piece]:
        yield from read_pieces(
            options.inputs, options.document, options.text_field, options.format, options.files, summary
        )
        summary.require_few_dropped(str(options.inputs[0]), options.max_dropped_share, "--max_dropped_share")

    summary = Summary()
    maker = RowMaker(tokenizer, options.seq_length, options.eod_id, "--eod_id")
    write_corpus(options.output, pieces(), maker, min(options.workers, usable_cores()))
    print(f"Wrote {options.output}: {maker.summary()}", *summary.losses(), sep="\n")
    return 0
